"""The models and steps that `make gpu` times, and the arithmetic that they need."""

from dataclasses import dataclass
from typing import Any

from workloads import tokens


@dataclass(frozen=True)
class Shape:
    """Of a Qwen3 model, in the words of its config."""

    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    tie_word_embeddings: bool
    head_dim: int = 128
    vocab_size: int = 151_936
    max_position_embeddings: int = 40_960

    @property
    def weights_in_layers(self) -> int:
        attention = 2 * (self.num_attention_heads + self.num_key_value_heads) * self.head_dim
        return self.num_hidden_layers * self.hidden_size * (attention + 3 * self.intermediate_size)


@dataclass(frozen=True)
class Step:
    num_prompts: int
    prompt_tokens: int
    group_size: int
    reply_tokens: int

    def __str__(self) -> str:
        return f"{self.num_prompts} x ({self.prompt_tokens:,} + {self.group_size} x {self.reply_tokens:,})"

    @property
    def num_reply_tokens(self) -> int:
        return self.num_prompts * self.group_size * self.reply_tokens

    @property
    def num_unique_tokens(self) -> int:
        return self.num_prompts * self.prompt_tokens + self.num_reply_tokens

    def prompts(self) -> list[list[int]]:
        """New ones each time, so that no cache carries anything from one step to the next."""
        return [tokens(self.prompt_tokens) for _ in range(self.num_prompts)]

    def rows(self) -> list[Any]:
        count = self.reply_tokens
        return [(prompt + tokens(count), count) for prompt in self.prompts() for _ in range(self.group_size)]


@dataclass(frozen=True)
class Model:
    shape: Shape
    lora_rank: int
    peer_micro_batch: int
    """The tokens that plain transformers takes at once: about half of an 80 GB card in activations."""
    grpo: Step = Step(8, 512, 8, 128)
    long_prompt: Step = Step(1, 16_384, 8, 1024)

    def training_flops(self, step: Step) -> float:
        """What the update needs if each prompt is computed once and nothing is recomputed."""
        shape, prompt, reply = self.shape, step.prompt_tokens, step.reply_tokens
        products = shape.weights_in_layers * step.num_unique_tokens
        products += shape.hidden_size * shape.vocab_size * step.num_reply_tokens
        pairs = step.num_prompts * prompt**2 / 2 + step.num_reply_tokens * (prompt + reply / 2)
        attention = 2 * pairs * shape.num_hidden_layers * shape.num_attention_heads * shape.head_dim
        # A backward pass costs two forward ones, or one where the weights are frozen.
        return 2 * ((2 if self.lora_rank else 3) * products + 3 * attention)


MODELS = {
    "8B": Model(Shape(4096, 12_288, 36, 32, 8, False), lora_rank=16, peer_micro_batch=4096),
    "0.6B": Model(Shape(1024, 3072, 28, 16, 8, True), lora_rank=0, peer_micro_batch=12_288),
}
TINY = Model(Shape(32, 64, 2, 2, 1, True, 16, 9000), 4, 128, Step(2, 24, 2, 4), Step(1, 200, 3, 8))

# Each is an architecture of `tests/support/tiny_models.py`, changes to its config, and the `lora` setting.
PARITY_CASES = {
    "plain": ("qwen3", {}, None),
    "lora": ("qwen3", {}, {"rank": 8}),
    "caps": ("gemma2", {"sliding_window": 200, "attn_logit_softcapping": 2.0}, None),
    # Every token takes every expert, or rounding would change its choice.
    "sinks": ("gpt_oss", {"sliding_window": 200, "num_local_experts": 2}, None),
}
