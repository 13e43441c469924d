"""Tiny random models of real architectures, with weights large enough that a wrong position shows."""

import string

import torch
from tokenizers import Tokenizer, decoders, models
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedTokenizerFast

EOS, SECOND_EOS = 0, 1
# "ab" is a token and so are "a" and "b": text does not give the ids back.
TOKENS = ["<eos>", "<end>", "<unk>", "ab", *string.ascii_lowercase, *string.digits, *" .,?+:\n"]
VOCAB_SIZE = len(TOKENS)

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
GROUPED = SIZES | {"num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 1024}
GPT = {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 1024}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 10000.0,
    "short_factor": [1.0] * 4,
    "long_factor": [4.0] * 4,
    "original_max_position_embeddings": 16,
}

SHARING = {
    "llama": GROUPED,  # rotary positions, grouped keys
    "gpt2": GPT,  # learned positions, tied head, dropout
    "opt": SIZES
    | {"ffn_dim": 48, "word_embed_proj_dim": 16, "init_std": 0.2},  # offset positions, projected head
    "gpt_neox": SIZES,  # partly rotary, parallel residual
    "phi": SIZES,  # head with a bias
    "qwen3": GROUPED,  # normalised queries and keys
    "mistral": GROUPED | {"sliding_window": 6},
    "gemma2": GROUPED  # alternating windows, capped scores and logits
    | {
        "sliding_window": 6,
        "attn_logit_softcapping": 0.5,
        "final_logit_softcapping": 3.0,
        "query_pre_attn_scalar": 8,
    },
    "cohere": SIZES | {"num_key_value_heads": 2, "logit_scale": 0.5},  # scaled logits
    "gpt_oss": GROUPED
    | {"sliding_window": 6, "num_local_experts": 4, "num_experts_per_tok": 2},  # sinks, experts
    "deepseek_v3": SIZES  # latent attention: keys and values of different widths
    | {"num_key_value_heads": 4, "kv_lora_rank": 8, "q_lora_rank": 8}
    | {"qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 6},
    "ernie4_5_moe": GROUPED  # routers that stay in fp32
    | {"moe_num_experts": 2, "moe_k": 2, "moe_intermediate_size": 16, "moe_num_shared_experts": 1},
}
PLAIN = {
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},  # ALiBi
    "gptj": GPT | {"rotary_dim": 4},  # attention that older transformers cannot replace
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},  # no attention
    "lfm2": GROUPED | {"layer_types": ["conv", "full_attention"]},  # convolutions beside attention
    "phi3": SIZES
    | {"max_position_embeddings": 256, "original_max_position_embeddings": 16, "rope_parameters": LONGROPE},
}


def tiny_tokenizer():
    bpe = Tokenizer(
        models.BPE({token: index for index, token in enumerate(TOKENS)}, [("a", "b")], unk_token="<unk>")
    )
    bpe.decoder = decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=bpe,
        eos_token="<eos>",
        pad_token="<eos>",
        unk_token="<unk>",
        extra_special_tokens=["<end>"],
    )
    tokenizer.chat_template = (
        "{% for message in messages %}{{ message.role[0] }}:{{ message.content | lower }}\n{% endfor %}"
        "{% if add_generation_prompt %}a:{% endif %}"
    )
    return tokenizer


def save_tiny_model(folder, architecture, generation=None, tokenizer=True, **changes):
    special = {"vocab_size": VOCAB_SIZE, "eos_token_id": EOS, "bos_token_id": None, "pad_token_id": None}
    settings = special | {"initializer_range": 0.2} | (SHARING | PLAIN)[architecture] | changes
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(architecture, **settings))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:  # biases and norms start out as constants, which would hide faults
                parameter.add_(torch.randn_like(parameter) * 0.1)
    model.save_pretrained(folder)
    if generation:
        GenerationConfig(**generation).to_json_file(folder / "generation_config.json")
    if tokenizer:
        tiny_tokenizer().save_pretrained(folder)
    return str(folder)
