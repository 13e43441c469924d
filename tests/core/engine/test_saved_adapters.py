"""Adapters that peft saved, and LoRA on experts: whole from start to export, or refused at the start."""

import re

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from arctic_core import ConfigError
from tests.support import published_models as published
from tests.support import reference
from tests.support.published_models import client_scores, publish, scores, train

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning:peft")

LORA = {"r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "v_proj", "down_proj"]}
EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
KINDS = {
    "plain": {"lora_dropout": 0.5, "task_type": "CAUSAL_LM"},
    "all-linear": {"target_modules": "all-linear"},
    "dora": {"use_dora": True},
    "rslora": {"use_rslora": True},
    "patterns": {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"layers\.1\.mlp\.down_proj": 32}},
    "regex": {"target_modules": r".*model\.layers\.1\..*_proj", "exclude_modules": ["k_proj"]},
    "one layer": {"layers_to_transform": [1], "target_modules": ["gate_proj"]},
    "whole layers": {"modules_to_save": ["lm_head", "embed_tokens", "post_attention_layernorm"]},
    "tied whole layers": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "embeddings": {"target_modules": ["embed_tokens", "lm_head", "q_proj"]},
    "tokens": {"trainable_token_indices": [4, 5, 9]},
    "pissa": {"init_lora_weights": "pissa"},
    "olora": {"init_lora_weights": "olora"},
    "biases": {"bias": "all", "target_modules": ["query_key_value"]},
    "own biases": {"bias": "lora_only", "target_modules": ["query_key_value"]},
    "lora_bias": {"lora_bias": True, "target_modules": ["query_key_value"]},
    "experts": EXPERTS,
}
CHANGE_THE_BASE = ("pissa", "olora", "biases", "own biases")
TEXT_CLASSES = {
    "qwen3_5": "Qwen3_5ForCausalLM",
    "qwen3_5_moe": "Qwen3_5MoeForCausalLM",
    "gemma3": "Gemma3ForCausalLM",
}
CASES = [
    *(("qwen3", kind, "own") for kind in KINDS if "bias" not in kind and kind != "experts"),
    *(("gpt_neox", kind, "own") for kind in KINDS if "bias" in kind),
    *(("gpt_oss", "experts", "own"), ("qwen3_moe", "experts", "own"), ("qwen3_moe", "all-linear", "own")),
    *(
        (family, kind, trained_on)
        for family in ("qwen3_5", "gemma3")
        for kind in ("all-linear", "patterns", "regex", "whole layers", "embeddings", "tokens")
        for trained_on in ("own", "text")
    ),
    *(("qwen3_5_moe", "experts", trained_on) for trained_on in ("own", "text")),
]


def text_model(family, folder):
    whole = published.load(family, folder)
    text = getattr(transformers, TEXT_CLASSES[family])(whole.config.text_config)
    text.model, text.lm_head = whole.model.language_model, whole.lm_head
    return text.eval()


def save_adapter(model, folder, settings):
    """Returns the model with the adapter, every trained tensor of which is away from its start."""
    torch.manual_seed(1)
    wrapper = peft.get_peft_model(model, settings).eval()
    with torch.no_grad():
        for weight in wrapper.parameters():
            if weight.requires_grad:
                weight.add_(torch.randn_like(weight) * 0.05)
    wrapper.save_pretrained(folder)
    return wrapper.get_base_model()


def starting_from(folder):
    return {"rank": 4, "alpha": 8, "adapter_path": folder}


