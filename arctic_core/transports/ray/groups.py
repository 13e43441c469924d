"""How a role's rank 0 shares an op among the role's workers, and joins their results."""

import asyncio
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from arctic_core.api.jobs import Role
from arctic_core.api.results import Generation, combine_losses
from arctic_core.api.row_keys import row_digest
from arctic_core.api.sampler_engine import Fingerprint
from arctic_core.api.sampling_params import SequenceRequest
from arctic_core.errors import ArcticError, OtherWorkerError, WorkerDiedError

Arguments = dict[str, Any]


def outcome(result: Any) -> Any:
    if isinstance(result, ArcticError):
        raise result
    return result


async def reply_of(role: Role, rank: int, reference: Any) -> Any:
    from ray.exceptions import RayActorError

    try:
        return await reference
    except RayActorError as error:
        raise WorkerDiedError(
            f"The {role} job is gone: its worker of rank {rank} died, or its owner ended. Create a new "
            f"client and load a checkpoint. Ray said: {error}",
            role,
        ) from None


async def all_replies(replies: Sequence[Any]) -> list[Any]:
    """A death ends the wait at once, because the other workers may be waiting for the dead one."""
    results = await asyncio.gather(*replies)
    errors = [result for result in results if isinstance(result, ArcticError)]
    if errors:
        raise next((error for error in errors if not isinstance(error, OtherWorkerError)), errors[0])
    return results


class Group(ABC):
    def __init__(self, own: Any, role: Role, workers: list[Any]) -> None:
        self._own, self._role, self._workers = own, role, workers
        # Clients may be many. Ops that concern all workers must reach each in the same order.
        self._lock = asyncio.Lock()

    @abstractmethod
    async def call(self, method: str, arguments: Arguments) -> Any: ...

    def _ask(self, rank: int, method: str, arguments: Arguments) -> asyncio.Future[Any]:
        if rank == 0:
            return asyncio.create_task(self._own.work(method, arguments))
        return asyncio.ensure_future(
            reply_of(self._role, rank, self._workers[rank].work.remote(method, arguments))
        )

    async def _ask_all(self, method: str, arguments: Arguments) -> list[Any]:
        return await all_replies([self._ask(rank, method, arguments) for rank in range(len(self._workers))])


class ShardedGroup(Group):
    """The trainer or the reference model. Each worker has a share of the weights and of each batch."""

    async def call(self, method: str, arguments: Arguments) -> Any:
        async with self._lock:
            if method == "sync_to":
                return await self._sync_to(arguments["sampler"])
            if len(self._workers) == 1 or method == "delete_checkpoint":
                return await self._ask(0, method, arguments)
            if "batch" in arguments:
                return await self._divide(method, arguments)
            results = await self._ask_all(method, arguments)
            return _add_up(results) if method == "fingerprint" else results[0]

    async def _divide(self, method: str, arguments: Arguments) -> Any:
        batch = arguments["batch"]
        parts = batch.divide(len(self._workers))
        results = await all_replies(
            [self._ask(rank, method, arguments | {"batch": part}) for rank, (part, _) in enumerate(parts)]
        )
        if method == "forward_backward":
            return combine_losses(results)
        entropy = arguments["entropy"]
        scores = np.zeros((2, batch.num_targets), np.float32)
        for (_, targets), found in zip(parts, results, strict=True):
            scores[: 1 + entropy, targets] = found[: 1 + entropy]
        return scores[0], scores[1] if entropy else None

    async def _sync_to(self, sampler: Any) -> Any:
        async def ask_sampler(method: str, **arguments: Any) -> Any:
            return outcome(await reply_of(Role.SAMPLING, 0, sampler.call.remote(method, arguments)))

        dtypes = {name: dtype for name, (_, dtype) in (await ask_sampler("weight_layout")).items()}
        plans = await self._ask_all("plan_sync", {"dtypes": dtypes})
        shapes, version, _ = plans[0]
        sources = [(worker, count) for worker, (_, _, count) in zip(self._workers, plans, strict=True)]
        try:
            return await ask_sampler("sync", shapes=shapes, pieces=sources, version=version)
        finally:
            # Frees the last buckets, and names a dead rank.
            await self._ask_all("plan_sync", {"dtypes": None})


def _add_up(shares: list[Fingerprint]) -> Fingerprint:
    checksums = {
        name: (dtype, sum(own[name][1] or 0 for _, own in shares if name in own))
        for name, (dtype, _) in shares[0][1].items()
    }
    return math.hypot(*(norm for norm, _ in shares)), dict(checksums)


class ReplicaGroup(Group):
    """Samplers. Each has the whole model, and all sequences of a prompt go to one."""

    def __init__(self, own: Any, role: Role, workers: list[Any]) -> None:
        super().__init__(own, role, workers)
        self._loads = [0] * len(workers)
        self._homes: dict[str, list[int]] = {}
        """For each prompt that is being sampled, its replica and its number of open requests."""

    async def call(self, method: str, arguments: Arguments) -> Any:
        if method == "generate":
            return await self._generate(arguments["sequences"])
        async with self._lock:
            if method not in ("sync", "fingerprint", "sleep", "wake", "empty_cache"):
                return await self._ask(0, method, arguments)
            first, *others = await self._ask_all(method, arguments)
            if method == "fingerprint":  # a tensor on which the replicas disagree matches no trainer's
                for name, entry in first[1].items():
                    if any(checksums[name] != entry for _, checksums in others):
                        first[1][name] = entry[0], None
            return first

    async def _generate(self, sequences: list[SequenceRequest]) -> list[Generation]:
        groups: dict[str, list[int]] = {}
        for index, row in enumerate(sequences):
            groups.setdefault(row_digest(row.prompt), []).append(index)
        costs = {key: sum(sequences[index].max_tokens for index in group) for key, group in groups.items()}
        shares: dict[int, list[int]] = {}
        async with self._lock:
            # Seeds are drawn here, so that the samples do not depend on the number of replicas.
            seeded = self._own.engine.with_seeds(sequences)
            for key in sorted(groups, key=costs.__getitem__, reverse=True):
                home = self._homes.setdefault(key, [self._loads.index(min(self._loads)), 0])
                home[1] += 1
                self._loads[home[0]] += costs[key]
                shares.setdefault(home[0], []).extend(groups[key])
            replies = [
                self._ask(rank, "generate", {"sequences": [seeded[i] for i in share]})
                for rank, share in shares.items()
            ]
        try:
            results = await all_replies(replies)
        finally:
            for key, cost in costs.items():
                home = self._homes[key]
                home[1] -= 1
                self._loads[home[0]] -= cost
                if not home[1]:
                    del self._homes[key]
        found = {
            index: reply
            for share, own in zip(shares.values(), results, strict=True)
            for index, reply in zip(share, own, strict=True)
        }
        return [found[index] for index in range(len(sequences))]
