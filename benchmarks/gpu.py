"""Checks the engine against plain transformers on one GPU, and then times both. See docs/gpu.md."""

import argparse
import importlib.metadata
import importlib.util
import os
import queue
import signal
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

sys.path.insert(1, str(Path(__file__).absolute().parents[1]))  # the checkout need not be installed
# These bring all else that the engine imports.
PACKAGES = ("torch", "transformers", "peft", "httpx", "pluggy", "pydantic", "xxhash")
if missing := [name for name in PACKAGES if not importlib.util.find_spec(name)]:
    raise SystemExit(f"{sys.executable} lacks {', '.join(missing)}. Install them, or leave PYTHON out.")

from gpu_work import MODELS, PARITY_CASES, TINY, Model, Step  # noqa: E402
from gpu_worker import TaskError, Worker  # noqa: E402
from harness import Measurement, Targets  # noqa: E402

LONG_PROMPT_TARGET = 4
# Shares of the time limit. The last is kept for ending the processes and deleting the models.
PARITY_SHARE, TASK_SHARE, ENDING_SHARE = 0.35, 0.25, 0.03
# Dense bf16 TFLOP/s. The first name that is part of the card's applies.
PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}
CONTENDERS = {
    "long_prompt": {"ours": "our_long_prompt", "transformers": "plain_long_prompt"},
    "grpo": {"ours": "our_grpo", "transformers": "plain_grpo", "continuous batching": "continuous_batching"},
}
TITLES = {"long_prompt": "Long-prompt step", "grpo": "GRPO step"}
COLUMNS = ("sampling s", "tokens/s", "training s", "tokens/s", "MFU", "peak GiB", "start-up s")


def say(line: str) -> None:
    sys.stdout.write(f"{line}\n")  # in one piece, since several threads print
    sys.stdout.flush()


