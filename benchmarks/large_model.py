"""The memory of one of 16 workers that train a model of Qwen3-32B's shape, and of a host with 8 of them.

The engine's own code loads, probes, shards, scores, goes backward and steps, as rank 0 of torch's fake
process group. The weights are sparse files, and large tensors have only shapes. It takes the CPU's branches,
with a GPU's memory, chunk sizes and in-place collectives. CUDA's context, NCCL's buffers, the kernels'
workspaces and the allocator's fragmentation are not counted.
"""

import argparse
import json
import struct
import tempfile
from contextlib import ExitStack
from itertools import groupby
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import psutil
import torch
import torch.distributed as dist
from harness import Targets
from shapes_only import ShapesOnly
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import AutoModelForCausalLM, Qwen3Config
from worker_memory import full_micro_batch

from arctic_core import ArcticRLClientConfig, CrossEntropyLoss, Role
from arctic_core.engine import devices, scorer
from arctic_core.engine.distributed import fsdp
from arctic_core.engine.memory_estimate import Device, footprint
from arctic_core.engine.model import tree_attention
from arctic_core.engine.trainer import Trainer

GIB = 1 << 30
DEVICE_BYTES, WORKERS_PER_HOST = 80 * GIB, 8
QWEN3_32B = {
    "vocab_size": 151936,
    "hidden_size": 5120,
    "intermediate_size": 25600,
    "num_hidden_layers": 64,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
}
FILE_BYTES = 4 * GIB


def save_sparse(architecture: Any, folder: Path) -> int:
    """A checkpoint of bf16 zeros that takes no room on the disk. Returns its size."""
    architecture.save_pretrained(folder)
    with torch.device("meta"):
        weights = AutoModelForCausalLM.from_config(architecture, dtype=torch.bfloat16).state_dict()
    ends = dict(zip(weights, np.cumsum([each.nbytes for each in weights.values()]).tolist(), strict=True))
    files = {name: f"model-{end // FILE_BYTES:05}.safetensors" for name, end in ends.items()}
    for file, names in groupby(weights, files.get):
        entries, size = {}, 0
        for name in names:
            span = [size, size := size + weights[name].nbytes]
            entries[name] = {"dtype": "BF16", "shape": list(weights[name].shape), "data_offsets": span}
        header = json.dumps(entries).encode()
        header += b" " * (-len(header) % 8)
        with open(folder / file, "wb") as stream:
            stream.write(struct.pack("<Q", len(header)) + header)
            stream.truncate(stream.tell() + size)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return max(ends.values())


def as_on_a_gpu(memory: ShapesOnly) -> ExitStack:
    def card() -> Any:
        return SimpleNamespace(total=DEVICE_BYTES, available=DEVICE_BYTES - memory.live_bytes())

    def join_fake_group(_: str, real: Any = dist.init_process_group, **options: Any) -> None:
        real("fake", **options)

    changes = ExitStack()
    for owner, name, value in (
        (psutil, "virtual_memory", card),
        (devices, "_container_memory", tuple),
        (dist, "init_process_group", join_fake_group),
        (fsdp, "gathered_budget", lambda _, *sizes, real=fsdp.gathered_budget: real("cuda", *sizes)),
        (fsdp, "_all_gather_on_cpu", lambda *_, **__: None),
        (fsdp, "_reduce_scatter_on_cpu", lambda *_, **__: None),
    ):
        changes.enter_context(mock.patch.object(owner, name, value))
    for sizes in (scorer.LOGITS_PER_CHUNK, tree_attention.TILE_TOKENS):
        changes.enter_context(mock.patch.dict(sizes, cpu=sizes["cuda"]))
    return changes


def peaks(config: ArcticRLClientConfig) -> tuple[dict[str, int], int]:
    """The device's in each phase, and what passes through the host while the weights are read."""
    memory, cpu, loss, found = ShapesOnly(), torch.device("cpu"), CrossEntropyLoss(), {}
    batch, in_passing = loss.batch(full_micro_batch(config)), 0

    class Watched(fsdp.FsdpShards):
        def shard(self, model: Any) -> None:
            nonlocal in_passing
            super().shard(model)
            found["loading"] = memory.take_peak()
            in_passing = found["loading"] - sum(self.local(each).nbytes for each in model.module.parameters())

    with as_on_a_gpu(memory), memory:
        trainer = Trainer(config, cpu, Watched(FakeStore(), 0, config.training_gpus, cpu, 600))
        found["probes"] = memory.take_peak()
        assert trainer.model.shares_prompts
        # The first step makes the moments, so it is the second pass that has everything beside it.
        for number in ("first", "second"):
            with trainer.shards.collective_op():
                trainer.forward_backward(batch, loss, 1.0)
            found[f"{number} pass"] = memory.take_peak()
            with trainer.shards.collective_op():
                assert not trainer.step(None).skipped
            found[f"{number} step"] = memory.take_peak()
    dist.destroy_process_group()
    return found, in_passing


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=QWEN3_32B["num_hidden_layers"])
    parser.add_argument("--settings", type=json.loads, default={}, help="client settings, as JSON")
    options, targets = parser.parse_args(), Targets()
    with tempfile.TemporaryDirectory() as folder:
        file_bytes = save_sparse(
            Qwen3Config(**QWEN3_32B | {"num_hidden_layers": options.layers}), Path(folder)
        )
        settings = {"model_name": folder, "training_gpus": 16, "sampling_gpus": 0, "dtype": "bfloat16"}
        config = ArcticRLClientConfig(**settings | options.settings)
        libraries = psutil.Process().memory_info().rss
        found, in_passing = peaks(config)
        estimate = footprint(config.jobs[Role.TRAINING], Device("cuda", DEVICE_BYTES, torch.bfloat16)).total
    print("GiB on a device:", ", ".join(f"{phase} {size / GIB:.1f}" for phase, size in found.items()))
    print(
        f"GiB on the host: {libraries / GIB:.1f} of libraries and {in_passing / GIB:.1f} in passing for each "
        f"worker, and at most the {file_bytes / GIB:.1f} of the files in the page cache"
    )
    print(f"doctor's estimate for a device, without its allowance for CUDA: {estimate / GIB:.1f} GiB")
    targets.at_most("GiB on a device", max(found.values()) / GIB, 70)
    targets.at_most("GiB on a host", (WORKERS_PER_HOST * (libraries + in_passing) + file_bytes) / GIB, 200)
    targets.exit()


if __name__ == "__main__":
    main()
