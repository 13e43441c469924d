"""All that SFT takes from verl's private side, and the names in verl's modules that it replaces."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from verl.trainer import sft_trainer, sft_trainer_ray
from verl.utils import distributed

from arctic_plugins.adapter.supervised import refuse_replaced_method

_Mixin: Any = object


class TrainerHooks(_Mixin):
    def _build_engine(self) -> None:
        self.build_worker()

    def _build_ckpt_handler(self) -> None:
        self.build_checkpoint_handler(super()._build_ckpt_handler)


class WorkerGroupHooks:
    def _query_dispatch_info(self, mesh_name: str) -> list[int]:
        return [0]


def refuse_own_workers(trainer_class: type) -> None:
    for name in ("_build_engine", "_build_ckpt_handler"):
        refuse_replaced_method(trainer_class, TrainerHooks, name)


@contextmanager
def replacing(
    trainer_class: type, ray_trainer_class: type, start_group: Callable[..., Any]
) -> Iterator[None]:
    """A program that is imported inside this gets these in place of verl's own."""
    replacements = [
        (sft_trainer, "SFTTrainer", trainer_class),
        (sft_trainer, "log_gpu_memory_usage", lambda *_, **__: None),  # which fails without a GPU
        (distributed, "initialize_global_process_group", start_group),
        (sft_trainer_ray, "SFTTrainer", ray_trainer_class),
        (
            sft_trainer_ray,
            "run_sft",
            lambda config: ray_trainer_class(config).fit(),
        ),  # with no Ray of its own
    ]
    with ExitStack() as stack:
        for replacement in replacements:
            stack.enter_context(patch.object(*replacement))
        yield
