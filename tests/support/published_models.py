"""Tiny random models with the classes, tensor names, number formats and files of the published ones."""

import json
import re

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

from arctic_core import Sample
from tests.support import reference
from tests.support.tiny_models import EOS, GPT, GROUPED, SHARING, VOCAB_SIZE, tiny_tokenizer

SPECIAL = {"vocab_size": VOCAB_SIZE + 17, "eos_token_id": EOS, "bos_token_id": None, "pad_token_id": None}
TEXT = GROUPED | SPECIAL | {"intermediate_size": 32, "initializer_range": 0.2}
ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
DENSE_FIRST = ROUTED | {"n_routed_experts": 4, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
QWEN35 = TEXT | {
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "layer_types": ["linear_attention", "full_attention"],
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 1.0}
    | {"mrope_section": [2, 1, 1]},
}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
QWEN_VISION |= {"num_position_embeddings": 16, "patch_size": 2}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SIGLIP = TOWER | {"image_size": 8, "patch_size": 2}
GEMMA4 = TEXT | {
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 6,
    "global_head_dim": 8,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": TEXT["vocab_size"],
    "pad_token_id": EOS,
}

# The class that a family's checkpoints name, and its config.
FAMILIES = {
    "llama": ("LlamaForCausalLM", TEXT),
    "qwen3": ("Qwen3ForCausalLM", TEXT | {"tie_word_embeddings": True}),
    "gpt2": ("GPT2LMHeadModel", GPT | SPECIAL | {"initializer_range": 0.2}),
    "gpt_neox": ("GPTNeoXForCausalLM", SHARING["gpt_neox"] | SPECIAL | {"initializer_range": 0.2}),
    "mixtral": ("MixtralForCausalLM", TEXT | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "qwen3_moe": ("Qwen3MoeForCausalLM", TEXT | ROUTED | {"num_experts": 4}),
    "glm4_moe": ("Glm4MoeForCausalLM", TEXT | DENSE_FIRST),
    "deepseek_v3": (
        "DeepseekV3ForCausalLM",
        SHARING["deepseek_v3"] | SPECIAL | DENSE_FIRST | {"initializer_range": 0.2},
    ),
    "gpt_oss": ("GptOssForCausalLM", TEXT | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "qwen3_5": (
        "Qwen3_5ForConditionalGeneration",
        {"text_config": QWEN35 | {"tie_word_embeddings": True}, "vision_config": QWEN_VISION}
        | {"tie_word_embeddings": True},
    ),
    "qwen3_5_moe": (
        "Qwen3_5MoeForConditionalGeneration",
        {
            "text_config": QWEN35 | ROUTED | {"num_experts": 4, "shared_expert_intermediate_size": 16},
            "vision_config": QWEN_VISION,
        },
    ),
    "gemma3": (
        "Gemma3ForConditionalGeneration",
        {"text_config": TEXT, "vision_config": SIGLIP, "mm_tokens_per_image": 4},
    ),
    "gemma4": (
        "Gemma4ForConditionalGeneration",
        {
            "text_config": GEMMA4,
            "vision_config": TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16},
        },
    ),
    "llama4": (
        "Llama4ForConditionalGeneration",
        {
            "text_config": TEXT | {"num_local_experts": 2, "intermediate_size_mlp": 32},
            "vision_config": SIGLIP
            | {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16},
        },
    ),
    "smolvlm": (
        "Idefics3ForConditionalGeneration",
        {"text_config": TEXT | {"model_type": "llama"}, "vision_config": SIGLIP, "pad_token_id": EOS},
    ),
}
OTHER_FILES = {
    "LICENSE": "Terms of use.",
    "preprocessor_config.json": "{}",
    "additional_chat_templates/tools.jinja": "{{ tools }}",
    "modeling_own.py": "# The model's own code.",
}
STALE_FILES = ["original/consolidated.00.pth", "onnx/model.onnx", "model-q4.gguf", "consolidated.safetensors"]
ROWS = [reference.tokens(np.random.default_rng(seed), 30) for seed in range(3)]
SAMPLES = [Sample(row) for row in ROWS]
FP8_BLOCK = 12  # which leaves a partial block at the end


def own_class(family):
    return getattr(transformers, FAMILIES[family][0])


def load(family, folder, kind=None):
    """Under the class that the checkpoint names."""
    model, report = (kind or own_class(family)).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"]
    return model.eval()


@torch.no_grad()
def scores(model):
    return np.stack([reference.logprobs(model, row).numpy() for row in ROWS])


def client_scores(client, **options):
    return np.stack(client.fwd_no_grad(SAMPLES, **options).result().logprobs)


def train(client, steps=2):
    for _ in range(steps):
        client.fwd_bwd(SAMPLES, "cross_entropy")
        client.step().result()


def stored_tensors(folder):
    files = [file for file in folder.glob("*.safetensors") if file.name not in STALE_FILES]
    return {name: tensor.clone() for file in files for name, tensor in load_file(file).items()}


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def _new_model(family):
    torch.manual_seed(0)
    model = own_class(family)(own_class(family).config_class(**json.loads(json.dumps(FAMILIES[family][1]))))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.ndim == 1 or "experts" in name or not weight.any():  # these start out constant or unset
                weight.copy_(
                    weight.nan_to_num().clamp(-1, 1) * (weight.ndim == 1) + torch.randn_like(weight) * 0.1
                )
    return model


def _with_unused_tensors(family, tensors):
    """Multi-token prediction: a block of its own in Qwen3.5, and one layer more in DeepSeek and GLM."""
    if family == "gpt2":
        masks = {f"h.{layer}.attn.bias": torch.ones(1, 1, 8, 8).tril() for layer in range(2)}
        return {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()} | masks
    if family.startswith("qwen3_5"):
        place = "mtp.layers.0."
    elif family in ("glm4_moe", "deepseek_v3"):
        place = "model.layers.2."
    else:
        return tensors
    last = {
        re.sub(r".*layers\.1\.", place, name): -tensor
        for name, tensor in tensors.items()
        if "layers.1." in name
    }
    return tensors | last


def _in_fp8(tensors):
    """Returns the stored tensors, and leaves the values that they stand for in `tensors`."""
    stored = dict(tensors)
    for name, weight in tensors.items():
        if name.endswith("_proj.weight") and "visual" not in name:
            scales = 2.0 ** torch.randint(-9, -5, [-(-size // FP8_BLOCK) for size in weight.shape])
            spread = torch.kron(scales, torch.ones(FP8_BLOCK, FP8_BLOCK))[: len(weight), : weight.shape[1]]
            stored[name] = (weight / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
            stored[f"{name}_scale_inv"], tensors[name] = scales, stored[name].float() * spread
    return stored


def _in_mxfp4(tensors):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    stored = dict(tensors)
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = stored.pop(name).shape
        blocks = torch.randint(0, 256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(121, 124, blocks.shape[:-1], dtype=torch.uint8)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        tensors[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).cpu()
    return stored


def _write_weights(folder, tensors, form):
    suffix, stem = (".bin", "pytorch_model") if "bin" in form else (".safetensors", "model")
    count = 3 if "sharded" in form else 1
    files = [f"{stem}-{number + 1:05}-of-{count:05}{suffix}" for number in range(count)]
    places = {name: files[at % count] if count > 1 else stem + suffix for at, name in enumerate(tensors)}
    for file in set(places.values()):
        own = {name: tensor.contiguous() for name, tensor in tensors.items() if places[name] == file}
        torch.save(own, folder / file) if "bin" in form else save_file(own, folder / file, {"format": "pt"})
    if count > 1:
        (folder / f"{stem}{suffix}.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))


def publish(folder, family, form="bf16"):
    """`form` has words such as "fp16 sharded bin". Returns the stored tensors' values, dequantized."""
    form = form.split()
    model = _new_model(family)
    model = model if "fp32" in form else model.half() if "fp16" in form else model.bfloat16()
    model.save_pretrained(folder, save_original_format="fused" not in form)
    tensors = _with_unused_tensors(family, stored_tensors(folder))
    (folder / "model.safetensors").unlink()
    if "both-tied" in form:
        (embedding,) = (tensor for name, tensor in tensors.items() if name.endswith("embed_tokens.weight"))
        tensors["lm_head.weight"] = embedding.clone()
    stored = tensors
    if "fp8" in form:
        stored = _in_fp8(tensors)
        edit_config(folder, quantization_config={"quant_method": "fp8", "weight_block_size": [FP8_BLOCK] * 2})
    if "mxfp4" in form:
        stored = _in_mxfp4(tensors)
        edit_config(folder, quantization_config={"quant_method": "mxfp4"})
    _write_weights(folder, stored, form)
    tiny_tokenizer().save_pretrained(folder)
    for name, text in (OTHER_FILES | dict.fromkeys(STALE_FILES, "The weights before training.")).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return tensors


def load_values(family, folder, values):
    """The source as transformers loads it from plain tensors, which is the oracle for a quantized one too."""
    plain = folder.with_name(f"{folder.name}-plain")
    plain.mkdir(exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    config.pop("quantization_config", None)
    (plain / "config.json").write_text(json.dumps(config))
    _write_weights(plain, values, [])
    return load(family, plain)