@pytest.mark.parametrize(("family", "kind", "trained_on"), CASES)
def test_a_saved_adapter_is_applied_synced_resumed_and_exported_whole(
    family, kind, trained_on, make_client, tmp_path
):
    source, start = tmp_path / "source", tmp_path / "start"
    publish(source, family)
    model = published.load(family, source) if trained_on == "own" else text_model(family, source)
    bare = scores(model)
    model = save_adapter(model, start, peft.LoraConfig(**LORA | KINDS[kind]))
    settings = {"lora": starting_from(start), "log_prob_gpus": int(kind not in CHANGE_THE_BASE)}
    client = make_client(str(source), **settings)
    np.testing.assert_allclose(client_scores(client), scores(model), atol=1e-4)
    if settings["log_prob_gpus"]:
        np.testing.assert_allclose(client_scores(client, reference_model=True), bare, atol=1e-4)

    train(client)
    trained = client_scores(client)
    assert np.abs(trained - scores(model)).max() > 0.05
    resumed = make_client(str(source), sampling_gpus=0, **settings)
    resumed.load_checkpoint(client.save_checkpoint().result().path)
    np.testing.assert_allclose(client_scores(resumed), trained, atol=1e-6)

    client.export_hf(tmp_path / "merged").result()
    merged = published.load(family, tmp_path / "merged")
    np.testing.assert_allclose(scores(merged), trained, atol=2e-4)
    client.sync_weights()
    (reply,) = client.generate([[5, 6, 7]], {"max_tokens": 4}).result()
    np.testing.assert_allclose(reply.logprobs, reference.reply_logprobs(merged, [5, 6, 7], reply), atol=2e-4)

    client.export_hf(tmp_path / "adapter", adapter_only=True).result()
    reloaded = peft.PeftModel.from_pretrained(published.load(family, source), tmp_path / "adapter")
    np.testing.assert_allclose(scores(reloaded.get_base_model()), trained, atol=1e-4)
    before, after = (load_file(each / "adapter_model.safetensors") for each in (start, tmp_path / "adapter"))
    before = {
        name: tensor
        for name, tensor in before.items()
        if not name.endswith(("base_layer.weight", "original_module.weight"))
    }
    assert len(after) == len(before)
    for name, tensor in before.items() if trained_on == "own" else ():
        assert torch.equal(after[name], tensor) == ("vis" in name), name


def test_an_adapter_with_the_names_of_transformers_4_is_applied(make_client, tmp_path):
    publish(tmp_path / "source", "gemma3")
    model = save_adapter(
        published.load("gemma3", tmp_path / "source"),
        tmp_path / "start",
        peft.LoraConfig(**LORA | {"target_modules": ["down_proj"]}),
    )
    file = tmp_path / "start" / "adapter_model.safetensors"
    old = {
        name.replace("model.language_model.", "language_model.model."): each.clone()
        for name, each in load_file(file).items()
    }
    save_file(old, file)
    client = make_client(str(tmp_path / "source"), lora=starting_from(tmp_path / "start"), sampling_gpus=0)
    np.testing.assert_allclose(client_scores(client), scores(model), atol=1e-4)


def test_an_adapter_with_a_pair_of_factors_for_each_expert_is_applied(make_client, tmp_path):
    """As peft saved them before transformers stacked the experts. The oracle adds each product by hand."""
    source, names = tmp_path / "source", ["q_proj", "gate_proj", "up_proj", "down_proj"]
    values, tensors = publish(source, "qwen3_moe", "fp32"), {}
    for name in [name for name in values if name.split(".")[-2] in names]:
        first, second = torch.randn(4, values[name].shape[1]) / 10, torch.randn(len(values[name]), 4) / 10
        stem = f"base_model.model.{name.removesuffix('.weight')}"
        tensors |= {f"{stem}.lora_A.weight": first, f"{stem}.lora_B.weight": second}
        values[name] = values[name] + 2 * second @ first
    peft.LoraConfig(**LORA | {"target_modules": names}).save_pretrained(tmp_path / "start")
    save_file(tensors, tmp_path / "start" / "adapter_model.safetensors")
    expected = scores(published.load_values("qwen3_moe", source, values))
    client = make_client(str(source), lora=starting_from(tmp_path / "start"), sampling_gpus=0)
    np.testing.assert_allclose(client_scores(client), expected, atol=1e-4)
    client.export_hf(tmp_path / "merged").result()
    np.testing.assert_allclose(scores(published.load("qwen3_moe", tmp_path / "merged")), expected, atol=1e-4)


