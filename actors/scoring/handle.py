"""The pool's handle on one worker. Every wait for it has a deadline."""

import asyncio
import logging
import math
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import OutOfMemoryError, RayActorError, RayError, RayTaskError

from actors.errors import RunError, summary
from actors.runtime.deadline import within
from actors.runtime.driver_files import on_node
from actors.scoring.actor import AsyncRewardWorker, Inconclusive, LoadedRewards, Process, deadline_missed
from actors.scoring.calls import Failure, RewardRequest, RewardResult
from actors.scoring.config import DEFAULT_TIMEOUT_S, RewardPoolConfig
from actors.scoring.usage import is_stopped

log = logging.getLogger("grpo")

_TRUSTED_S = 1  # after an answer, before a worker has to show again that it is alive


class WorkerEndedError(Exception):
    """The pool has ended the worker. Ray would report that late, if at all, of a frozen process."""


WORKER_DEATHS = (RayActorError, OutOfMemoryError, WorkerEndedError)


@dataclass(frozen=True)
class WorkerLost:
    """A call whose worker ended under it."""

    cause: str


class WorkerTimeouts:
    """What a worker's deadlines depend on, which outlasts the worker."""

    def __init__(self, config: RewardPoolConfig) -> None:
        self.timeout_s, self.start_timeout_s = config.timeout_s, config.start_timeout_s
        self.arrival_s = 2 * config.timeout_s
        self.late_since: dict[int | None, float] = {}  # of loading that took too long: one reward's, or that of all


class WorkerHandle:
    def __init__(
        self, actor_class: type, setup: ray.ObjectRef, timeouts: WorkerTimeouts, cpus: float, **options: Any
    ) -> None:
        self.actor = ray.remote(actor_class).options(num_cpus=cpus, enable_task_events=False, **options).remote()
        self.cpus, self.created = cpus, time.monotonic()
        self.process: Process | None = None  # until then, it may be waiting for a node
        self.loaded: LoadedRewards | None = None
        self.memory_at_rest = 0
        self.ended_because: str | None = None
        self._timeouts, self._answered = timeouts, self.created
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

    async def answer(self, reference: ray.ObjectRef, timeout_s: float | None) -> Any:
        """Raises TimeoutError after the deadline, and one of WORKER_DEATHS as soon as the worker is gone."""
        wait = asyncio.timeout(0 if self.ended_because else None)  # which `end` cuts short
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
        """Ends a worker that answers neither this nor anything else in time."""
        reference, timeout_s = self.actor.ping.remote(), self._timeouts.timeout_s
        while True:
            before = self._answered
            with suppress(TimeoutError):
                await self.answer(reference, timeout_s)
                return
            if self._answered == before and not self.is_warming:
                raise self._give_up(f"it gave no answer for reward_pool.timeout_s ({timeout_s:g} s)")

    async def warm_up(self, index: int) -> None:
        """Neither start-up nor loading a model counts towards a call's deadline."""
        await asyncio.shield(self.loading)
        if index not in self._warming:
            self._warming[index] = asyncio.create_task(self._warm_up(index))
            self._warming[index].add_done_callback(_mark_as_seen)
        await asyncio.shield(self._warming[index])

    async def deadline(self, index: int, calls: Sequence[RewardRequest], timeout_s: float) -> float:
        """The default one grows by what the reward says that it needs."""
        if timeout_s != DEFAULT_TIMEOUT_S or not (self.loaded and self.loaded.estimates_its_time[index]):
            return timeout_s
        needed: float = await self.answer(self.actor.seconds_needed.remote(index, calls), timeout_s)
        return timeout_s + needed

    def end(self, because: str = "its worker process died") -> WorkerLost:
        if not self.ended_because:
            self.ended_because = because
            ray.kill(self.actor)
            for wait in self._waits:
                if not wait.expired():
                    wait.reschedule(0)
        return WorkerLost(self.ended_because)

    async def _load(self, setup: ray.ObjectRef) -> None:
        timeouts, arrival_s = self._timeouts, self._timeouts.arrival_s
        try:
            self.process = await self.answer(self.actor.identify.remote(), arrival_s)
        except TimeoutError:
            # It is frozen, or waits for a node or its packages. Those look alike, so the next one gets longer.
            timeouts.arrival_s = max(timeouts.arrival_s, min(2 * arrival_s, timeouts.start_timeout_s))
            raise WorkerEndedError(self.end(f"its worker did not start within {arrival_s:g} s").cause) from None
        self.loaded = await self._loaded(self.actor.load.remote(setup), None)
        self.memory_at_rest = self.loaded.memory

    async def _warm_up(self, index: int) -> None:
        self.memory_at_rest = await self._loaded(self.actor.warm_up.remote(index), index)

    async def _loaded(self, loading: ray.ObjectRef, index: int | None) -> Any:
        """A worker that loads cannot answer, so its process is looked at from outside."""
        timeouts, began = self._timeouts, time.monotonic()
        too_long = f"within reward_pool.start_timeout_s ({timeouts.start_timeout_s:g} s)"
        looks = math.ceil(timeouts.start_timeout_s / timeouts.timeout_s)
        for look in range(looks):
            try:
                value = await self.answer(loading, timeouts.start_timeout_s / looks)
            except RayTaskError as error:
                raise RunError(f"a reward worker could not load the rewards: {summary(error.cause)}") from None
            except TimeoutError:
                if await self._is_stopped():
                    raise self._give_up("its process was stopped while it loaded the rewards") from None
            else:
                timeouts.late_since.pop(index, None)
                return value
            if look == 0:
                log.info("A reward worker is still loading the rewards.")
        if began > timeouts.late_since.setdefault(index, time.monotonic()):  # so this one was the second try
            self.end()
            raise RunError(f"the rewards do not load {too_long}. See what they wait for, or raise that.")
        raise self._give_up(f"it did not load the rewards {too_long}")

    async def _is_stopped(self) -> bool:
        assert self.process
        with suppress(RayError, TimeoutError):  # the worker's own call finds out that its node is gone
            asking = _is_stopped_there.options(**on_node(self.process.node)).remote(self.process.pid)
            return bool(await asyncio.wait_for(asking, self._timeouts.timeout_s))
        return False

    def _give_up(self, because: str) -> WorkerEndedError:
        if not self.ended_because:
            log.warning("A reward worker is replaced, because %s.", because)
        return WorkerEndedError(self.end(f"its worker was replaced, because {because}").cause)


