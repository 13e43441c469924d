"""How a job's rank 0 divides a call among the job's workers, and joins their replies."""

import asyncio
from collections.abc import Awaitable, Sequence
from typing import Any

from arctic_core.api.call import Call, Reply
from arctic_core.api.jobs import Role
from arctic_core.api.results import Generation
from arctic_core.api.row_keys import row_digest
from arctic_core.api.sampling_params import SequenceRequest
from arctic_core.errors import ArcticError, OtherWorkerError, WorkerDiedError
from arctic_core.ops.definitions import Generate
from arctic_core.transports.weight_transfer import WeightTransfer


def outcome(result: Any) -> Any:
    if isinstance(result, ArcticError):
        raise result
    return result


async def reply_of(job: str, rank: int, reference: Any, *, cancellable: bool = False) -> Any:
    """Only a generation is `cancellable`: ranks that stopped a collective op apart would hang each other."""
    import ray
    from ray.exceptions import RayActorError

    try:
        return await reference
    except asyncio.CancelledError:
        if cancellable and ray.is_initialized():
            ray.cancel(reference)
        raise
    except RayActorError as error:
        raise WorkerDiedError(
            f"The {job} job is gone: its worker of rank {rank} died, or its owner ended. Create a new "
            f"client and load a checkpoint. Ray said: {error}",
            job,
        ) from None


async def _raising(reply: Awaitable[Any]) -> Any:
    return outcome(await reply)


async def all_replies(replies: Sequence[Any]) -> list[Any]:
    """A death ends the wait at once, because the other workers may be waiting for the dead one."""
    results = await asyncio.gather(*replies)
    errors = [result for result in results if isinstance(result, ArcticError)]
    if errors:
        raise next((error for error in errors if not isinstance(error, OtherWorkerError)), errors[0])
    return results


class Group:
    def __init__(self, own: Any, job: str, workers: list[Any]) -> None:
        self._own, self._job, self._workers = own, job, workers
        # Clients may be many. Calls that concern all workers must reach each in the same order.
        self._lock = asyncio.Lock()

    async def call(self, call: Call[Any, Reply]) -> Reply:
        async with self._lock:
            return await self._divide(call)

    async def sync_to(self, sampler: Any, transfer: WeightTransfer[Any], in_flight: bool) -> int:
        async def ask_sampler(call: Call[Any, Reply]) -> Reply:
            reply: Reply = outcome(await reply_of(Role.SAMPLING, 0, sampler.call.remote(call)))
            return reply

        async with self._lock:  # throughout, so that no other client's step comes between
            return await transfer.run(self._divide, ask_sampler, in_flight=in_flight)

    async def _divide(self, call: Call[Any, Reply]) -> Reply:
        parts, join = call.split(len(self._workers)) if self._workers[1:] else ([call], call.join)
        return join(await all_replies([self._ask(rank, part) for rank, part in enumerate(parts)]))

    def _ask(self, rank: int, call: Call[Any, Any]) -> asyncio.Future[Any]:
        if rank == 0:
            return asyncio.create_task(self._own.work(call))
        reference = self._workers[rank].work.remote(call)
        return asyncio.ensure_future(
            reply_of(self._job, rank, reference, cancellable=isinstance(call, Generate))
        )


class ReplicaGroup(Group):
    """Samplers. Each has the whole model, and all sequences of a prompt go to one."""

    def __init__(self, own: Any, job: str, workers: list[Any]) -> None:
        super().__init__(own, job, workers)
        self._loads = [0] * len(workers)
        self._homes: dict[str, list[int]] = {}
        """For each prompt that is being sampled, its replica and its number of open requests."""

    async def call(self, call: Call[Any, Any]) -> Any:
        return await (self._generate(call.sequences) if isinstance(call, Generate) else super().call(call))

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
                self._ask(rank, Generate([seeded[i] for i in share])) for rank, share in shares.items()
            ]
        try:
            results = await asyncio.gather(*map(_raising, replies))
        finally:
            for reply in replies:  # once one has failed, nobody wants the others
                reply.cancel()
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
