"""A set of generators, kept at its size. It can outlive a run, and serve several runs at once."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import replace

from actors.errors import RunError
from actors.generation.config import EngineSpec
from actors.generation.handle import GeneratorHandle, end_actors
from actors.runtime.placement import Placement
from actors.types import PolicyVersion
from actors.weights.transfer import GeneratorLostError

log = logging.getLogger("grpo")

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
        self._tasks = {asyncio.create_task(self._keep_running(slot)) for slot in range(placement.count)}

    async def placed(self) -> None:
        await asyncio.gather(*(generator.placed for generator in self.generators), return_exceptions=True)

    async def started(self) -> None:
        await self._until(lambda: all(generator.is_ready for generator in self.generators))

    def ready(self) -> list[GeneratorHandle]:
        return [generator for generator in self.generators if generator.is_ready]

    async def least_loaded(self) -> GeneratorHandle:
        """Serves one caller at a time, so that sending out a large batch does not delay the groups that come back."""
        async with self._routing:
            await asyncio.sleep(0)
            await self._until(lambda: any(generator.is_ready for generator in self.generators))
            return min(self.ready(), key=lambda generator: generator.groups_in_flight)

    async def release(self, policy: PolicyVersion) -> None:
        await asyncio.gather(*(generator.release(policy) for generator in self.generators))

    def release_soon(self, policy: PolicyVersion) -> None:
        task = asyncio.create_task(self.release(policy))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        end_actors([generator.actor for generator in self.generators])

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
                self._changed.set()
                await generator.watch()
            except GeneratorLostError as error:
                if failed_starts >= TRIES:
                    self.error = RunError(f"a generator keeps failing to start: {error}. {IF_IT_RECURS}.")
                else:
                    log.warning("A generator was lost: %s. It is being replaced, and its groups are redone.", error)
                    self.generators[slot] = GeneratorHandle(self.spec, self._placement)
            except Exception as error:
                self.error = error
        self._changed.set()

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

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not self.error and not condition():
            self._changed.clear()
            await self._changed.wait()
        if self.error:
            raise self.error
