"""A 16k prompt with 8 replies of 1k under an 8k micro-batch limit, beside one micro-batch for it all."""

import tempfile
import time
from pathlib import Path

import torch
import workloads
from harness import Targets
from ours import connected
from safetensors.torch import load_file

from arctic_core import Sample

PROMPT, REPLIES, REPLY, LIMIT = 16_384, 8, 1024, 8192


def gradient(model: str, samples: list[Sample], limit: int, folder: Path) -> tuple[torch.Tensor, float]:
    # With beta1 = 0 and no clipping, Adam's first moment is the gradient.
    settings = {"sampling_gpus": 0, "optimizer": {"betas": (0.0, 0.999), "max_grad_norm": None}}
    with connected(model, max_tokens_per_micro_batch=limit, **settings) as client:
        started = time.perf_counter()
        computed = client.fwd_bwd(samples, "cross_entropy").result().metrics["num_computed_tokens"]
        print(f"Under a limit of {limit:,}: {computed:,.0f} tokens in {time.perf_counter() - started:.1f} s")
        client.step()
        (file,) = Path(client.save_checkpoint(folder / str(limit)).result().path).glob("optimizer-*")
    moments = [each.flatten() for name, each in sorted(load_file(file).items()) if name.endswith("exp_avg")]
    return torch.cat(moments), computed


def main() -> None:
    targets, prompt, unique = Targets(), workloads.tokens(PROMPT), PROMPT + REPLIES * REPLY
    samples = [Sample(prompt + workloads.tokens(REPLY), [0] * PROMPT + [1] * REPLY) for _ in range(REPLIES)]
    with tempfile.TemporaryDirectory() as folder:
        model = workloads.small_model(Path(folder, "model"), 16_384)
        (found, computed), (expected, _) = (
            gradient(model, samples, each, Path(folder)) for each in (LIMIT, unique)
        )
    targets.at_most("computed over unique tokens", computed / unique, 1.1)
    targets.at_most(
        "gradient's error in millionths", 1e6 * float((found - expected).norm() / expected.norm()), 100
    )
    targets.exit()


if __name__ == "__main__":
    main()
