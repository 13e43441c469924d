"""The learning-rate schedules of verl's training engines, as functions of the number of batches done.

Only FSDP's is part of verl. The others are in libraries that need not be installed.
"""

import math
from collections.abc import Callable
from typing import Any

from verl.utils.torch_functional import get_constant_schedule_with_warmup, get_cosine_schedule_with_warmup

from arctic_plugins.adapter.policy import rate_by_step

Schedule = Callable[[int], float]

# How much of the way from the lowest rate to the highest is left, by how far the decay has come.
DECAYS: dict[str, Callable[[float], float]] = {
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "exponential": lambda progress: 2 ** (1 - progress) - 1,
    "minus_sqrt": lambda progress: 1 - math.sqrt(progress),
}
MEGATRON_STYLES = ("constant", "linear", "cosine", "inverse-square-root", "WSD")
VEOMNI_STYLES = ("constant", "linear", "cosine")
# VeOmni does not hand `lr_min` to its linear schedule, which ends at this rate instead.
VEOMNI_LINEAR_FLOOR = 1e-7


def _warmup_steps(optim: Any, total: int) -> int:
    steps: int = optim.lr_warmup_steps or 0
    return steps if steps > 0 else int((optim.lr_warmup_steps_ratio or 0) * total)


def _curve(style: str, first: float, peak: float, last: float, warmup: int, start: int, end: int) -> Schedule:
    """A linear warm-up, the peak until `start`, and then a decay that reaches `last` at `end`."""

    def rate(step: int) -> float:
        if step < warmup:
            return first + (peak - first) * step / warmup
        if style == "constant" or step == warmup:
            return peak
        if step > end:
            return last
        if style == "inverse-square-root":
            return max(last, peak * math.sqrt(max(warmup, 1) / step))
        return last + (peak - last) * DECAYS[style](max(0, step - start) / max(1, end - start))

    return rate


def fsdp(optim: Any, total: int) -> Schedule:
    warmup = _warmup_steps(optim, total)
    if optim.lr_scheduler_type == "cosine":
        shape = {key: optim[key] for key in ("min_lr_ratio", "num_cycles", "zero_indexed_step")}
        return rate_by_step(optim.lr, get_cosine_schedule_with_warmup, warmup, total, **shape)
    return rate_by_step(optim.lr, get_constant_schedule_with_warmup, warmup)


def megatron(optim: Any, total: int) -> Schedule:
    end = total if optim.lr_decay_steps is None else optim.lr_decay_steps
    warmup = _warmup_steps(optim, end)
    style, start = optim.lr_decay_style, warmup
    if style == "WSD":
        style, start = optim.lr_wsd_decay_style, end - optim.lr_wsd_decay_steps
    return _curve(style, optim.lr_warmup_init, optim.lr, optim.min_lr, warmup, start, end)


def automodel(optim: Any, total: int) -> Schedule:
    warmup = _warmup_steps(optim, total)
    first = optim.lr * (0.1 if optim.init_lr_ratio is None else optim.init_lr_ratio)
    last = optim.lr * (0.01 if optim.min_lr_ratio is None else optim.min_lr_ratio)
    return _curve(optim.lr_scheduler_type, first, optim.lr, last, warmup, warmup, total)


def veomni(optim: Any, total: int) -> Schedule:
    style, warmup = optim.lr_scheduler_type, int(optim.lr_warmup_steps_ratio * total)
    if style == "linear":
        linear = _curve(style, optim.lr_start, optim.lr, 0, warmup, warmup, total)
        return lambda step: linear(step) if step < warmup else max(VEOMNI_LINEAR_FLOOR, linear(step))
    end = int(total * optim.lr_decay_ratio)
    return _curve(style, optim.lr_start, optim.lr, optim.lr_min, warmup, warmup, end)


def torchtitan(optim: Any, total: int) -> Schedule:
    """Its warm-up alone, which counts from one. `optimizers` refuses a decay."""
    warmup = max(1, _warmup_steps(optim, total))
    return lambda step: float(optim.lr * min(1, (step + 1) / warmup))