_is_stopped_there = ray.remote(num_cpus=0, max_retries=0)(is_stopped)


def _mark_as_seen(task: asyncio.Task[None]) -> None:
    """A worker may be ended while nobody waits for it."""
    if not task.cancelled():
        task.exception()


_GRACE_S = 2  # for the worker to report a missed deadline itself
_PING_EVERY_S = 1


class PinnedWorkers:
    def __init__(self, names: Sequence[str | None]) -> None:
        self._names = names
        self._workers: dict[int, WorkerHandle] = {}

    def __contains__(self, index: int) -> bool:
        return index in self._workers

    @property
    def workers(self) -> set[WorkerHandle]:
        return {worker for worker in self._workers.values() if not worker.ended_because}

    def worker_of(self, index: int) -> WorkerHandle | None:
        """None too if that worker has ended, and no other has been seen to change the reward since."""
        worker = self._workers.get(index)
        return None if worker is None or worker.ended_because else worker

    def changed_in(self, index: int, worker: WorkerHandle) -> None:
        if self.worker_of(index):
            return
        if earlier := self._workers.get(index):
            log.warning(
                "Reward %r starts again from its first attributes: %s. With stateful: true, they would be kept.",
                *(self._names[index], earlier.ended_because),
            )
        else:
            log.warning(
                "Reward %r changes its own attributes, so it runs on one worker. Set stateful: true to have them "
                "saved with the run, or stateful: false if each worker may have its own, as for a cache.",
                self._names[index],
            )
        self._workers[index] = worker


