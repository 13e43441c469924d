"""Our fast path against plain transformers on the same device, on small random models."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

import numpy as np
import ours
import torch
import transformers
from gpu_work import PARITY_CASES
from torch import Tensor

from arctic_core import ArcticRLClient, Sample, builtins, register_plugin
from tests.support import reference
from tests.support.tiny_models import save_tiny_model

register_plugin(builtins)  # a checkout that is not installed has no entry points
transformers.logging.set_verbosity_error()

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Heads as wide as a GPU's kernels like them. Rows and windows span several of those kernels' blocks.
SIZES = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 64, "initializer_range": 0.1}
MICRO_BATCH_TOKENS = 384
REPLIES_BY_PROMPT = {500: (150, 70, 33, 1), 90: (140, 20), 11: (5,)}
"""The first prompt is longer than a micro-batch."""
FP32_LIMITS = {"log-probs": 2e-4, "gradient": 2e-3, "sampler": 2e-4}
# In bf16, an error may be this many times the one that plain transformers makes in bf16.
BF16_FACTOR = 3
MAX_COMPUTED_OVER_UNIQUE = 1.1


@contextmanager
def on_the_fast_path(model: str, **settings: Any) -> Iterator[ArcticRLClient]:
    """A client that raises at its end if the engine has fallen back, of which it always warns."""
    logger, warnings = logging.getLogger("arctic_core.engine"), BufferingHandler(1000)
    warnings.setLevel(logging.WARNING)
    logger.addHandler(warnings)
    try:
        # The folder is for the checkpoint that a client saves when a run ends with an error.
        with tempfile.TemporaryDirectory() as folder:
            common = {"device": DEVICE, "sampler": "arctic", "checkpoint_path": folder}
            with ours.connected(model, **common | settings) as client:
                yield client
    finally:
        logger.removeHandler(warnings)
    if warnings.buffer or not client.capabilities.shares_prompts:
        raise RuntimeError(f"The fast path was not taken: {[each.getMessage() for each in warnings.buffer]}")


def _samples() -> list[Sample]:
    rng, samples = np.random.default_rng(0), []
    for length, reply_lengths in REPLIES_BY_PROMPT.items():
        prompt = reference.tokens(rng, length)
        samples += [reference.make_sample(rng, prompt, reference.tokens(rng, each)) for each in reply_lengths]
    return samples


def _plain(folder: Path, adapter: Path | None, dtype: torch.dtype) -> tuple[Tensor, dict[str, Tensor]]:
    """The log-probs and the gradient, from one row at a time with eager attention."""
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, **options)
    if adapter:
        from peft import PeftModel

        model = PeftModel.from_pretrained(model, adapter, is_trainable=True, torch_device="cpu")
        model = model.get_base_model()
    model, rows = model.to(DEVICE).eval(), []
    for sample in _samples():
        row, first = torch.tensor(sample.token_ids, device=DEVICE), int(np.argmax(sample.loss_mask))
        logits = model(row[None], use_cache=False).logits[0, first - 1 : -1].float()
        rows.append(logits.log_softmax(-1).gather(1, row[first:, None])[:, 0])
    logprobs = torch.cat(rows)
    gradient = reference.gradient_of(-logprobs.mean(), model)
    return logprobs.detach().cpu(), {name: each.float().cpu() for name, each in gradient.items()}


def _at_targets(rows: list[Any], samples: list[Sample]) -> Tensor:
    return torch.cat([torch.tensor(row[each.loss_mask]) for row, each in zip(rows, samples, strict=True)])


def _scores(client: ArcticRLClient, samples: list[Sample]) -> Tensor:
    rows = client.fwd_no_grad(samples).result().logprobs
    return _at_targets(rows, samples)


def _rms(found: Tensor, expected: Tensor) -> float:
    return float((found - expected).square().mean().sqrt())


def _worst_tensor(found: dict[str, Tensor], expected: dict[str, Tensor]) -> float:
    """Against its own size, so that a small one such as the sinks' counts, unless that is all but zero."""
    least = 1e-3 * torch.stack([each.norm() for each in expected.values()]).norm()
    errors = [(found[name] - each).norm() / max(each.norm(), least) for name, each in expected.items()]
    return float(torch.stack(errors).max())


def check(case: str, dtype: str) -> dict[str, tuple[float, float]]:
    """Each error with its limit. They are taken after a step and a sync, when an adapter has an effect."""
    torch.compiler.reset()  # the limit on recompilations is meant for one model
    architecture, changes, lora = PARITY_CASES[case]
    samples = _samples()
    settings = {
        "dtype": dtype,
        "lora": lora,
        "max_tokens_per_micro_batch": MICRO_BATCH_TOKENS,
        # With beta1 = 0 and no clipping, Adam's first moment is the last gradient.
        "optimizer": {"lr": 3e-3, "betas": (0.0, 0.999), "max_grad_norm": None},
    }
    with tempfile.TemporaryDirectory() as scratch:
        source, trained = Path(scratch, "source"), Path(scratch, "trained")
        save_tiny_model(source, architecture, tokenizer=False, **SIZES | changes)
        with on_the_fast_path(str(source), **settings) as client:
            client.fwd_bwd(samples, "cross_entropy")
            client.step().result()
            client.sync_weights().result()
            client.export_hf(trained, adapter_only=bool(lora)).result()
            logprobs = _scores(client, samples)
            metrics = client.fwd_bwd(samples, "cross_entropy").result().metrics
            gradient = reference.take_gradient(client)
            prompts = {tuple(each.token_ids[~each.loss_mask].tolist()) for each in samples}
            drawn = ours.sampled(client, list(map(list, sorted(prompts))), 3, 20)
            sampled = _at_targets([each.old_logprobs for each in drawn], drawn)
            errors = {"sampler": _rms(sampled, _scores(client, drawn))}
        folders = (source, trained) if lora else (trained, None)
        exact, exact_gradient = _plain(*folders, torch.float32)
        errors |= {"log-probs": _rms(logprobs, exact), "gradient": _worst_tensor(gradient, exact_gradient)}
        limits = FP32_LIMITS
        if dtype == "bfloat16":
            rounded, rounded_gradient = _plain(*folders, torch.bfloat16)
            limits = dict.fromkeys(FP32_LIMITS, BF16_FACTOR * _rms(rounded, exact))
            limits["gradient"] = BF16_FACTOR * _worst_tensor(rounded_gradient, exact_gradient)
    num_unique = sum(length + sum(replies) for length, replies in REPLIES_BY_PROMPT.items())
    computed = metrics["num_computed_tokens"] / num_unique, MAX_COMPUTED_OVER_UNIQUE
    return {name: (errors[name], limit) for name, limit in limits.items()} | {"computed/unique": computed}
