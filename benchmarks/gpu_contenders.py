"""The tasks that `make gpu` times. Each loads its model, warms up, and returns a `Measurement`."""

import gc
import os
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import asdict

import ours
import torch
from gpu_parity import DEVICE, on_the_fast_path
from gpu_work import Model, Step
from harness import Measurement
from peers import Plain
from transformers import AutoModelForCausalLM, Qwen3Config

from arctic_core import ArcticRLClient
from arctic_core.engine.runner import compute_thread

MAX_ROUNDS, ENOUGH_SECONDS = 3, 4
DTYPE = "bfloat16"
# More than this, left on the GPU by one task, would distort the next one's peak.
MAX_LEFT_BYTES = 1 << 29

Laps = Iterator[str]
"""A step that gives the name of each part when that part is done."""


def tidy() -> bool:
    compute_thread().submit(int).result()  # which frees a client's memory after its shutdown has returned
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_allocated() < MAX_LEFT_BYTES


def device_name() -> str | None:
    return torch.cuda.get_device_name() if DEVICE == "cuda" else None


def write_model(model: Model, folder: str) -> None:
    config = Qwen3Config(**asdict(model.shape))
    with torch.device(DEVICE):  # a CPU takes minutes to draw 8 billion weights
        random = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, DTYPE))
    random.save_pretrained(folder, max_shard_size="4GB")
    os.sync()  # or the disk would still be busy while the first contender is timed


def _now() -> float:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def _timed(laps: Laps) -> dict[str, float]:
    seconds, last = {}, _now()
    for name in laps:
        now = _now()
        seconds[name], last = now - last, now
    return seconds


def _measure(started: float, step: Callable[[], Laps], warm_up: Laps | None = None) -> Measurement:
    _timed(warm_up or step())
    result = Measurement(startup_s=_now() - started)
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
    enough = _now() + ENOUGH_SECONDS
    while len(result.steps) < MAX_ROUNDS and not (result.steps and _now() > enough):
        result.steps.append(_timed(step()))
    result.peak_gib = torch.cuda.max_memory_allocated() / 2**30 if DEVICE == "cuda" else 0
    return result


def _client(model: Model, folder: str, **settings: int) -> AbstractContextManager[ArcticRLClient]:
    lora = {"rank": model.lora_rank} if model.lora_rank else None
    return on_the_fast_path(folder, dtype=DTYPE, lora=lora, **settings)


def our_long_prompt(model: Model, step: Step, folder: str) -> Measurement:
    def laps() -> Laps:
        ours.update(client, step.rows())
        yield "training"

    started = _now()
    with _client(model, folder, sampling_gpus=0) as client:
        return _measure(started, laps)


def our_grpo(model: Model, step: Step, folder: str) -> Measurement:
    def laps() -> Laps:
        samples = ours.sampled(client, step.prompts(), step.group_size, step.reply_tokens)
        yield "sampling"
        client.fwd_bwd(samples)
        client.step().result()
        client.sync_weights().result()
        yield "training"

    started = _now()
    with _client(model, folder) as client:
        return _measure(started, laps)


def _plain(model: Model, folder: str) -> Plain:
    return Plain(folder, DEVICE, getattr(torch, DTYPE), model.lora_rank, model.peer_micro_batch)


def _update(plain: Plain, rows: list[tuple[list[int], int]], gains: torch.Tensor) -> None:
    """Recomputes activations only once they have failed to fit, so that the peer is as fast as it can be."""
    try:
        # transformers recomputes only in train mode, in which it also refuses to sample with a cache.
        plain.model.train()
        plain.backward(rows, gains)
    except torch.OutOfMemoryError:
        if plain.model.is_gradient_checkpointing:
            raise
    else:
        plain.step()
        plain.model.eval()
        return
    plain.optimizer.zero_grad()
    plain.model.gradient_checkpointing_enable({"use_reentrant": False})
    _update(plain, rows, gains)


def plain_long_prompt(model: Model, step: Step, folder: str) -> Measurement:
    def laps(num_rows: int | None = None) -> Laps:
        rows = step.rows()[:num_rows]
        _update(plain, rows, torch.ones(len(rows)))
        yield "training"

    started, plain = _now(), _plain(model, folder)
    # Each row is a micro-batch of its own, so one row warms up all that the others use.
    return _measure(started, laps, warm_up=laps(1))


def plain_grpo(model: Model, step: Step, folder: str) -> Measurement:
    def laps() -> Laps:
        rows, gains = plain.sampled(step.prompts(), step.group_size, step.reply_tokens)
        yield "sampling"
        _update(plain, rows, gains)
        yield "training"

    started, plain = _now(), _plain(model, folder)
    return _measure(started, laps)


def continuous_batching(model: Model, step: Step, folder: str) -> Measurement:
    """It samples from the model without an adapter, as it would from a merged one."""

    def laps() -> Laps:
        answer([(prompt, step.reply_tokens) for prompt in step.prompts() for _ in range(step.group_size)])
        yield "sampling"

    started, plain = _now(), Plain(folder, DEVICE, getattr(torch, DTYPE))
    # Room for every row twice over, in its default blocks of 256 tokens.
    num_blocks = 2 * step.num_prompts * step.group_size * -(-(step.prompt_tokens + step.reply_tokens) // 256)
    with plain.batching(num_blocks=num_blocks, max_batch_tokens=2 * step.prompt_tokens) as answer:
        return _measure(started, laps)
