"""All the generators of a run, seen as one: routing and versions."""

import asyncio
import itertools
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import ray

from actors.errors import RunError
from actors.generation.config import EngineSpec
from actors.generation.handle import GeneratorHandle, GeneratorLostError, Version
from actors.generation.pool import IF_IT_RECURS, TRIES, GeneratorPool
from actors.runtime.placement import Placement
from actors.types import Group, PolicyVersion, Request, Sampling


@dataclass(frozen=True)
class _Period:
    """The time in which a version takes requests."""

    version: Version
    may_load: asyncio.Task[None]
    chunks: list[asyncio.Task[None]] = field(default_factory=list)


class GeneratorRouter:
    """A request is served by the policy that was current when it was made, however long it waits.

    Background work runs in `tasks`, so an error in any of it ends the run. A `borrowed` roster outlives it.
    """

    def __init__(
        self, spec: EngineSpec, placement: Placement, tasks: asyncio.TaskGroup, borrowed: GeneratorPool | None = None
    ) -> None:
        self._spec, self._tasks, self._is_borrowed = spec, tasks, bool(borrowed)
        self._roster = borrowed or GeneratorPool(spec, placement)
        self._held: dict[PolicyVersion, Version] = {}
        self._current: _Period | None = None
        self.stranded = self._roster.stranded

    async def placed(self) -> None:
        await self._roster.placed()

    async def started(self) -> None:
        await self._roster.started()

    def stage(self, policy: PolicyVersion, bucket: ray.ObjectRef) -> asyncio.Task[None]:
        """Start copying one bucket of a coming policy to every generator that is up.

        Nobody has to wait for that: a generator fetches what it lacks before it serves the policy.
        """
        version = self._held.setdefault(policy, Version(policy))
        version.buckets.append(bucket)

        async def copy(member: GeneratorHandle) -> None:
            with suppress(GeneratorLostError):
                await member.stage(version)

        async def copy_to_all() -> None:
            await asyncio.gather(*(copy(member) for member in self._roster.members if member.is_ready))

        version.copies.append(self._tasks.create_task(copy_to_all()))
        return version.copies[-1]

    def switch_to(self, policy: PolicyVersion) -> None:
        """Serve later requests with a policy that has all its buckets. Without any, it is the base model."""
        old, version = self._current, self._held.setdefault(policy, Version(policy))
        self._current = _Period(version, self._tasks.create_task(self._make_way(old)))
        if old:
            self._tasks.create_task(self._release(old))

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[asyncio.Future[Group]]:
        """Start the requests. Each future resolves as soon as its own group is complete."""
        assert self._current, "switch_to comes first"
        groups = {request.position: asyncio.get_running_loop().create_future() for request in requests}
        # vLLM batches by itself. For transformers, fixed chunks keep the low bits the same on any generator.
        size = 1 if self._spec.config.engine == "vllm" else max(1, self._spec.config.chunk_size // sampling.count)
        for start in range(0, len(requests), size):
            chunk = self._run(self._current, list(requests[start : start + size]), sampling, groups)
            self._current.chunks.append(self._tasks.create_task(chunk))
        return list(groups.values())

    def close(self) -> None:
        if self._is_borrowed:
            self._roster.release_soon(self._held.values())
        else:
            self._roster.close()

    async def _run(
        self, period: _Period, chunk: list[Request], sampling: Sampling, groups: dict[int, asyncio.Future[Group]]
    ) -> None:
        """A lost chunk is redone whole, so its groups come out as they would have."""
        await period.may_load
        for losses in itertools.count(1):
            member, left = await self._roster.least_loaded(), len(chunk)
            member.load += left
            try:
                async for group in member.generate(period.version, chunk, sampling):
                    member.load, left = member.load - 1, left - 1
                    if not groups[group.position].done():
                        groups[group.position].set_result(group)
                return
            except GeneratorLostError as error:
                if losses >= TRIES + len(self._roster.members):  # more than one lost node explains
                    raise RunError(
                        f"{losses} generators were lost on the same prompts: {error}. {IF_IT_RECURS}."
                    ) from None
            finally:
                member.load -= left

    async def _make_way(self, old: _Period | None) -> None:
        if old and self._spec.lora_rank is None:  # whole weights change in place, under no running request
            await asyncio.gather(old.may_load, *old.chunks)

    async def _release(self, period: _Period) -> None:
        await asyncio.gather(*period.chunks, *period.version.copies)
        await self._roster.release(period.version)
        del self._held[period.version.policy]
