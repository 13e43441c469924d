"""Seeded runs through a faulty network. Each must end with the right weights or a clear error, and no job."""

import argparse
import json
import logging
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from pathlib import Path

from harness import HERE, SKYRL_PYTHON, Targets

sys.path.insert(0, str(HERE.parent))  # first, because a dependency installs a `tests` of its own
os.environ["OMP_NUM_THREADS"] = "1"  # on a tiny model, more threads only wait for each other

import numpy as np
import torch
from faulty_network import FaultyNetwork, is_create
from safetensors.torch import load_file
from transformers.utils.logging import disable_progress_bar

from arctic_core import ArcticError, Role, StateError, create_arctic_rl_client
from arctic_core.engine.runner import compute_thread
from arctic_core.transports.http.connection import rest
from arctic_core.transports.http.job import ownership, polling
from tests.support import reference
from tests.support.servers import Call, Proxy, Server, proxying, serving
from tests.support.tiny_models import save_tiny_model

FAULT_RATE = 0.15
NUM_STEPS, RUNS_AT_ONCE = 3, 3
LEAK_TIMEOUT_S = 60
RIGHT, WRONG, LEAKED = "right", "WRONG WEIGHTS", "LEFT A JOB"
REWARD = "def reward(reply, answer):\n    return float(sum(letter in 'aeiou' for letter in reply))\n"
FRAMEWORKS = {
    "verl": (
        sys.executable,
        "actor_rollout_ref.model.path={model} actor_rollout_ref.actor.optim.lr=1e-3 data.train_batch_size=4 "
        "actor_rollout_ref.actor.ppo_mini_batch_size=4 actor_rollout_ref.rollout.n=4 "
        "data.max_prompt_length=64 data.max_response_length=12 trainer.total_training_steps={steps} "
        "trainer.save_freq={steps}",
    ),
    "skyrl": (
        SKYRL_PYTHON,
        "trainer.policy.model.path={model} trainer.policy.optimizer_config.lr=1e-3 "
        "trainer.policy_mini_batch_size=4 generator.n_samples_per_prompt=4 trainer.max_prompt_length=64 "
        "generator.sampling_params.max_generate_length=12 trainer.max_training_steps={steps} "
        "trainer.ckpt_interval={steps} trainer.train_batch_size=4",
    ),
}

targets = Targets()


def shorten_waits() -> None:
    polling.MIN_INTERVAL_S, rest.FIRST_BACKOFF_S, rest.MAX_BACKOFF_S = 0.003, 0.001, 0.01
    ownership.SEARCH_S, ownership.SEARCH_INTERVAL_S = 0, 0.02


def short_run(server: Server, config: dict, network: FaultyNetwork | None = None) -> dict:
    """It accumulates two batches, and submits them again when it is told to."""
    with create_arctic_rl_client(config) as client:
        if network:
            network.may_fail_backward = True
        for step in range(NUM_STEPS):
            rng = np.random.default_rng(step)
            replies = client.generate([[4, 5]], {"n": 2, "max_tokens": 2, "seed": step}).result()
            samples = [reference.make_sample(rng, [4, 5], reply.token_ids) for reply in replies]
            while True:
                for sample in samples:
                    client.fwd_bwd([sample])
                error = client.step().exception()
                if not (isinstance(error, StateError) and "submit the whole batch again" in str(error)):
                    break
            if error:
                raise error
            client.sync_weights().result()
        if network:
            network.deliver_held()
        job = server.board.get(client.jobs.training.partition(":")[0])
        trainer = job.target("training").engine._running[Role.TRAINING].engine
        return compute_thread().submit(deepcopy, trainer.model.tensors()).result()


def jobs_of(server: Server, proxy: Proxy) -> list:
    comments = {json.loads(call.body)["comment"] for call in proxy.calls if is_create(call)}
    return [job for job in list(server.board.jobs.values()) if job.record["comment"] in comments]


def leaves_a_job(server: Server, proxy: Proxy) -> bool:
    deadline = time.monotonic() + LEAK_TIMEOUT_S
    while any(job.status in ("initializing", "running") for job in jobs_of(server, proxy)):
        if time.monotonic() > deadline:
            return True
        time.sleep(0.02)
    return False