@pytest.mark.parametrize("kind", ["whole layers", "tokens", "dora"])
def test_under_bfloat16_all_that_an_adapter_trains_is_fp32(kind, make_client, tmp_path):
    publish(tmp_path / "source", "qwen3")
    save_adapter(
        published.load("qwen3", tmp_path / "source"),
        tmp_path / "start",
        peft.LoraConfig(**LORA | KINDS[kind]),
    )
    client = make_client(str(tmp_path / "source"), lora=starting_from(tmp_path / "start"), dtype="bfloat16")
    train(client, 1)
    client.sync_weights()
    assert client.weight_norm().result().in_sync
    assert client.generate([[5, 6, 7]], {"max_tokens": 2}).result()
    assert {tensor.dtype for tensor in reference.saved_state(client).values()} == {torch.float32}


def test_our_adapter_fails_loudly_on_the_class_that_it_is_not_for(make_client, tmp_path):
    publish(tmp_path / "source", "qwen3_5")
    client = make_client(
        str(tmp_path / "source"), lora={"rank": 2, "target_modules": ["q_proj"]}, sampling_gpus=0
    )
    client.export_hf(tmp_path / "adapter", adapter_only=True).result()
    with pytest.raises(ValueError, match="not found in the base model"):
        peft.PeftModel.from_pretrained(text_model("qwen3_5", tmp_path / "source"), tmp_path / "adapter")


