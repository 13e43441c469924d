"""Finds out at start-up which shortcuts are exact for a model, by comparing with its plain forward pass."""

import logging
import math
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from arctic_core.api.samples import Ints
from arctic_core.engine.decoding.decoder import Continuation, Decoder
from arctic_core.engine.decoding.plain_decoder import PlainDecoder
from arctic_core.engine.decoding.shared_decoder import SharedDecoder
from arctic_core.engine.devices import explained
from arctic_core.engine.image_probe import ImageProbe
from arctic_core.engine.model.attention import IMPLEMENTATION
from arctic_core.engine.model.causal_lm import CausalLM
from arctic_core.engine.model.long_prefix import PrefixKV
from arctic_core.engine.model.packed_linear import PackedLinears, same_input_layers
from arctic_core.engine.model.short_norms import shorten_norms
from arctic_core.errors import ModelError, OtherWorkerError

logger = logging.getLogger(__name__)

# A shortcut may differ from the plain pass by this relative error, or by this many times what rounding alone
# does to the model at hand. In bf16, that is already 0.04 for SmolLM2-135M.
TOLERANCE = {torch.float32: 3e-5, torch.bfloat16: 5e-2}
NOISE_MARGIN, NOISE_SAMPLES = 3, 3
# However noisy the model, since a larger error could be a wrong mask or position.
MAX_TOLERANCE = 0.3
INEXACT = "does not reproduce its forward pass"
ATTENTION_LAYER_TYPES = {"full_attention", "sliding_attention", "chunked_attention"}
PROMPT_LENGTH, REPLY_LENGTH = 5, 3
# A model's own cache can drift from its forward pass a little at each token.
CACHED_REPLY_LENGTH = 16

Agree = Callable[[bool], bool]
"""Whether something holds on every worker, since all must take the same paths."""


def described(error: Exception) -> str:
    logger.debug("A probe raised.", exc_info=error)
    places = [
        f" ({Path(each.filename).name}:{each.lineno})" for each in traceback.extract_tb(error.__traceback__)
    ]
    return f"raises {type(error).__name__}: {error!s:.300}{''.join(places[-1:])}"


def _relative_error(found: Tensor, expected: Tensor) -> float:
    spread = (expected - expected.mean(-1, keepdim=True)).norm()
    return float((found - expected).norm() / max(spread, expected.norm() / 4).clamp(min=1e-30))


