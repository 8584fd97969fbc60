"""A set of generators, kept at its size. It can outlive a run, and serve several runs at once."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from operator import attrgetter
from typing import Any, TypeVar

from actors.errors import RunError
from actors.generation.config import EngineSpec
from actors.generation.handle import GeneratorHandle, end_actors
from actors.runtime.placement import Placement
from actors.types import PolicyVersion
from actors.weights.transfer import GeneratorLostError

log = logging.getLogger("grpo")

T = TypeVar("T")

TRIES = 3  # at starting a generator, and at sampling a chunk
IF_IT_RECURS = "If the node is short of memory, lower generators.count or chunk_size"

_ROOM_WAIT_S = 60


class GeneratorPool:
    def __init__(self, spec: EngineSpec, placement: Placement) -> None:
        self.spec = spec
        self.generators = [GeneratorHandle(spec, placement) for _ in range(placement.count)]
        self.error: Exception | None = None  # why the pool can serve nothing more
        # Resolves when every generator is lost and the cluster has no room for a replacement.
        self.none_left: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._placement = placement
        self._changed = asyncio.Event()
        self._routing = asyncio.Lock()
        self._listening: dict[GeneratorHandle, asyncio.Task[None]] = {}  # to those that are full
        self._sleep_requests = self._sleeps = 0  # the calls of `asleep`, and those of them that have the GPU
        self._tasks = {asyncio.create_task(self._keep_running(slot)) for slot in range(placement.count)}

    async def placed(self) -> None:
        await asyncio.gather(*(generator.placed for generator in self.generators), return_exceptions=True)

    async def started(self) -> None:
        await self._until(lambda: all(generator.is_ready for generator in self.generators))

    def ready(self) -> list[GeneratorHandle]:
        return [generator for generator in self.generators if generator.is_ready]

    async def any_ready(self) -> None:
        await self._until(self.ready)

    async def take_room(
        self, completions: int, candidates: Callable[[list[GeneratorHandle]], list[GeneratorHandle]]
    ) -> GeneratorHandle:
        """Wait until one of the candidates has room, and book it with the one that has the least work.

        Callers are served in order and one at a time, so a large batch does not delay the groups that come back.
        """

        def least_loaded() -> GeneratorHandle | None:
            best = min(candidates(self.ready()), key=attrgetter("room.unfinished"), default=None)
            return best if best and not best.room.is_full and not self._sleep_requests else None

        async with self._routing:
            await asyncio.sleep(0)
            generator = await self._until(least_loaded)
        return self._book(generator, completions)

    def take_room_on(self, generator: GeneratorHandle, completions: int) -> GeneratorHandle | None:
        """Book room on this generator even if it is full, ahead of all who wait. None means that it cannot serve."""
        return self._book(generator, completions) if generator.is_ready and not self._sleep_requests else None

    def free_room(self, generator: GeneratorHandle, completions: int) -> None:
        generator.room.free(completions)
        if not generator.room.taken and generator in self._listening:
            self._listening.pop(generator).cancel()
        self.notify()

    def notify(self) -> None:
        """Have those who wait for a generator look again."""
        self._changed.set()

    @asynccontextmanager
    async def asleep(self) -> AsyncIterator[None]:
        """Hold back new requests, let the running ones end, and put the engines to sleep. They wake by themselves."""
        self._sleep_requests += 1
        try:
            while True:
                # One that is still starting is waited for, because it takes the GPU's memory until it is up.
                await self._until(lambda: all(each.is_ready and not each.room.taken for each in self.generators))
                with suppress(GeneratorLostError):
                    await asyncio.gather(*(generator.call("sleep") for generator in self.generators))
                    break
            self._sleeps += 1
            try:
                yield
            finally:
                self._sleeps -= 1
        finally:
            self._sleep_requests -= 1
            self.notify()

    async def release(self, policy: PolicyVersion) -> None:
        await asyncio.gather(*(generator.release(policy) for generator in self.generators))

    def release_soon(self, policy: PolicyVersion) -> None:
        self._in_background(self.release(policy))

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        end_actors([generator.actor for generator in self.generators])

    def _book(self, generator: GeneratorHandle, completions: int) -> GeneratorHandle:
        generator.room.take(completions)
        if generator.room.is_full and self.spec.config.engine == "vllm" and generator not in self._listening:
            self._listening[generator] = self._in_background(self._listen_for_room(generator))
        return generator

    def _in_background(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _listen_for_room(self, generator: GeneratorHandle) -> None:
        with suppress(GeneratorLostError, RunError):  # its requests meet the same fault, and deal with it
            while generator.room.is_full:
                ended = await generator.call("until_ended", generator.room.ended_when_none_waits())
                generator.room.record_ended(ended)
        del self._listening[generator]
        self.notify()

    async def _keep_running(self, slot: int) -> None:
        """Watch one generator, and replace it whenever it is lost."""
        failed_starts = 0
        has_served = False
        while not self.error:
            generator = self.generators[slot]
            try:
                failed_starts += 1
                if has_served:
                    await self._wait_for_room(generator)
                await generator.start(is_replacement=has_served)
                failed_starts = 0
                has_served = True
                self.notify()
                await generator.watch()
            except GeneratorLostError as error:
                if failed_starts >= TRIES:
                    self.error = RunError(f"a generator keeps failing to start: {error}. {IF_IT_RECURS}.")
                else:
                    log.warning("A generator was lost: %s. It is being replaced, and its groups are redone.", error)
                    await self._until(lambda: not self._sleeps)  # it could not start while a learner has the memory
                    self.generators[slot] = GeneratorHandle(self.spec, self._placement)
                    self.notify()
            except Exception as error:
                self.error = error
        self.notify()

    async def _wait_for_room(self, replacement: GeneratorHandle) -> None:
        """Another job may have taken the lost generator's GPU, and may itself be waiting for this job's other GPUs."""
        placed = asyncio.gather(replacement.placed, return_exceptions=True)
        while True:
            await asyncio.wait([placed], timeout=_ROOM_WAIT_S)
            if placed.done():
                return
            log.info("Waiting for the cluster to provide a generator: %s.", replace(self._placement, count=1))
            if not self.ready() and not self.none_left.done():
                self.none_left.set_result(None)

    async def _until(self, found: Callable[[], T | None]) -> T:
        while not self.error:
            if result := found():
                return result
            self._changed.clear()
            await self._changed.wait()
        raise self.error