TARGETS = {"target_modules": ["q_proj"]}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (peft.IA3Config(**TARGETS, feedforward_modules=[]), "of the kind IA3"),
        (peft.LoHaConfig(r=4, alpha=8, **TARGETS), "of the kind LOHA"),
        (peft.AdaLoraConfig(lora_alpha=8, total_step=10, **TARGETS), "of the kind ADALORA"),
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "of the kind PROMPT_TUNING"),
        (peft.LoraConfig(**LORA, init_lora_weights="pissa_niter_2"), "cannot be repeated exactly"),
        (peft.LoraConfig(**LORA, init_lora_weights="pissa"), "gives no reference model"),
        (peft.LoraConfig(**LORA, layer_replication=[(0, 2), (1, 2)]), "sets layer_replication"),
        (
            peft.LoraConfig(**LORA, alora_invocation_tokens=[4], task_type="CAUSAL_LM"),
            "sets alora_invocation",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_kinds_are_refused(settings, cause, make_client, tiny_model, tmp_path):
    save_adapter(reference.load(tiny_model()), tmp_path / "start", settings)
    with pytest.raises(ConfigError, match=f"{cause}.*merge this one with peft"):
        make_client(lora=starting_from(tmp_path / "start"), log_prob_gpus=1)


@pytest.mark.parametrize(
    ("changes", "edit", "cause"),
    [
        ({}, lambda tensors: dict(list(tensors.items())[1:]), "lacks 1 tensors"),
        (
            {},
            lambda tensors: {name.replace("layers", "blocks"): each for name, each in tensors.items()},
            "fit no layer",
        ),
        ({}, lambda tensors: {name: each[:, :3] for name, each in tensors.items()}, "size mismatch"),
        (
            KINDS["whole layers"],
            lambda tensors: {n: t for n, t in tensors.items() if "lm_head" not in n},
            "has no tensor",
        ),
        (
            KINDS["embeddings"],
            lambda tensors: {name: each + 1 for name, each in tensors.items()},
            "replaces the model's",
        ),
        ({"lora_bias": True}, dict, "has no bias that an export could merge it into"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_adapter_that_would_apply_in_part_is_refused(
    changes, edit, cause, make_client, tiny_model, tmp_path
):
    save_adapter(reference.load(tiny_model()), tmp_path / "start", peft.LoraConfig(**LORA | changes))
    file = tmp_path / "start" / "adapter_model.safetensors"
    save_file({name: tensor.contiguous().clone() for name, tensor in edit(load_file(file)).items()}, file)
    with pytest.raises(ConfigError, match=cause):
        make_client(lora=starting_from(tmp_path / "start"))


MOE = ["mixtral", "qwen3_moe", "glm4_moe", "deepseek_v3", "gpt_oss", "qwen3_5_moe", "llama4"]
USUAL = ["o_proj", "gate_proj", "up_proj", "down_proj"]
STACKED = ["o_proj", "experts.gate_up_proj", "experts.down_proj"]


@pytest.mark.parametrize("targets", ["all-linear", USUAL, STACKED], ids=["all-linear", "usual", "stacked"])
@pytest.mark.parametrize("family", MOE)
def test_lora_reaches_the_experts_or_says_which_it_leaves_out(family, targets, make_client, tmp_path, caplog):
    publish(tmp_path / "source", family)
    client = make_client(
        str(tmp_path / "source"), lora={"rank": 2, "target_modules": targets}, sampling_gpus=0
    )
    train(client)
    client.export_hf(tmp_path / "merged").result()
    before, after = (published.load(family, tmp_path / name) for name in ("source", "merged"))
    np.testing.assert_allclose(scores(after), client_scores(client), atol=2e-4)
    notices = " ".join(message for message in caplog.messages if "LoRA leaves out" in message)
    for stacked in STACKED[1:]:
        name = [name for name, _ in before.named_parameters() if name.endswith(f".{stacked}")][-1]
        moved = not torch.equal(before.get_parameter(name), after.get_parameter(name))
        assert moved != (repr(stacked) in notices)
        if targets == STACKED or (targets == USUAL and family in ("mixtral", "qwen3_moe", "gpt_oss")):
            assert moved
    for name, weight in before.named_parameters():
        if targets != STACKED and re.search(r"(shared_experts?|mlp)\.up_proj\.weight", name):
            assert torch.equal(weight, after.get_parameter(name)) == (
                ".".join(name.split(".")[-3:-1]) in notices
            )
    client.export_hf(tmp_path / "adapter", adapter_only=True).result()
    reloaded = peft.PeftModel.from_pretrained(before, tmp_path / "adapter").get_base_model()
    np.testing.assert_allclose(scores(reloaded), client_scores(client), atol=1e-4)


def test_experts_that_peft_adapts_although_they_are_excluded_are_named(make_client, tmp_path, caplog):
    publish(tmp_path / "source", "qwen3_moe")
    lora = {"rank": 2, "exclude_modules": r".*\.experts"}
    client = make_client(str(tmp_path / "source"), lora=lora, sampling_gpus=0)
    adapted = any(".experts." in name for name in reference.saved_state(client))
    assert adapted == ("'experts.gate_up_proj'] although lora.exclude_modules" in caplog.text)


@pytest.mark.parametrize("lora", [None, {"rank": 2, "target_modules": ["q_proj"]}])
def test_checkpoints_name_a_qwen3_5_models_tensors_as_its_text_class_does(lora, make_client, tmp_path):
    """Checkpoints that users have saved depend on it."""
    publish(tmp_path / "source", "qwen3_5")
    names = set(reference.saved_state(make_client(str(tmp_path / "source"), lora=lora, sampling_gpus=0)))
    adapter = {f"model.layers.1.self_attn.q_proj.lora_{factor}.default.weight" for factor in "AB"}
    whole = text_model("qwen3_5", tmp_path / "source").named_parameters()
    assert names == (adapter if lora else {name for name, _ in whole})


def test_half_of_a_fused_projection_is_refused(make_client, tmp_path):
    publish(tmp_path, "gpt_oss")
    with pytest.raises(ConfigError, match="half of 'gate_up_proj'"):
        make_client(str(tmp_path), lora={"rank": 2, "target_modules": ["up_proj"]})
