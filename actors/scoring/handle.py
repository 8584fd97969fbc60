"""The pool's handle on one worker. Every wait for a worker has a deadline."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import OutOfMemoryError, RayActorError, RayTaskError

from actors.errors import RunError, summary
from actors.runtime.deadline import within
from actors.runtime.placement import OUTSIDE_THE_CALLERS_GROUP
from actors.scoring.actor import Process
from actors.scoring.calls import RewardRequest
from actors.scoring.config import DEFAULT_TIMEOUT_S
from actors.scoring.usage import ask_node, is_stopped

log = logging.getLogger("grpo")

_TRUSTED_S = 1  # for this long after an answer, a worker is taken to be alive without a ping


class WorkerEndedError(Exception):
    """The pool has ended the worker. If its process is frozen, Ray reports the death late or never."""


WORKER_DEATHS = (RayActorError, OutOfMemoryError, WorkerEndedError)


@dataclass(frozen=True)
class PoolNames:
    """How messages name a pool's parts."""

    section: str
    worker: str
    code: str  # what a worker loads


REWARD_POOL = PoolNames("reward_pool", "reward worker", "the rewards")


class WorkerTimeouts:
    """The deadlines for starting a worker. Its replacements share them, and so learn from a slow start."""

    def __init__(self, timeout_s: float, start_timeout_s: float) -> None:
        self.timeout_s, self.start_timeout_s = timeout_s, start_timeout_s
        self.arrival_s = 2 * timeout_s
        # When loading first took too long, by the reward that was warmed up. None stands for importing all rewards.
        self.late_since: dict[int | None, float] = {}