def soak(server: Server, config: dict, seeds: range) -> None:
    expected, faults = short_run(server, config | server.settings()), []

    def run(seed: int) -> str:
        network = FaultyNetwork(seed, FAULT_RATE)
        with proxying(server.url, network) as proxy:
            try:
                reference.assert_same_state(
                    short_run(server, config | server.settings(proxy.url), network), expected
                )
                outcome = RIGHT
            except ArcticError as error:
                outcome = type(error).__name__
            except AssertionError:
                outcome = WRONG
            network.deliver_held()
            outcome = LEAKED if leaves_a_job(server, proxy) else outcome
        faults.append(network.counts)
        if outcome in (WRONG, LEAKED):
            print(f"  seed {seed}: {outcome}", flush=True)
        return outcome

    started = time.monotonic()
    with ThreadPoolExecutor(RUNS_AT_ONCE) as pool:
        outcomes = Counter(pool.map(run, seeds))
    print(f"  {len(seeds)} runs in {time.monotonic() - started:.0f} s: {dict(outcomes)}")
    print(f"  requests: {dict(sum(faults, Counter()))}")
    targets.at_most("runs with wrong weights or a job left", outcomes[WRONG] + outcomes[LEAKED], 0)
    targets.at_least("share of runs that finished", outcomes[RIGHT] / len(seeds), 0.5)


def whole_run(name: str, server: Server, model: str, folder: Path, handle) -> torch.Tensor:
    """The weights that the framework's last checkpoint holds."""
    python, settings = FRAMEWORKS[name]
    folder.mkdir()
    (folder / "reward.py").write_text(REWARD)
    (folder / "rows.csv").write_text("prompt,answer\n" + "".join(f"say {n},{n}\n" for n in range(16)))
    with proxying(server.url, handle) as proxy:
        command = [
            *(Path(python).with_name("arctic-rl"), "run", f"{name}/custom"),
            *(each.format(model=model, steps=NUM_STEPS) for each in settings.split()),
            *(f"task.{split}={folder}/rows.csv" for split in ("train", "test")),
            f"task.reward={folder}/reward.py",
            *("remote_backend.backend=cortex", f"remote_backend.cortex.base_url={proxy.url}"),
        ]
        subprocess.run(command, cwd=folder, check=True)
        targets.at_most("jobs left", leaves_a_job(server, proxy), 0)
    storage = server.board.storage
    saved = [(job.id, each) for job in jobs_of(server, proxy) for each in storage.checkpoints(job.id)]
    job_id, last = max(saved, key=lambda pair: pair[1]["created_at"])
    return flat_weights(storage.checkpoint_files(job_id, last["checkpoint_id"]))


def flat_weights(folder: Path) -> torch.Tensor:
    (file,) = folder.glob("model*.safetensors")
    return torch.cat([tensor.flatten() for _, tensor in sorted(load_file(file).items())])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=2000, help="half on each API")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--frameworks", nargs="*", choices=FRAMEWORKS, default=list(FRAMEWORKS))
    options = parser.parse_args()
    disable_progress_bar()
    logging.getLogger("arctic_core.client.model").setLevel(logging.ERROR)
    shorten_waits()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        model = save_tiny_model(folder / "model", "llama", num_hidden_layers=1)
        bare = save_tiny_model(folder / "bare", "llama", tokenizer=False, num_hidden_layers=1)
        config = {"model_name": bare, "optimizer": {"lr": 1e-2}}
        config |= {"checkpoint_path": folder / "checkpoints"}
        with serving(folder / "own") as own, serving(folder / "cortex", cortex_only=True) as cortex:
            for offset, (title, server) in enumerate({"Our own server": own, "Cortex-only": cortex}.items()):
                if seeds := range(options.first_seed + offset, options.first_seed + options.runs, 2):
                    print(title, flush=True)
                    soak(server, config, seeds)
            for name in options.frameworks:
                network = FaultyNetwork(0, FAULT_RATE, spares_steps=True)
                expected = whole_run(name, cortex, model, folder / f"{name}-clean", Call.forward)
                found = whole_run(name, cortex, model, folder / f"{name}-faulty", network)
                print(f"{name} on Cortex-only: {dict(network.counts)}")
                moved = (expected - flat_weights(Path(model))).norm()
                # Rows reach the trainer in the order in which they finish, which changes the rounding.
                targets.at_most(
                    "weights' error, in % of their movement", 100 * (found - expected).norm() / moved, 1
                )
    targets.exit()


if __name__ == "__main__":
    main()
