"""AdamW on a worker's own rows, with its moments on the device or on the host."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from arctic_core.api.config import OptimizerConfig
from arctic_core.engine.distributed.shards import Shards

MOMENTS = ("exp_avg", "exp_avg_sq")
ADAM_STATE = ("step", *MOMENTS)

State = dict[Tensor, dict[str, Tensor]]


class AdamW:
    def __init__(self, shards: Shards, *, offload: bool) -> None:
        self._local = shards.local
        self._device = torch.device("cpu") if offload else None
        self.state: State = {}

    def state_for(self, weights: Iterable[Tensor]) -> State:
        """Their state, blank where they have none. Nothing changes yet, since memory may run out."""
        return {weight: self.state.get(weight) or self._blank(weight) for weight in weights}

    def _blank(self, weight: Tensor) -> dict[str, Tensor]:
        moments = {name: torch.zeros_like(weight, device=self._device) for name in MOMENTS}
        return {"step": torch.zeros((), device=weight.device), **moments}

    def staging(self, state: State) -> Tensor | None:
        """Room on the device for one weight's moments, if they are kept elsewhere."""
        away = [self._local(each) for each, own in state.items() if own["exp_avg"].device != each.device]
        return away[0].new_empty(len(MOMENTS), max(each.numel() for each in away)) if away else None

    @torch.no_grad()
    def step(self, state: State, staging: Tensor | None, settings: OptimizerConfig, rate: float) -> None:
        self.state |= state
        decayed = [each for each in state if settings.decay_vectors or each.ndim > 1]
        spared = [each for each in state if not (settings.decay_vectors or each.ndim > 1)]
        for group, own in ((decayed, settings), (spared, settings.replace(weight_decay=0))):
            if group:
                self._update(group, staging, own, rate)

    def _update(
        self, group: Sequence[Tensor], staging: Tensor | None, settings: OptimizerConfig, rate: float
    ) -> None:
        for weights, (averages, squares) in self._on_device(group, staging):
            adamw(
                [self._local(each) for each in weights],
                [self._local(each.grad) for each in weights if each.grad is not None],
                averages,
                squares,
                [],
                [self.state[each]["step"] for each in weights],
                fused=True,
                amsgrad=False,
                maximize=False,
                beta1=settings.betas[0],
                beta2=settings.betas[1],
                lr=rate,
                weight_decay=settings.weight_decay,
                eps=settings.eps,
            )

    def _on_device(
        self, weights: Sequence[Tensor], staging: Tensor | None
    ) -> Iterator[tuple[Sequence[Tensor], list[list[Tensor]]]]:
        if staging is None:
            yield weights, [[self._local(self.state[each][name]) for each in weights] for name in MOMENTS]
            return
        for weight in weights:
            kept = [self._local(self.state[weight][name]) for name in MOMENTS]
            staged = [
                room[: each.numel()].view(each.shape).copy_(each)
                for room, each in zip(staging, kept, strict=True)
            ]
            yield [weight], [[each] for each in staged]
            for each, updated in zip(kept, staged, strict=True):
                each.copy_(updated)