class WorkerHandle:
    """Starts a worker, has it load the user's code, and ends it if it stops answering."""

    names = REWARD_POOL

    def __init__(
        self, actor_class: type, setup: ray.ObjectRef, timeouts: WorkerTimeouts, cpus: float, **options: Any
    ) -> None:
        options = OUTSIDE_THE_CALLERS_GROUP | options
        self.actor = ray.remote(actor_class).options(num_cpus=cpus, enable_task_events=False, **options).remote()
        self.cpus, self._timeouts = cpus, timeouts
        self.created = self._answered = time.monotonic()
        self.process: Process | None = None  # None until the worker has found a node and started
        self.loaded: Any = None  # what its `load` returned, which has its `memory`
        self.memory_at_rest = 0
        self.ended_because: str | None = None
        self._waits: set[asyncio.Timeout] = set()
        self._warming: dict[int, asyncio.Task[None]] = {}
        self.loading = asyncio.create_task(self._load(setup))
        self.loading.add_done_callback(_mark_as_seen)

    def is_warm(self, index: int) -> bool:
        return index in self._warming

    @property
    def is_warming(self) -> bool:
        return not all(task.done() for task in (self.loading, *self._warming.values()))

    @property
    def is_silent(self) -> bool:
        return time.monotonic() - self._answered > _TRUSTED_S

    async def answer(self, reference: Awaitable[Any], timeout_s: float | None) -> Any:
        """Raises TimeoutError after the deadline, and one of WORKER_DEATHS as soon as the worker is gone."""
        wait = asyncio.timeout(0 if self.ended_because else None)  # `end` makes this expire at once
        try:
            async with wait:
                self._waits.add(wait)
                value = await (reference if timeout_s is None else within(reference, timeout_s))
        except TimeoutError:
            if wait.expired():
                raise WorkerEndedError(self.ended_because) from None
            raise
        finally:
            self._waits.discard(wait)
        self._answered = time.monotonic()
        return value

    async def ping(self) -> None:
        """End the worker if it answers neither the ping nor any other call in time."""
        timeout_s = self._timeouts.timeout_s
        reference = self.actor.ping.remote()
        while True:
            before = self._answered
            with suppress(TimeoutError):
                await self.answer(reference, timeout_s)
                return
            if self._answered == before and not self.is_warming:
                raise self._give_up(f"it gave no answer for {self.names.section}.timeout_s ({timeout_s:g} s)")

    async def warm_up(self, index: int) -> None:
        """Wait until the reward is ready, so that start-up and loading a model do not count against a deadline."""
        await asyncio.shield(self.loading)
        if index not in self._warming:
            self._warming[index] = asyncio.create_task(self._warm_up(index))
            self._warming[index].add_done_callback(_mark_as_seen)
        await asyncio.shield(self._warming[index])

    async def deadline(self, index: int, calls: Sequence[RewardRequest], timeout_s: float) -> float:
        """The seconds that these calls may take. The default timeout grows by the reward's own estimate."""
        if timeout_s != DEFAULT_TIMEOUT_S or not (self.loaded and self.loaded.estimates_its_time[index]):
            return timeout_s
        needed: float = await self.answer(self.actor.seconds_needed.remote(index, calls), timeout_s)
        return timeout_s + needed

    def end(self, because: str = "its worker process died") -> str:
        """Kill the worker, wake all who wait for it, and return the first reason that was given."""
        if not self.ended_because:
            self.ended_because = because
            ray.kill(self.actor)
            for wait in self._waits:
                if not wait.expired():
                    wait.reschedule(0)
        return self.ended_because

    async def _load(self, setup: ray.ObjectRef) -> None:
        timeouts = self._timeouts
        arrival_s = timeouts.arrival_s
        try:
            self.process = await self.answer(self.actor.identify.remote(), arrival_s)
        except TimeoutError:
            # A frozen worker looks just like one that waits for a node or for packages, so the next gets more time.
            timeouts.arrival_s = max(timeouts.arrival_s, min(2 * arrival_s, timeouts.start_timeout_s))
            raise WorkerEndedError(self.end(f"its worker did not start within {arrival_s:g} s")) from None
        self.loaded = await self._loaded(self.actor.load.remote(setup), None)
        self.memory_at_rest = self.loaded.memory

    async def _warm_up(self, index: int) -> None:
        self.memory_at_rest = await self._loaded(self.actor.warm_up.remote(index), index)

    async def _loaded(self, loading: ray.ObjectRef, index: int | None) -> Any:
        """Wait for loading to end. The worker cannot answer pings meanwhile, so check its process from outside."""
        assert self.process
        timeouts, worker, code = self._timeouts, self.names.worker, self.names.code
        began = time.monotonic()
        too_long = f"within {self.names.section}.start_timeout_s ({timeouts.start_timeout_s:g} s)"
        checks = math.ceil(timeouts.start_timeout_s / timeouts.timeout_s)
        for check in range(checks):
            try:
                value = await self.answer(loading, timeouts.start_timeout_s / checks)
            except RayTaskError as error:
                fix = f" Install it on the {worker}s' nodes." if isinstance(error.cause, ImportError) else ""
                raise RunError(f"a {worker} could not load {code}: {summary(error.cause)}.{fix}") from None
            except TimeoutError:
                if await ask_node(self.process.node, timeouts.timeout_s, is_stopped, self.process.pid):
                    raise self._give_up(f"its process was stopped while it loaded {code}") from None
            else:
                timeouts.late_since.pop(index, None)
                return value
            if check == 0:
                log.info("A %s is still loading %s.", worker, code)
        if began > timeouts.late_since.setdefault(index, time.monotonic()):  # an earlier worker was too slow as well
            self.end()
            raise RunError(f"{code} do not load {too_long}. Find out what they wait for, or raise the limit.")
        raise self._give_up(f"it did not load {code} {too_long}")

    def _give_up(self, because: str) -> WorkerEndedError:
        if not self.ended_because:
            log.warning("A %s is replaced, because %s.", self.names.worker, because)
        return WorkerEndedError(self.end(f"its worker was replaced, because {because}"))


def _mark_as_seen(task: asyncio.Task[None]) -> None:
    """Keep asyncio from logging the error of a worker that was ended while nobody waited for it."""
    if not task.cancelled():
        task.exception()


class PinnedWorkers:
    """Ties a reward that changes its own attributes to the worker in which they first changed."""

    def __init__(self, names: Sequence[str | None]) -> None:
        self._names = names
        self._workers: dict[int, WorkerHandle] = {}

    def __contains__(self, index: int) -> bool:
        return index in self._workers

    @property
    def workers(self) -> set[WorkerHandle]:
        return {worker for worker in self._workers.values() if not worker.ended_because}

    def worker_of(self, index: int) -> WorkerHandle | None:
        """The worker that the reward is tied to, or None if there is none or it has ended."""
        worker = self._workers.get(index)
        return None if worker is None or worker.ended_because else worker

    def changed_in(self, index: int, worker: WorkerHandle) -> None:
        if self.worker_of(index):
            return
        if index in self._workers:
            log.warning(
                "Reward %r starts again from its first attributes: %s. With stateful: true, they would be kept.",
                *(self._names[index], self._workers[index].ended_because),
            )
        else:
            log.warning(
                "Reward %r changes its own attributes, so it runs on one worker. Set stateful: true to have them "
                "saved with the run, or stateful: false if each worker may have its own, as for a cache.",
                self._names[index],
            )
        self._workers[index] = worker