class AsyncWorker:
    """Started when first needed, and again after it has ended."""

    def __init__(
        self,
        setup: ray.ObjectRef,
        timeouts: WorkerTimeouts,
        pins: PinnedWorkers,
        max_calls: int,
        cpus: float,
        **options: Any,
    ) -> None:
        self._setup, self._timeouts, self.pins = setup, timeouts, pins
        self._max_calls, self._cpus, self._options = max_calls, cpus, options | {"max_concurrency": 100_000}
        self._admission: defaultdict[int, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(max_calls))
        self._clearing = asyncio.Lock()
        self._watch: asyncio.Task[None] | None = None
        self._is_closed = False
        self.worker: WorkerHandle | None = None
        self.calls = self._calls_ever = 0

    def start(self) -> WorkerHandle:
        if not self.worker or (self.worker.ended_because and not self._is_closed):
            self.worker = WorkerHandle(AsyncRewardWorker, self._setup, self._timeouts, self._cpus, **self._options)
        return self.worker

    async def call(
        self, index: int, call: RewardRequest, timeout_s: float | None, deadlines: int = 1, alone: bool = False
    ) -> RewardResult | Failure | Inconclusive | WorkerLost:
        """`alone` waits until no other call of that reward runs. Without `timeout_s`, the worker is pinged."""
        async with self._all_places(index) if alone else self._admission[index]:
            self.calls, self._calls_ever = self.calls + 1, self._calls_ever + 1
            before = (self.calls, self._calls_ever)
            if timeout_s is None and not self._watch:
                self._watch = asyncio.create_task(self._keep_watch())
            try:
                outcome = await self._call(await self._loaded_worker(), index, call, timeout_s, deadlines)
            except WORKER_DEATHS:
                outcome = WorkerLost("its worker died while it loaded the rewards")
            finally:
                self.calls -= 1
        # Beside other calls, it may have waited for them: for the loop, or for a limit of the reward's own.
        if isinstance(outcome, Inconclusive) and before == (1, self._calls_ever):
            return Failure(outcome.cause)
        return outcome

    def close(self) -> None:
        self._is_closed = True
        if self._watch:
            self._watch.cancel()
        if self.worker:
            self.worker.end()

    async def _loaded_worker(self) -> WorkerHandle:
        """One that found no node in time is asked for again, at no cost to the call."""
        while True:
            worker = self.start()
            try:
                await asyncio.shield(worker.loading)
            except WORKER_DEATHS as error:
                worker.end()
                if worker.process or not isinstance(error, WorkerEndedError) or self._is_closed:
                    raise
                log.info("Waiting for the worker of the async rewards to start.")
            else:
                return worker

    async def _call(
        self, worker: WorkerHandle, index: int, call: RewardRequest, timeout_s: float | None, deadlines: int
    ) -> RewardResult | Failure | Inconclusive | WorkerLost:
        try:
            await worker.warm_up(index)
            timeout_s = timeout_s and deadlines * await worker.deadline(index, [call], timeout_s)
            scoring = worker.actor.score.remote(index, call, timeout_s)
            outcome, has_changed = await worker.answer(scoring, timeout_s and timeout_s + _GRACE_S)
        except RayTaskError as error:
            raise error.cause from None
        except TimeoutError:
            worker.end("an async reward blocked its worker")
            return Inconclusive(deadline_missed(timeout_s or 0))
        except WORKER_DEATHS:
            return worker.end()
        if has_changed:
            self.pins.changed_in(index, worker)
        return outcome or Inconclusive(deadline_missed(timeout_s or 0))

    @asynccontextmanager
    async def _all_places(self, index: int) -> AsyncIterator[None]:
        async with self._clearing, AsyncExitStack() as places:
            for _ in range(self._max_calls):
                await places.enter_async_context(self._admission[index])
            yield

    async def _keep_watch(self) -> None:
        while True:
            await asyncio.sleep(_PING_EVERY_S)
            if self.calls and (worker := self.worker) and not worker.ended_because and not worker.is_warming:
                with suppress(*WORKER_DEATHS):  # its calls find that out too
                    await worker.ping()
