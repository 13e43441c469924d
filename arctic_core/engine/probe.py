"""Finds out at start-up which shortcuts are exact for a model, by comparing with its plain forward pass."""

import logging
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from arctic_core.api.samples import Ints
from arctic_core.engine.decoding.decoder import Continuation, Decoder
from arctic_core.engine.decoding.plain_decoder import PlainDecoder
from arctic_core.engine.decoding.shared_decoder import SharedDecoder
from arctic_core.engine.model.attention import IMPLEMENTATION
from arctic_core.engine.model.causal_lm import CausalLM
from arctic_core.engine.model.packed_linear import PackedLinears, same_input_layers
from arctic_core.engine.model.short_norms import shorten_norms
from arctic_core.errors import ModelError

logger = logging.getLogger(__name__)

# Relative error that rounding alone stays well under.
TOLERANCE = {torch.float32: 3e-5, torch.bfloat16: 5e-2}
ATTENTION_LAYER_TYPES = {"full_attention", "sliding_attention", "chunked_attention"}
PROMPT_LENGTH, REPLY_LENGTH = 5, 3
# A model's own cache can drift from its forward pass a little at each token.
CACHED_REPLY_LENGTH = 16


class _Probe:
    """Two rows that share a prompt and a third that does not, with the model's own logits for them."""

    def __init__(self, model: CausalLM, reply_length: int = REPLY_LENGTH) -> None:
        self.model = model
        length = min(PROMPT_LENGTH + reply_length, model.max_seq_len, model.rope_switch or model.max_seq_len)
        self.prompt_length = max(1, min(PROMPT_LENGTH, length - 1))
        # The middle of the vocabulary, because special tokens sit at its ends.
        tokens = np.random.default_rng(0).integers(
            model.vocab_size // 4, model.vocab_size * 3 // 4, (3, length)
        )
        tokens[1, : self.prompt_length] = tokens[0, : self.prompt_length]
        self.rows: list[Ints] = list(tokens)
        self.expected: Tensor = model.run(**model.padded_inputs(self.rows)).logits.float()

    def close(self, found: Tensor, expected: Tensor) -> bool:
        spread = (expected - expected.mean(-1, keepdim=True)).norm()
        tolerance = TOLERANCE[self.model.dtype] * max(spread, expected.norm() / 4)
        return found.shape == expected.shape and bool((found - expected).norm() <= tolerance)

    def is_causal(self) -> bool:
        return self.close(*self.expected[:2, : self.prompt_length])

    def scores_exactly(self) -> bool:
        hidden, paths = self.model.hidden_states(self.rows)
        logits = self.model.logits(hidden[self.model.on_device(np.concatenate(paths))])
        return self.close(logits, self.expected.flatten(0, 1))

    def head_is_all(self) -> bool:
        """Whether the logits are the head's output as it is. Large inputs bring out even a high cap."""
        hidden = self.model.hidden_states(self.rows)[0][:2] * 64
        self.model.logits_path = "direct"
        direct = self.model.logits(hidden)
        self.model.logits_path = "replayed"
        return torch.equal(direct, self.model.logits(hidden))

    def decodes_exactly(self, decoder: Decoder[Continuation]) -> bool:
        """The last prompt is shorter, and the first row ends early, so padding and dropping are tried too."""
        num_steps = len(self.rows[0]) - self.prompt_length
        lengths = [self.prompt_length, self.prompt_length, 1]
        prompts = [row[:length] for row, length in zip(self.rows, lengths, strict=True)]
        rows = {Continuation(prompt, str(prompt), num_steps): index for index, prompt in enumerate(prompts)}
        found, expected = [], []
        for step in range(num_steps + 1):
            found.append(decoder.advance() if step else decoder.start(list(rows)))
            expected += [self.expected[rows[sequence], sequence.length - 1] for sequence in decoder.running]
            if step == num_steps - 1:
                decoder.release(decoder.running[:1])
            for sequence in decoder.running if step < num_steps else ():
                sequence.token_ids.append(int(self.rows[rows[sequence]][sequence.length]))
        return self.close(torch.cat(found), torch.stack(expected))


def _holds(check: Callable[[], bool]) -> bool:
    try:
        return check()
    except Exception:  # a model may reject a shortcut in any way; the plain path remains
        logger.debug("A probe failed.", exc_info=True)
        return False


