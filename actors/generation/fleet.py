"""All the generators of a run, seen as one: routing, versions and replacement."""

import asyncio
import itertools
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import ray

from actors.errors import RunError
from actors.generation.config import EngineSpec
from actors.generation.member import Member, MemberLostError, Version, end_actors
from actors.placement import Placement
from actors.types import Group, Policy, Request, Sampling

log = logging.getLogger("grpo")

_TRIES = 3  # at starting a generator, and at a chunk
_ROOM_WAIT_S = 60
_IF_IT_RECURS = "If the node is short of memory, lower generators.count or chunk_size"


@dataclass(frozen=True)
class _Period:
    """The time in which a version takes requests."""

    version: Version
    may_load: asyncio.Task[None]
    chunks: list[asyncio.Task[None]] = field(default_factory=list)


class Generators:
    """A request is served by the policy that was current when it was made, however long it waits.

    Background work runs in `tasks`, so an error in any of it ends the run.
    """

    def __init__(self, spec: EngineSpec, placement: Placement, tasks: asyncio.TaskGroup) -> None:
        self._spec, self._placement, self._tasks = spec, placement, tasks
        self._members = [Member(spec, placement) for _ in range(placement.count)]
        self._coming: dict[Policy, Version] = {}
        self._current: _Period | None = None
        self._changed = asyncio.Event()
        self._error: Exception | None = None
        self.stranded: asyncio.Future[None] = asyncio.get_running_loop().create_future()  # none is left, or can be had
        self._tending = [asyncio.create_task(self._tend(slot)) for slot in range(placement.count)]

    async def placed(self) -> None:
        await asyncio.gather(*(member.placed for member in self._members), return_exceptions=True)

    async def started(self) -> None:
        await self._until(lambda: all(member.is_ready for member in self._members))

    async def stage(self, policy: Policy, bucket: ray.ObjectRef) -> None:
        """Copy one bucket of a coming policy to every generator that is up. Others fetch it when they need it."""
        version = self._coming.setdefault(policy, Version(policy))
        version.buckets.append(bucket)

        async def copy(member: Member) -> None:
            with suppress(MemberLostError):
                await member.stage(version)

        await asyncio.gather(*(copy(member) for member in self._members if member.is_ready))

    def switch_to(self, policy: Policy) -> None:
        """Serve later requests with a policy whose buckets are all staged. Does not wait."""
        old = self._current
        self._current = _Period(self._coming.pop(policy), self._tasks.create_task(self._make_way(old)))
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
        for task in self._tending:
            task.cancel()
        end_actors([member.actor for member in self._members])

    async def _run(
        self, period: _Period, chunk: list[Request], sampling: Sampling, groups: dict[int, asyncio.Future[Group]]
    ) -> None:
        """A lost chunk is redone whole, so its groups come out as they would have."""
        await period.may_load
        for losses in itertools.count(1):
            await self._until(lambda: any(member.is_ready for member in self._members))
            member = min((member for member in self._members if member.is_ready), key=lambda member: member.load)
            member.load += len(chunk)
            try:
                async for group in member.generate(period.version, chunk, sampling):
                    member.load -= 1
                    if not groups[group.position].done():
                        groups[group.position].set_result(group)
                return
            except MemberLostError as error:
                if losses >= _TRIES + len(self._members):  # more than one lost node explains
                    raise RunError(
                        f"{losses} generators were lost on the same prompts: {error}. {_IF_IT_RECURS}."
                    ) from None

    async def _make_way(self, old: _Period | None) -> None:
        if old and self._spec.lora_rank is None:  # whole weights change in place, under no running request
            await asyncio.gather(old.may_load, *old.chunks)

    async def _release(self, period: _Period) -> None:
        await asyncio.gather(*period.chunks)
        await asyncio.gather(*(member.release(period.version) for member in self._members))

    async def _tend(self, slot: int) -> None:
        failed_starts, has_served = 0, False
        while not self._error:
            try:
                failed_starts += 1
                if has_served:
                    await self._wait_for_room(self._members[slot])
                await self._members[slot].start(errors_may_pass=has_served)
                failed_starts, has_served = 0, True
                self._changed.set()
                await self._members[slot].watch()
            except MemberLostError as error:
                if failed_starts >= _TRIES:
                    self._error = RunError(f"a generator keeps failing to start: {error}. {_IF_IT_RECURS}.")
                else:
                    log.warning("A generator was lost: %s. It is being replaced, and its groups are redone.", error)
                    self._members[slot] = Member(self._spec, self._placement)
            except Exception as error:
                self._error = error
        self._changed.set()

    async def _wait_for_room(self, replacement: Member) -> None:
        """Another job may have taken the lost one's GPU, and be waiting for this job's others."""
        placed = asyncio.gather(replacement.placed, return_exceptions=True)
        while not (await asyncio.wait([placed], timeout=_ROOM_WAIT_S))[0]:
            log.info("Waiting for the cluster to provide a generator: %s.", replace(self._placement, count=1))
            if not any(member.is_ready for member in self._members) and not self.stranded.done():
                self.stranded.set_result(None)

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not self._error and not condition():
            self._changed.clear()
            await self._changed.wait()
        if self._error:
            raise self._error
