"""verl's agent loops, with retries, repeatable seeds, and an end that can be awaited or brought about."""

import asyncio
import traceback
from collections import defaultdict
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import ray
from omegaconf import OmegaConf
from ray.exceptions import RayTaskError
from tensordict import TensorDict
from verl.trainer.ppo.v1 import agent_loop_tq
from verl.utils import tensordict_utils as tu

from arctic_plugins.adapter.notices import logger, notify
from arctic_plugins.verl import images, upstream
from arctic_plugins.verl.rollout_server import MAX_CONCURRENT_CALLS, ROLLOUT_ID

RETRY_DELAYS_S = (0.5, 2.0)
# A user's tool may block its worker, which must not keep a run from ending.
CANCEL_WAIT_S = 10
# verl's own interval. A user's replay buffer may wait for something other than a prompt.
LONGEST_WAIT_S = 2

_VerlWorker: Any = upstream.plain_class(agent_loop_tq.AgentLoopWorkerTQ)


@dataclass
class Failures:
    num_retries: int = 0
    causes: list[str] = field(default_factory=list)
    """One for each rollout that failed at every attempt."""

    def add(self, other: "Failures") -> None:
        self.num_retries += other.num_retries
        self.causes += other.causes

    def as_metrics(self, prefix: str) -> dict[str, float]:
        return {
            f"{prefix}/rollout_failure/retries": self.num_retries,
            f"{prefix}/rollout_failure/lost": len(self.causes),
        }


class ArcticLoopWorker(upstream.AgentLoopHooks, _VerlWorker):
    processor: Any

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._prompts: dict[str, tuple[int, Failures]] = {}
        self._has_ended_a_prompt = asyncio.Event()
        if self.processor is None and OmegaConf.select(self.config, images.SWITCH):
            # verl loads the processors of only a few families. A copy, as ours may be in another thread.
            self.processor = deepcopy(images.processor(self.config).own)
            if template := self.config.actor_rollout_ref.model.custom_chat_template:
                self.processor.chat_template = template

    def check_outputs(self, outputs: list[Any], row: dict[str, Any]) -> None:
        images.refuse_unseen(row.get("raw_prompt", ()), outputs)

    def multi_modal_inputs(self, output: Any) -> dict[str, Any]:
        return images.row_inputs(self.config, output)

    async def run_prompts(self, batch: TensorDict, first_number: int) -> Failures:
        failures, uids = Failures(), list(batch["uid"])
        self._prompts |= {uid: (first_number + index, failures) for index, uid in enumerate(uids)}
        earlier = set(self.background_tasks)
        await self.generate_sequences(batch)
        tasks = self.background_tasks - earlier
        for task in tasks:
            task.add_done_callback(lambda _: self._has_ended_a_prompt.set())
        await asyncio.wait(tasks)
        for task in tasks:
            if not task.cancelled():
                task.result()
        for uid in uids:
            del self._prompts[uid]
        return failures

    async def next_ending(self) -> None:
        """Returns once a prompt has ended since this last returned."""
        await self._has_ended_a_prompt.wait()
        self._has_ended_a_prompt.clear()

    async def cancel_prompts(self) -> None:
        tasks = list(self.background_tasks)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        self._has_ended_a_prompt.set()

    async def run_rollout(self, run: Any, sampling_params: Any, trajectory: Any, row: Any) -> Any:
        """A retry draws the same tokens, so that it cannot select for replies that are easy to score."""
        number, failures = self._prompts[row["uid"]]
        rollout_id = int(trajectory["step"]), bool(trajectory["validate"]), number, row["session_id"]
        attempt = 0
        while True:
            try:
                return await run(sampling_params | {ROLLOUT_ID: (rollout_id, attempt)})
            except Exception as error:
                if attempt == len(RETRY_DELAYS_S):
                    cause = error.cause if isinstance(error, RayTaskError) else error
                    failures.causes.append("".join(traceback.format_exception_only(cause)).strip())
                    raise
                notify(f"A rollout failed with {type(error).__name__}, and will be tried again.")
                logger.info("The cause was:", exc_info=True)
                failures.num_retries += 1
                await asyncio.sleep(RETRY_DELAYS_S[attempt])
                attempt += 1


class _Stage(NamedTuple):
    step: int
    partition: str


class ArcticLoopManager(agent_loop_tq.AgentLoopManagerTQ):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        options: dict[str, Any] = {"max_concurrency": MAX_CONCURRENT_CALLS}  # each refill is a call
        self.agent_loop_workers_class: Any = ray.remote(**options)(ArcticLoopWorker)
        self.failures: defaultdict[str, Failures] = defaultdict(Failures)
        """By partition, of the prompts that have been waited for."""
        self._running: dict[Any, _Stage] = {}
        self._next_endings: dict[Any, Any] = {}
        self._stage: _Stage | None = None
        self._num_prompts = 0

    @property
    def _workers(self) -> list[Any]:
        return list(self.agent_loop_workers)

    def generate_sequences(self, prompts: TensorDict) -> None:
        stage = _Stage(tu.get(prompts, "global_steps"), "val" if tu.get(prompts, "validate") else "train")
        if stage != self._stage:
            self._stage, self._num_prompts = stage, 0
        for worker, chunk in zip(self._workers, prompts.chunk(len(self._workers)), strict=False):
            self._running[worker.run_prompts.remote(chunk, self._num_prompts)] = stage
            self._num_prompts += len(chunk)

    def wait(self) -> bool:
        """Until a worker has ended all the prompts that it got together. False if none were running."""
        if not self._running:
            return False
        self._collect(ray.wait(list(self._running))[0])
        return True

    def wait_for_all(self, partition: str) -> None:
        self._collect([call for call, stage in self._running.items() if stage.partition == partition])

    def wait_for_a_prompt(self) -> bool:
        """As `wait`, for a trainer that takes prompts in whatever order they end."""
        if not self._running:
            return False
        for worker in self._workers:
            if worker not in self._next_endings:
                self._next_endings[worker] = worker.next_ending.remote()
        ready, _ = ray.wait([*self._next_endings.values(), *self._running], timeout=LONGEST_WAIT_S)
        self._next_endings = {each: call for each, call in self._next_endings.items() if call not in ready}
        self._collect_ended()
        return True

    def oldest_running_step(self, present_step: int) -> int:
        self._collect_ended()
        return min((stage.step for stage in self._running.values()), default=present_step)

    def cancel(self) -> None:
        calls = [worker.cancel_prompts.remote() for worker in self._workers]
        ray.wait(calls, num_returns=len(calls), timeout=CANCEL_WAIT_S)

    def _collect_ended(self) -> None:
        if self._running:
            self._collect(ray.wait(list(self._running), num_returns=len(self._running), timeout=0)[0])

    def _collect(self, calls: list[Any]) -> None:
        for call, failures in zip(calls, ray.get(calls), strict=True):
            self.failures[self._running.pop(call).partition].add(failures)
