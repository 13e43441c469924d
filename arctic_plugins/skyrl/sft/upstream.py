"""All that SFT takes from SkyRL's private side, under public names."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from skyrl.train.sft_trainer import SFTTrainer

from arctic_plugins.adapter.supervised import refuse_replaced_method


class TrainerHooks(SFTTrainer):
    def _init_workers(self) -> None:
        self.build_dispatch()

    def check_as_skyrl_would(self) -> None:
        """What it leaves until its workers have started."""
        refuse_replaced_method(type(self), TrainerHooks, "_init_workers")
        self._validate_batch_parallelism()

    def data_parallel_size(self) -> int:
        return int(self._dp_size() if self.sft_cfg.strategy == "megatron" else self._num_training_gpus)

    def loader_state(self) -> dict[str, Any]:
        """After the present batch. The loader itself may have gone on to the next."""
        return dict(self._checkpoint_dataloader_state or self.train_dataloader.state_dict())

    @contextmanager
    def saving_loader_as(self, state: dict[str, Any] | None) -> Iterator[None]:
        with patch.object(self, "_checkpoint_dataloader_state", state):
            yield
