"""The peak resident memory of real workers on the CPU, start-up included, and `doctor`'s estimate of it."""

import argparse
import multiprocessing
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from harness import MODEL, Targets

from arctic_core import ArcticRLClientConfig, Sample, SamplingParams, create_arctic_rl_client

GIB = 1 << 30
# 16.8 million parameters a layer.
RANDOM_MODEL = {"vocab_size": 9000, "hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16}
RECOMPUTING = {"activation_checkpointing": True}
ESTIMATED = {
    "a trainer": RECOMPUTING,
    "with no recomputation": {"activation_checkpointing": False},
    "with LoRA": RECOMPUTING | {"lora": {"rank": 16}},
    "in bf16": RECOMPUTING | {"dtype": "bfloat16", "max_tokens_per_micro_batch": 128},
    "with a sampler and a reference": RECOMPUTING | {"sampling_gpus": 1, "log_prob_gpus": 1},
    "two trainers": RECOMPUTING | {"training_gpus": 2},
}


def full_micro_batch(config: ArcticRLClientConfig, seed: int = 0) -> list[Sample]:
    """A prompt and six replies of half its length."""
    rng, length = np.random.default_rng(seed), config.max_tokens_per_micro_batch // 8
    prompt = rng.integers(1000, 9000, 2 * length).tolist()
    replies = rng.integers(1000, 9000, (6, length)).tolist()
    return [Sample(prompt + reply, [0] * len(prompt) + [1] * length) for reply in replies]


def in_a_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def peaks(config: ArcticRLClientConfig) -> list[int]:
    """Of each process with a model, over two steps. Only the second has the optimizer's state beside it."""

    def own_peak(_: Any = None) -> int:
        """`ru_maxrss` would count the parent's."""
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) << 10

    samples = [each for seed in range(config.training_gpus) for each in full_micro_batch(config, seed)]
    with create_arctic_rl_client(config) as client:
        for batch in ([Sample([1, 2, 3])], samples):
            if config.sampling_gpus:
                client.sync_weights().result()
                client.generate([batch[0].token_ids], SamplingParams(n=4, max_tokens=8)).result()
            if config.log_prob_gpus:
                client.fwd_no_grad(batch, reference_model=True).result()
            client.fwd_bwd(batch, "cross_entropy")
            client.step().result()
        if config.comm_protocol != "ray":
            return [own_peak()]
        import ray

        workers = [worker for job in client._transport._workers.values() for worker in job]
        return ray.get([worker.__ray_call__.remote(own_peak) for worker in workers])


def estimate(config: ArcticRLClientConfig) -> int:
    from arctic_core.cli.sizing.loads import plan
    from arctic_core.cli.sizing.machines import Machine

    return plan(config, [Machine.this(0)]).hosts[0].num_bytes


def measure(name: str, **settings: Any) -> int:
    """The largest peak of any process."""
    config = ArcticRLClientConfig(**{"device": "cpu", "sampling_gpus": 0} | settings)
    if (expected := in_a_new_process(estimate, config)) > psutil.virtual_memory().available:
        raise SystemExit(f"{name} would take about {expected / GIB:.1f} GiB, which is more than is free.")
    found = in_a_new_process(peaks, config)
    print(
        f"{name}: {' + '.join(f'{each / GIB:.2f}' for each in found)} GiB; doctor expects "
        f"{expected / GIB:.2f} in all ({expected / sum(found) - 1:+.0%})",
        flush=True,
    )
    return max(found)


def save_random_model(folder: str, num_layers: int) -> None:
    import torch
    from transformers import AutoModelForCausalLM, LlamaConfig

    architecture = LlamaConfig(**RANDOM_MODEL, num_hidden_layers=num_layers)
    AutoModelForCausalLM.from_config(architecture, dtype=torch.bfloat16).save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=40, help="of the random model; 40 take about 16 GiB")
    parser.add_argument("--estimates", action="store_true", help=f"measure runs of {MODEL} instead")
    options, targets = parser.parse_args(), Targets()
    if options.estimates:
        for name, settings in ESTIMATED.items():
            measure(name, **{"model_name": MODEL, "max_tokens_per_micro_batch": 1024} | settings)
        return
    with tempfile.TemporaryDirectory() as folder:
        in_a_new_process(save_random_model, folder, options.layers)
        settings = {"model_name": folder, "comm_protocol": "ray", "max_tokens_per_micro_batch": 16}
        one, four = (measure(f"training_gpus={count}", **settings, training_gpus=count) for count in (1, 4))
    targets.at_most("peak memory of each of 4 workers over that of one", four / one, 0.35)
    targets.exit()


if __name__ == "__main__":
    main()