def _obstacle_to_sharing(model: CausalLM) -> str | None:
    """What rules sharing out although a short probe, or one in bf16, might not show it."""
    architecture = model.architecture
    if not model.takes_positions:
        return "it takes no position ids"
    # Recurrent layers come with a short convolution, and not every config that has them lists its layers.
    if set(getattr(architecture, "layer_types", None) or ()) - ATTENTION_LAYER_TYPES or any(
        isinstance(layer, torch.nn.Conv1d) for layer in model.module.get_decoder().modules()
    ):
        return "it has layers other than attention that mix tokens"
    if model.rope_switch:
        return (
            f"its position encoding changes past {model.rope_switch} tokens (a lower max_seq_len avoids that)"
        )
    if getattr(architecture, "attn_temperature_tuning", False):
        return "it scales attention by a token's place in the batch"
    return None


def _try_sharing(probe: _Probe, *, for_sampling: bool) -> str | None:
    """Turns sharing on, or returns why it does not work."""
    model = probe.model
    # transformers has no public way to read which attention a model uses.
    native = model.module.config._attn_implementation
    model.module.set_attn_implementation(IMPLEMENTATION)
    if model.architecture._attn_implementation != IMPLEMENTATION:
        model.module.set_attn_implementation(native)
        return "its attention cannot be replaced"
    model.shares_prompts = True
    decoder: SharedDecoder[Continuation] = SharedDecoder(model)
    if _holds(probe.scores_exactly) and (not for_sampling or _holds(lambda: probe.decodes_exactly(decoder))):
        model.cache_bytes_per_token = decoder.kv.bytes_per_token
        return None
    model.module.set_attn_implementation(native)
    model.shares_prompts = False
    return "sharing does not reproduce its forward pass"


def _choose_plain_decoding(probe: _Probe) -> None:
    model = probe.model
    for model.cache_argument in ("past_key_values", "cache_params", None):
        if _holds(lambda: probe.decodes_exactly(PlainDecoder(model))):
            break
    # That scaling counts the padding, and starts far beyond the probe's length.
    if not getattr(model.architecture, "attn_temperature_tuning", False):
        model.decodes_padded = True
        model.decodes_padded = _holds(lambda: probe.decodes_exactly(PlainDecoder(model)))


def _speed_up_decoding(probe: _Probe) -> None:
    """For fp32 on a CPU. Gives up one shortcut after another until decoding is exact."""
    model = probe.model
    kind = SharedDecoder if model.shares_prompts else PlainDecoder
    groups = same_input_layers(model.module, lambda: model.logits(model.hidden_states(probe.rows[:1])[0]))
    norms = shorten_norms(model.module)
    # A model may need its layers' outputs to be contiguous, which those of fused layers are not.
    for choice in (groups, [[layer] for group in groups for layer in group]):
        model.packed_linears = PackedLinears(choice)
        if _holds(lambda: probe.decodes_exactly(kind(model))):
            return
        model.packed_linears.remove()
    for layer in norms:
        del layer.forward
    logger.info("%s decodes without packed weights, which change its results.", model.config.model_name)


@torch.no_grad()
def choose_paths(model: CausalLM, *, for_sampling: bool) -> None:
    name = model.config.model_name
    try:
        probe = _Probe(model)
    except Exception as error:
        cause = "with this LoRA adapter" if model.adapter else "on token ids alone"
        raise ModelError(f"model_name={name!r} cannot run {cause}: {error}") from error
    if not probe.expected.isfinite().all():
        raise ModelError(f"model_name={name!r} gives NaN or infinite logits. Check its weights.")
    if not probe.is_causal():
        # A few architectures lose their causal mask on transformers' SDPA path alone.
        model.module.set_attn_implementation("eager")
        probe = _Probe(model)
    if not probe.is_causal():
        raise ModelError(f"model_name={name!r} lets tokens see later ones. Use a causal language model.")

    model.logits_path = "replayed"
    if not _holds(probe.scores_exactly):
        model.logits_path = "full_forward"
    else:
        model.logits_path = "direct" if _holds(probe.head_is_all) else "replayed"

    obstacle = _obstacle_to_sharing(model) or _try_sharing(probe, for_sampling=for_sampling)
    if obstacle is not None:
        logger.warning("%s takes the slower plain path, without prompt sharing, because %s.", name, obstacle)
    if for_sampling and obstacle is not None:
        _choose_plain_decoding(_Probe(model, CACHED_REPLY_LENGTH))
    if for_sampling and model.device.type == "cpu" and model.dtype == torch.float32:
        _speed_up_decoding(probe)
