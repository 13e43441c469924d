"""verl's own FSDP2 engine on a CPU, through its hook for new hardware and with no change to verl."""

import os
import sys
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from verl.plugin.platform import set_platform
from verl.plugin.platform.platform_cuda import PlatformCUDA
from workloads import LEARNING_RATE


class _Cpu(PlatformCUDA):
    """verl has no platform for a CPU. It uses the device's module here only to log its memory."""

    device_name = "cpu"
    device_module = SimpleNamespace(
        memory_allocated=int, memory_reserved=int, mem_get_info=lambda: (0, 0), empty_cache=int
    )

    def current_device(self) -> str:
        return "cpu"

    def communication_backend_name(self) -> str:
        return "gloo"


set_platform(_Cpu())  # before the engine's modules read it
# TRL is optional to verl, which fails on the release that is installed here as another contender.
sys.modules["trl"] = None

from verl.trainer.config import CheckpointConfig  # noqa: E402
from verl.utils import tensordict_utils  # noqa: E402
from verl.workers.config import FSDPEngineConfig, FSDPOptimizerConfig, HFModelConfig  # noqa: E402
from verl.workers.engine.fsdp import FSDPEngineWithLMHead  # noqa: E402
from verl.workers.utils.losses import sft_loss  # noqa: E402


class VerlEngine:
    def __init__(self, name: str, tokens_per_micro_batch: int) -> None:
        self._tokens_per_micro_batch = tokens_per_micro_batch
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        self.engine = FSDPEngineWithLMHead(
            HFModelConfig(
                path=name,
                load_tokenizer=False,
                override_config={"attn_implementation": "sdpa"},
                enable_gradient_checkpointing=False,
                use_remove_padding=False,  # which needs flash-attention to keep rows apart cheaply
            ),
            FSDPEngineConfig(
                strategy="fsdp2", mixed_precision={"param_dtype": "fp32"}, use_torch_compile=False
            ),
            FSDPOptimizerConfig(
                lr=LEARNING_RATE,
                weight_decay=0,
                total_training_steps=1,
                override_optimizer_config={"fused": True},
            ),
            CheckpointConfig(),
        )
        self.engine.initialize()

    def update(self, rows: list[tuple[list[int], int]]) -> Any:
        def jagged(tensors: list[torch.Tensor]) -> torch.Tensor:
            return torch.nested.as_nested_tensor(tensors, layout=torch.jagged)

        columns = {
            "input_ids": jagged([torch.tensor(row) for row, _ in rows]),
            "position_ids": jagged([torch.arange(len(row)) for row, _ in rows]),
            "loss_mask": jagged([(torch.arange(len(row)) >= len(row) - count).long() for row, count in rows]),
        }
        limit = max(self._tokens_per_micro_batch, *(len(row) for row, _ in rows))
        settings = {"temperature": 1.0, "use_remove_padding": False, "max_token_len_per_gpu": limit}
        batch = tensordict_utils.get_tensordict(columns, settings)
        with self.engine.train_mode():
            return self.engine.train_batch(batch, partial(sft_loss, None))
