"""verl's agent loops, with retries, repeatable seeds, and an end that can be awaited."""

import asyncio
import traceback
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import RayTaskError
from tensordict import TensorDict
from verl.trainer.ppo.v1 import agent_loop_tq
from verl.utils import tensordict_utils as tu

from arctic_plugins.adapter.notices import logger, notify
from arctic_plugins.verl import upstream
from arctic_plugins.verl.rollout_server import ROLLOUT_ID

RETRY_DELAYS_S = (0.5, 2.0)

_VerlWorker: Any = upstream.plain_class(agent_loop_tq.AgentLoopWorkerTQ)


@dataclass
class Failures:
    num_retries: int = 0
    causes: list[str] = field(default_factory=list)
    """One for each rollout that failed at every attempt."""

    def add(self, other: "Failures") -> None:
        self.num_retries += other.num_retries
        self.causes += other.causes


class ArcticLoopWorker(upstream.AgentLoopHooks, _VerlWorker):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._prompts: dict[str, tuple[int, Failures]] = {}

    async def run_prompts(self, batch: TensorDict, first_number: int) -> Failures:
        failures, uids = Failures(), list(batch["uid"])
        self._prompts |= {uid: (first_number + index, failures) for index, uid in enumerate(uids)}
        earlier = set(self.background_tasks)
        await self.generate_sequences(batch)
        await asyncio.gather(*self.background_tasks - earlier)
        for uid in uids:
            del self._prompts[uid]
        return failures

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


class ArcticLoopManager(agent_loop_tq.AgentLoopManagerTQ):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.agent_loop_workers_class: Any = ray.remote(ArcticLoopWorker)
        self.failures = Failures()
        self._running: list[Any] = []
        self._stage: tuple[int, bool] | None = None
        self._num_prompts = 0

    def generate_sequences(self, prompts: TensorDict) -> None:
        stage = tu.get(prompts, "global_steps"), tu.get(prompts, "validate", False)
        if stage != self._stage:
            self._stage, self._num_prompts = stage, 0
        workers: list[Any] = self.agent_loop_workers
        for worker, chunk in zip(workers, prompts.chunk(len(workers)), strict=False):
            self._running.append(worker.run_prompts.remote(chunk, self._num_prompts))
            self._num_prompts += len(chunk)

    def wait(self, *, for_all: bool = False) -> bool:
        """Until some prompts, or all, have ended. False if none were running."""
        if not self._running:
            return False
        ended, self._running = ray.wait(self._running, num_returns=len(self._running) if for_all else 1)
        for failures in ray.get(ended):
            self.failures.add(failures)
        return True
