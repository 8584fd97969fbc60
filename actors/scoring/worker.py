"""The pool's handle on one worker."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import OutOfMemoryError, RayActorError, RayTaskError

from actors.errors import RunError, summary
from actors.scoring.actor import Loaded
from actors.scoring.calls import Call
from actors.scoring.config import DEFAULT_TIMEOUT_S

DEATHS = (RayActorError, OutOfMemoryError)


@dataclass(frozen=True)
class Lost:
    """A call whose worker ended under it."""

    cause: str


class Worker:
    def __init__(self, actor_class: type, setup: ray.ObjectRef, cpus: float, **options: Any) -> None:
        self.actor = ray.remote(actor_class).options(num_cpus=cpus, enable_task_events=False, **options).remote()
        self.cpus, self.created = cpus, time.monotonic()
        self.loaded: Loaded | None = None  # until then, it may be waiting for a node
        self.memory_at_rest = 0
        self.ended_because: str | None = None
        self._warming: dict[int, asyncio.Task[None]] = {}
        self.loading = asyncio.create_task(self._load(setup))
        self.loading.add_done_callback(_mark_as_seen)

    def is_warm(self, index: int) -> bool:
        return index in self._warming

    @property
    def is_warming(self) -> bool:
        return not all(task.done() for task in self._warming.values())

    async def warm_up(self, index: int) -> None:
        """Neither start-up nor loading a model counts towards a deadline."""
        await asyncio.shield(self.loading)
        if index not in self._warming:
            self._warming[index] = asyncio.create_task(self._warm_up(index))
            self._warming[index].add_done_callback(_mark_as_seen)
        await asyncio.shield(self._warming[index])

    async def deadline(self, index: int, calls: Sequence[Call], timeout_s: float) -> float:
        """The default one grows by what the reward says that it needs."""
        if timeout_s != DEFAULT_TIMEOUT_S or not (self.loaded and self.loaded.knows_its_time[index]):
            return timeout_s
        return timeout_s + await asyncio.wait_for(self.actor.seconds_needed.remote(index, calls), timeout_s)

    def end(self, because: str = "its worker process died") -> Lost:
        if not self.ended_because:
            self.ended_because = because
            ray.kill(self.actor)
        return Lost(self.ended_because)

    async def _load(self, setup: ray.ObjectRef) -> None:
        self.loaded = await _explained(self.actor.load.remote(setup))
        self.memory_at_rest = self.loaded.memory

    async def _warm_up(self, index: int) -> None:
        self.memory_at_rest = await _explained(self.actor.warm_up.remote(index))


async def _explained(loading: ray.ObjectRef) -> Any:
    try:
        return await loading
    except RayTaskError as error:
        raise RunError(f"a reward worker could not load the rewards: {summary(error.cause)}") from None


def _mark_as_seen(task: asyncio.Task[None]) -> None:
    """A worker may be ended while nobody waits for it."""
    if not task.cancelled():
        task.exception()
