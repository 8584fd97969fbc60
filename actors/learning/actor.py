"""The actor that runs Ray Train, and relays commands and replies between the coordinator and its workers."""

import asyncio
from typing import Any

import ray

from actors.errors import LostError, advice
from actors.learning.commands import Command, Reply
from actors.learning.worker import MEMORY_FIX, serve
from actors.runtime.placement import Placement

_STOP_WAIT_S = 5


class LearnerGroup:
    """Ray Train calls one function on each worker and offers no way to talk to it, so the workers call this actor."""

    def __init__(self, ranks: int) -> None:
        self._commands: list[asyncio.Queue[Command]] = [asyncio.Queue() for _ in range(ranks)]
        self._replies: asyncio.Queue[Reply] = asyncio.Queue()
        self._workers: list[Any] = []
        self._placement_groups: list[Any] = []
        self._placed = asyncio.Event()
        self._stopped = asyncio.Event()

    # Called by the coordinator

    async def run(self, placement: Placement, ddp_timeout: int) -> None:
        from actors.learning.ray_train import run_on_workers  # here, so that the coordinator does not import Ray Train

        myself = ray.get_runtime_context().current_actor
        try:
            requested = self._placement_groups.append
            await asyncio.to_thread(run_on_workers, lambda: serve(myself, ddp_timeout), placement, requested)
        except Exception as error:  # a worker that was able to has already replied with its own cause
            cause = "a learner's process or node died" if self._workers else f"the learners could not start: {error}"
            await self.reply(LostError(f"{cause}.{advice(error, MEMORY_FIX)}".removesuffix(".")))
        finally:
            self._placed.set()
            self._stopped.set()

    async def placed(self) -> None:
        await self._placed.wait()

    async def deliver(self, commands: list[Command]) -> None:
        for queue, command in zip(self._commands, commands, strict=True):
            queue.put_nowait(command)

    async def receive(self) -> Reply:
        return await self._replies.get()

    async def stop(self) -> None:
        """End the workers, and let Ray Train notice, so that it gives back their resources."""
        for worker in self._workers:
            ray.kill(worker)
        if self._workers:
            await asyncio.wait([asyncio.create_task(self._stopped.wait())], timeout=_STOP_WAIT_S)
        for group in self._placement_groups:  # a pending one would outlive this actor, and take GPUs that nobody uses
            ray.util.remove_placement_group(group)

    # Called by the workers

    async def register(self, worker: Any) -> None:
        self._workers.append(worker)
        self._placed.set()  # the workers are placed together or not at all

    async def next_command(self, rank: int) -> Command:
        return await self._commands[rank].get()

    async def reply(self, reply: Reply) -> None:
        self._replies.put_nowait(reply)
