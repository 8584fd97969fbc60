"""A set of generators, kept at its size. It can outlive a run, and serve several at once."""

import asyncio
import logging
from collections.abc import Callable, Iterable
from dataclasses import replace
from operator import attrgetter

from actors.errors import RunError
from actors.generation.config import EngineSpec
from actors.generation.handle import GeneratorHandle, GeneratorLostError, Version, end_actors
from actors.runtime.placement import Placement

log = logging.getLogger("grpo")

TRIES = 3  # at starting a generator, and at a chunk
IF_IT_RECURS = "If the node is short of memory, lower generators.count or chunk_size"

_ROOM_WAIT_S = 60


class GeneratorPool:
    def __init__(self, spec: EngineSpec, placement: Placement) -> None:
        self.spec, self._placement = spec, placement
        self.members = [GeneratorHandle(spec, placement) for _ in range(placement.count)]
        self.error: Exception | None = None
        self.stranded: asyncio.Future[None] = asyncio.get_running_loop().create_future()  # none is left, or can be had
        self._changed, self._routing = asyncio.Event(), asyncio.Lock()
        self._chores = {asyncio.create_task(self._tend(slot)) for slot in range(placement.count)}

    async def placed(self) -> None:
        await asyncio.gather(*(member.placed for member in self.members), return_exceptions=True)

    async def started(self) -> None:
        await self.until(lambda: all(member.is_ready for member in self.members))

    async def least_loaded(self) -> GeneratorHandle:
        """For one caller at a time, so that sending out a large batch does not hold up the groups that come back."""
        async with self._routing:
            await asyncio.sleep(0)
            await self.until(lambda: any(member.is_ready for member in self.members))
            return min(filter(attrgetter("is_ready"), self.members), key=attrgetter("load"))

    async def release(self, version: Version) -> None:
        await asyncio.gather(*(member.release(version) for member in self.members))

    def release_soon(self, versions: Iterable[Version]) -> None:
        for version in versions:
            self._chores.add(chore := asyncio.create_task(self.release(version)))
            chore.add_done_callback(self._chores.discard)

    def close(self) -> None:
        for chore in self._chores:
            chore.cancel()
        end_actors([member.actor for member in self.members])

    async def _tend(self, slot: int) -> None:
        failed_starts, has_served = 0, False
        while not self.error:
            try:
                failed_starts += 1
                if has_served:
                    await self._wait_for_room(self.members[slot])
                await self.members[slot].start(errors_may_pass=has_served)
                failed_starts, has_served = 0, True
                self._changed.set()
                await self.members[slot].watch()
            except GeneratorLostError as error:
                if failed_starts >= TRIES:
                    self.error = RunError(f"a generator keeps failing to start: {error}. {IF_IT_RECURS}.")
                else:
                    log.warning("A generator was lost: %s. It is being replaced, and its groups are redone.", error)
                    self.members[slot] = GeneratorHandle(self.spec, self._placement)
            except Exception as error:
                self.error = error
        self._changed.set()

    async def _wait_for_room(self, replacement: GeneratorHandle) -> None:
        """Another job may have taken the lost one's GPU, and be waiting for this job's others."""
        placed = asyncio.gather(replacement.placed, return_exceptions=True)
        while not (await asyncio.wait([placed], timeout=_ROOM_WAIT_S))[0]:
            log.info("Waiting for the cluster to provide a generator: %s.", replace(self._placement, count=1))
            if not any(member.is_ready for member in self.members) and not self.stranded.done():
                self.stranded.set_result(None)

    async def until(self, condition: Callable[[], bool]) -> None:
        while not self.error and not condition():
            self._changed.clear()
            await self._changed.wait()
        if self.error:
            raise self.error