class _Probe:
    """Two rows that share a prompt and a third that does not, with the model's own logits for them."""

    def __init__(self, model: CausalLM, agree: Agree, reply_length: int = REPLY_LENGTH) -> None:
        self.model, self.agree = model, agree
        length = min(PROMPT_LENGTH + reply_length, model.max_seq_len, model.rope_switch or model.max_seq_len)
        self.prompt_length = max(1, min(PROMPT_LENGTH, length - 1))
        # The middle of the vocabulary, because special tokens sit at its ends.
        tokens = np.random.default_rng(0).integers(
            model.vocab_size // 4, model.vocab_size * 3 // 4, (3, length)
        )
        tokens[1, : self.prompt_length] = tokens[0, : self.prompt_length]
        self.rows: list[Ints] = list(tokens)
        self.expected: Tensor = model.run(**model.padded_inputs(self.rows)).logits.float()
        self.noise = self._rounding_noise()

    def _rounding_noise(self) -> float:
        """How far the logits move if the embeddings are off by one rounding, which redraws the later ones."""
        rng, step = np.random.default_rng(0), torch.finfo(self.model.dtype).eps

        def disturb(layer: Any, inputs: Any, embedded: Tensor) -> Tensor:
            factors = 1 + step * rng.integers(-1, 2, tuple(embedded.shape)).astype(np.float32) / 2
            return (embedded * self.model.on_device(factors)).to(embedded.dtype)

        with self.model.module.get_input_embeddings().register_forward_hook(disturb):
            logits = self.model.run(**self.model.padded_inputs(self.rows * NOISE_SAMPLES)).logits.float()
        return max(_relative_error(each, self.expected) for each in logits.chunk(NOISE_SAMPLES))

    def close(self, found: Tensor, expected: Tensor) -> bool:
        error = _relative_error(found, expected) if found.shape == expected.shape else math.inf
        return error <= min(MAX_TOLERANCE, max(TOLERANCE[self.model.dtype], NOISE_MARGIN * self.noise))

    def failure(self, check: Callable[[], bool]) -> str | None:
        """Why a shortcut cannot be taken. A model may reject one in any way, and the cause is passed on."""
        try:
            cause = None if check() else INEXACT
        except Exception as error:
            if isinstance(error, OtherWorkerError) or explained(error) is not error:
                raise
            cause = described(error)
        return cause if self.agree(cause is None) or cause else "fails on another worker"

    def is_causal(self) -> bool:
        first, second = self.expected[:2, : self.prompt_length]
        return self.agree(self.close(first, second))

    def scores_exactly(self) -> bool:
        hidden, paths = self.model.hidden_states(self.rows)
        logits = self.model.logits(hidden[self.model.on_device(np.concatenate(paths))])
        return self.close(logits, self.expected.flatten(0, 1))

    def continues_exactly(self) -> bool:
        """Whether the first two rows can have their prompt from an earlier pass."""
        past = PrefixKV(self.prompt_length)
        self.model.hidden_states([self.rows[0][: past.length]], record=past)
        hidden, paths = self.model.hidden_states(self.rows[:2], past)
        replies = self.model.on_device(np.concatenate([path[past.length :] for path in paths]))
        return self.close(self.model.logits(hidden[replies]), self.expected[:2, past.length :].flatten(0, 1))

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


def _probe_images(probe: _Probe) -> ImageProbe:
    """On the plain path. Refuses a model that we cannot give images to exactly."""
    made: list[ImageProbe] = []

    def check() -> bool:
        made.append(ImageProbe(probe.model, probe.close))
        return made[0].scores_exactly()

    _refuse_images(probe.model, probe.failure(check))
    assert probe.model.vision is not None
    probe.model.vision.is_bidirectional = probe.agree(made[0].token_types_matter())
    return made[0]


def _refuse_images(model: CausalLM, failure: str | None) -> None:
    if failure:
        raise ModelError(
            f"model_name={model.config.model_name!r} cannot take images here, because a pass with them "
            f"{failure}. Use another model, or set images=False to train it on text."
        )


def _try_sharing(probe: _Probe, images: ImageProbe | None, *, for_sampling: bool) -> str | None:
    """Turns sharing on, or returns why it does not work."""
    model = probe.model
    # transformers has no public way to read which attention a model uses.
    native = model.module.config._attn_implementation
    # A vision tower keeps its own attention.
    model.module.set_attn_implementation({"text_config": IMPLEMENTATION} if images else IMPLEMENTATION)
    if model.architecture._attn_implementation != IMPLEMENTATION:
        model.module.set_attn_implementation(native)
        return "its attention cannot be replaced"
    model.shares_prompts = True
    decoder: SharedDecoder[Continuation] = SharedDecoder(model)
    failure = probe.failure(probe.scores_exactly)
    if for_sampling and not failure:
        failure = probe.failure(lambda: probe.decodes_exactly(decoder))
    if images and not failure:
        failure = probe.failure(images.scores_exactly)
    if images and for_sampling and not failure:
        failure = probe.failure(lambda: images.decodes_exactly(SharedDecoder(model)))
    if failure:
        model.module.set_attn_implementation(native)
        model.shares_prompts = False
        return f"sharing {failure}"
    model.cache_bytes_per_token = decoder.kv.bytes_per_token
    failure = probe.failure(probe.continues_exactly)
    model.computes_prefix_apart = not failure
    report(model, "repeats a long prefix in each micro-batch", "computing it once", failure)
    return None