class Run:
    def __init__(self, options: argparse.Namespace, cleanup: ExitStack) -> None:
        self._options, self._started = options, time.monotonic()
        self._folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="arctic-gpu-")))
        os.environ["TMPDIR"] = str(self._folder)  # so that a task that is stopped leaves no file
        self._cases = [(case, dtype) for dtype in ("bfloat16", "float32") for case in options.parity]
        # Compiling takes most of a parity case's time, and about two cores.
        count = max(1, min(len(self._cases), len(os.sched_getaffinity(0)) // 2))
        self._peers, *self._ours = workers = [Worker("gpu_contenders:tidy") for _ in range(1 + count)]
        for worker in workers:
            cleanup.callback(worker.close)
        self._models = {"tiny": TINY} if options.tiny else {name: MODELS[name] for name in options.models}
        self._peak_tflops = options.peak_tflops
        self.failures: list[str] = []
        self.targets = Targets()

    def _deadline(self, share: float) -> float:
        seconds = 60 * self._options.minutes
        return min(time.monotonic() + share * seconds, self._started + (1 - ENDING_SHARE) * seconds)

    def _attempt(self, name: str, worker: Worker, *call: Any, deadline: float) -> Any:
        try:
            return worker.run(*call, deadline=deadline)
        except TaskError as error:
            self.failures.append(name)
            say(f"  {name}: FAILED, because {error}")
            return None

    def describe(self) -> None:
        try:
            card = self._peers.run("gpu_contenders:device_name", deadline=self._deadline(TASK_SHARE))
        except TaskError as error:
            raise SystemExit(f"The engine did not start, because {error}.") from None
        if card is None and not self._options.tiny:
            raise SystemExit("PyTorch sees no GPU. ARGS=--tiny rehearses on the CPU.")
        known = (peak for name, peak in PEAK_TFLOPS.items() if name in (card or ""))
        self._peak_tflops = self._peak_tflops or next(known, None)
        versions = (f"{each} {importlib.metadata.version(each)}" for each in PACKAGES[:3])
        say(", ".join([card or "CPU", *versions]))

    def check_parity(self) -> None:
        """The cases run side by side, and the models to be timed are written meanwhile."""
        say("\nParity with plain transformers: each error, and in brackets its limit")
        idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        for worker in self._ours:
            idle.put(worker)
        deadline = self._deadline(PARITY_SHARE)

        def check(case: str, dtype: str) -> None:
            name, worker = f"{case}, {dtype}", idle.get()
            found = self._attempt(name, worker, "gpu_parity:check", case, dtype, deadline=deadline)
            idle.put(worker)
            if found is not None:
                holds = all(error <= limit for error, limit in found.values())
                self.failures += [] if holds else [name]
                cells = (f"{what} {error:.3g} ({limit:.3g})" for what, (error, limit) in found.items())
                say(f"  {name}: {'ok' if holds else 'FAILED'}; {', '.join(cells)}")

        threads = ThreadPoolExecutor(len(self._ours))
        try:
            checks = [threads.submit(check, *each) for each in self._cases]
            for name, model in self._models.items():
                call = "gpu_contenders:write_model", model, str(self._folder / name)
                self._attempt(f"writing the {name} model", self._peers, *call, deadline=deadline)
            for each in checks:
                each.result()
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._ours[1:]:  # each holds some of the GPU's memory
            worker.close()

    def time_steps(self) -> None:
        """The step with a target goes first, in case time runs out."""
        for kind, contenders in CONTENDERS.items():
            for name, model in self._models.items():
                step, results = getattr(model, kind), {}
                title = f"{TITLES[kind]}, {name}{' with LoRA' * bool(model.lora_rank)}, {step}"
                say(f"\n{title}\n{'':22}{''.join(f'{column:>12}' for column in COLUMNS)}")
                for contender, function in contenders.items():
                    result = self._attempt(
                        f"{contender} ({TITLES[kind]}, {name})",
                        self._ours[0] if contender == "ours" else self._peers,
                        *(f"gpu_contenders:{function}", model, step, str(self._folder / name)),
                        deadline=self._deadline(TASK_SHARE),
                    )
                    if result is not None:
                        results[contender] = result
                        say(f"  {contender:20}{self._cells(model, step, result)}")
                self._compare(results, has_target=kind == "long_prompt" and not self._options.tiny)

    def _cells(self, model: Model, step: Step, result: Measurement) -> str:
        cells = []
        for lap, count in (("sampling", step.num_reply_tokens), ("training", step.num_unique_tokens)):
            seconds = lap in result.steps[0] and result.seconds(lap)
            cells += [f"{seconds:.2f}", f"{count / seconds:,.0f}"] if seconds else ["", ""]
        possible_flops = seconds * 1e12 * (self._peak_tflops or 0)
        cells.append(f"{model.training_flops(step) / possible_flops:.1%}" if possible_flops else "")
        cells += [f"{result.peak_gib:.1f}" if result.peak_gib else "", f"{result.startup_s:.0f}"]
        return "".join(f"{cell:>12}" for cell in cells)

    def _compare(self, results: dict[str, Measurement], *, has_target: bool) -> None:
        ours = results.get("ours")
        for peer, theirs in results.items() if ours else ():
            for lap in theirs.steps[0] if theirs is not ours else ():
                if has_target:
                    self.targets.ahead_of(results, peer, LONG_PROMPT_TARGET, lap)
                else:
                    say(f"  {peer} over ours, {lap}: {theirs.seconds(lap) / ours.seconds(lap):.2f}")

    def finish(self) -> None:
        say(f"\nTook {time.monotonic() - self._started:.0f} s.")
        if self.failures:
            raise SystemExit(f"Failed: {'; '.join(self.failures)}.")
        self.targets.exit()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, known, meaning in (("--parity", PARITY_CASES, "check"), ("--models", MODELS, "time")):
        parser.add_argument(name, nargs="*", choices=known, default=list(known), help=f"what to {meaning}")
    parser.add_argument("--minutes", type=float, default=8, help="the time limit of the whole run")
    parser.add_argument("--peak-tflops", type=float, help="the card's dense bf16 peak, for MFU")
    parser.add_argument("--tiny", action="store_true", help="rehearse on a tiny model, with no speed target")
    options = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Stopped."))
    with ExitStack() as cleanup:
        run = Run(options, cleanup)
        run.describe()
        run.check_parity()
        run.time_steps()
    run.finish()


if __name__ == "__main__":
    main()
