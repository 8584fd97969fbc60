"""The actor that runs Ray Train, and relays commands and replies between the coordinator and its workers."""

import asyncio
from collections import defaultdict
from typing import Any

import ray

from actors.errors import LostError, RunError, advice
from actors.learning.commands import Command, Reply, Written
from actors.learning.worker import MEMORY_FIX, serve
from actors.runtime.placement import Placement

_STOP_WAIT_S = 5


class LearnerGroup:
    """Ray Train calls one function on each worker and offers no way to talk to it, so the workers call this actor."""

    def __init__(self, ranks: int) -> None:
        self._commands: list[asyncio.Queue[Command]] = [asyncio.Queue() for _ in range(ranks)]
        self._replies: asyncio.Queue[Reply] = asyncio.Queue()
        self._written: dict[int, list[Written]] = defaultdict(list)  # by the number of the `Save`
        self._failure: RunError | None = None  # once the workers are gone
        self._changed = asyncio.Condition()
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
            self._failure = LostError(f"{cause}.{advice(error, MEMORY_FIX)}".removesuffix("."))
            await self.reply(self._failure)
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

    async def written(self, number: int) -> RunError | None:
        """Waits until every rank has written its files for this `Save`, or returns the reason why one will not."""
        async with self._changed:
            while True:
                replies = self._written[number]
                error = next((reply.error for reply in replies if reply.error), None)
                if error or len(replies) == len(self._commands):
                    return error
                if self._failure:
                    return self._failure
                await self._changed.wait()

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
        if isinstance(reply, Written):
            self._written[reply.number].append(reply)
        else:
            self._replies.put_nowait(reply)
        async with self._changed:
            self._changed.notify_all()