def report(model: CausalLM, outcome: str, shortcut: str, failure: str | None) -> None:
    if failure:
        logger.warning("%s %s, because %s %s.", model.config.model_name, outcome, shortcut, failure)


def _choose_logits(probe: _Probe) -> None:
    model = probe.model
    model.logits_path = "direct"
    if not probe.failure(lambda: probe.scores_exactly() and probe.head_is_all()):
        model.logits_path = "direct"
        return
    model.logits_path = "replayed"
    if failure := probe.failure(probe.scores_exactly):
        model.logits_path = "full_forward"
    report(model, "makes all of a micro-batch's logits at once", "making them in chunks", failure)


def _choose_plain_decoding(probe: _Probe) -> None:
    model, failures = probe.model, []
    for model.cache_argument in ("past_key_values", "cache_params", None):
        if not (failure := probe.failure(lambda: probe.decodes_exactly(PlainDecoder(model)))):
            break
        failures.append(failure)
    if model.cache_argument is None:
        report(model, "runs each whole reply again for every token", "its own cache", failures[0])
    # That scaling counts the padding, and starts far beyond the probe's length.
    if not getattr(model.architecture, "attn_temperature_tuning", False):
        model.decodes_padded = True
        failure = probe.failure(lambda: probe.decodes_exactly(PlainDecoder(model)))
        model.decodes_padded = not failure
        report(model, "decodes only prompts of one length together", "padding", failure)


def _speed_up_decoding(probe: _Probe) -> None:
    """For fp32 on a CPU. Gives up one shortcut after another until decoding is exact."""
    model = probe.model
    kind = SharedDecoder if model.shares_prompts else PlainDecoder
    groups = same_input_layers(model.module, lambda: model.logits(model.hidden_states(probe.rows[:1])[0]))
    norms = shorten_norms(model.module)
    # A model may need its layers' outputs to be contiguous, which those of fused layers are not.
    for choice in (groups, [[layer] for group in groups for layer in group]):
        model.packed_linears = PackedLinears(choice)
        if not (failure := probe.failure(lambda: probe.decodes_exactly(kind(model)))):
            return
        model.packed_linears.remove()
    for layer in norms:
        del layer.forward
    report(model, "decodes without packed weights", "packing them", failure)


@torch.no_grad()
def choose_paths(model: CausalLM, agree: Agree, *, for_sampling: bool) -> None:
    name = model.config.model_name
    try:
        probe = _Probe(model, agree)
    except Exception as error:
        if explained(error) is not error:
            raise
        cause = "with this LoRA adapter" if model.adapter else "on token ids alone"
        raise ModelError(f"model_name={name!r} cannot run {cause}: {error}") from error
    if not agree(bool(probe.expected.isfinite().all())):
        raise ModelError(f"model_name={name!r} gives NaN or infinite logits. Check its weights.")
    if not probe.is_causal():
        # A few architectures lose their causal mask on transformers' SDPA path alone.
        model.module.set_attn_implementation("eager")
        probe = _Probe(model, agree)
    if not probe.is_causal():
        raise ModelError(f"model_name={name!r} lets tokens see later ones. Use a causal language model.")

    _choose_logits(probe)
    images = _probe_images(probe) if model.vision else None
    obstacle = _obstacle_to_sharing(model) or _try_sharing(probe, images, for_sampling=for_sampling)
    if obstacle is not None:
        logger.warning("%s takes the slower plain path, without prompt sharing, because %s.", name, obstacle)
    if for_sampling and obstacle is not None:
        _choose_plain_decoding(_Probe(model, agree, CACHED_REPLY_LENGTH))
        if images:
            _refuse_images(model, probe.failure(lambda: images.decodes_exactly(PlainDecoder(model))))
    if for_sampling and model.device.type == "cpu" and model.dtype == torch.float32:
        _speed_up_decoding(probe)
    model.forget_images()
