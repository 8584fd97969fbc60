"""The environment pool, which runs tools and holds instances on CPU workers, and gives every call a deadline."""

import asyncio
import logging
import sys
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import ray
from ray import cloudpickle

from actors.environments.actor import EnvironmentSetup
from actors.environments.calls import Call, EpisodeLostError, Outcome, Sources
from actors.environments.config import EnvironmentPoolConfig
from actors.environments.handle import ENVIRONMENT_POOL, EnvironmentWorkerHandle
from actors.environments.instances import InstanceLimit
from actors.environments.loading import close_probe
from actors.environments.remote import RemoteInstance
from actors.runtime.driver_files import DriverFiles
from actors.runtime.placement import Placement
from actors.scoring.handle import WorkerTimeouts
from actors.scoring.loading import CodeSnapshot
from actors.scoring.scaling import Backlog, CallStats, ScalingWorkers, cpus_each, inspect_workers

log = logging.getLogger("grpo")

_TICK_S = 0.2
_START_WAIT_S = 30
_CLOSE_WAIT_S = 30
_LEAST_CPUS = 0.01  # for a worker whose tools only wait


class EnvironmentPool(ScalingWorkers[EnvironmentWorkerHandle]):
    """An episode with an instance stays on that instance's worker. Without one, each call takes any free worker."""

    def __init__(
        self,
        sources: Sources,
        search_path: Sequence[str],
        placement: Placement,
        config: EnvironmentPoolConfig,
        driver_files: DriverFiles | None = None,
        code: CodeSnapshot | None = None,
    ) -> None:
        self.config, self._has_instances = config, bool(sources.factories)
        self.limit = InstanceLimit(config.max_instances) if config.max_instances else None
        self._stats = CallStats()
        self._changed, self._routing = asyncio.Event(), asyncio.Lock()
        self._unplaced: list[float] = []  # since when each call has waited for a free worker
        self._retiring: list[EnvironmentWorkerHandle] = []  # replaced already, and ended once their episodes have
        self._closing: set[asyncio.Task[None]] = set()
        path = [*search_path, *filter(None, sys.path)]
        files, code = driver_files or DriverFiles(), code or CodeSnapshot()
        # A reward that waits behind another's access has to stay within its own deadline.
        setup = EnvironmentSetup(cloudpickle.dumps(sources), path, files, code, config.timeout_s / 2)
        for factory in sources.factories.values():
            close_probe(factory)  # the workers make their own
        timeouts = WorkerTimeouts(_START_WAIT_S, config.start_timeout_s)
        wait_timeout_s = _START_WAIT_S + 2 * config.timeout_s
        start = partial(EnvironmentWorkerHandle, ray.put(setup), timeouts, self._stats, self._hand_out, wait_timeout_s)
        super().__init__(start, config, placement, ENVIRONMENT_POOL)
        self._watch = asyncio.create_task(self._keep_watch())

    @property
    def size(self) -> int:
        return len(self._ready())

    async def placed(self) -> None:
        while not self._error and not any(worker.process for worker in self.workers):
            await asyncio.sleep(_TICK_S / 4)

    async def started(self) -> None:
        """Wait for the first workers, since the instances that are placed before a worker is up cannot move to it."""
        await self._until(self._ready)
        with suppress(TimeoutError):
            async with asyncio.timeout(_START_WAIT_S):
                await self._until(lambda: self.size >= self.config.size)

    async def lease(self, name: str | None, alone: bool) -> "_PoolLease":
        lease = _PoolLease(self, name, alone)
        if not self._has_instances:
            return lease
        async with self._routing:
            await self._make_room(name)
            workers = await self._until(self._ready)
            if self._is_at_limit():  # then `_make_room` has found an idle instance
                workers = [worker for worker in workers if worker.instances.idle[name]]
            else:  # the others are on their way out
                workers = workers[: max(self._wanted, default=None)]
            worker = min(workers, key=lambda w: (len(w.instances.in_use) + w.waiting_calls, not w.instances.idle[name]))
            number, is_new = worker.instances.take(name)
        await lease.hold(worker, number, is_new)
        return lease

    async def start_on_any(self, lease: object, call: Call, alone: bool) -> Awaitable[Outcome]:
        self._unplaced.append(since := time.monotonic())
        try:
            async with self._routing:
                worker, *_ = await self._until(lambda: [each for each in self._ready() if not each.waiting_calls])
        finally:
            self._unplaced.remove(since)
        return await worker.start(lease, call, self.config.timeout_s, alone)

    def discard(self, worker: EnvironmentWorkerHandle, number: int) -> None:
        """Close an instance that counts as in use."""

        async def close() -> None:
            with suppress(EpisodeLostError):
                outcome = await (await worker.start(self, Call("close", instance=number), self.config.timeout_s, False))
                if outcome.cause:
                    log.warning("An environment's close failed: %s.", outcome.cause)
            worker.instances.in_use.discard(number)

        self._in_background(close())

    def close(self) -> None:
        self._watch.cancel()
        self.workers += self._retiring
        if closing := [worker.actor.close.remote() for worker in self._alive() if worker.instances]:
            ray.wait(closing, num_returns=len(closing), timeout=_CLOSE_WAIT_S)
        super().close()
        self._hand_out()

    def _ready(self) -> list[EnvironmentWorkerHandle]:
        return [worker for worker in self._alive() if not worker.is_retiring]

    def _alive(self) -> list[EnvironmentWorkerHandle]:
        workers = dict.fromkeys([*self.workers, *self._retiring])
        return [worker for worker in workers if worker.loaded and not worker.ended_because]

    def _is_at_limit(self) -> bool:
        return bool(self.limit and sum(len(worker.instances) for worker in self._alive()) >= self.limit.size)

    async def _make_room(self, name: str | None) -> None:
        """Idle instances count towards the limit. If only other environments have any, one of those is closed."""
        while self._is_at_limit() and not any(worker.instances.idle[name] for worker in self._ready()):
            idle = [(w, other) for w in self._ready() for other, numbers in w.instances.idle.items() if numbers]
            if idle and not self._closing:
                worker, other = idle[0]
                self.discard(worker, worker.instances.take(other)[0])
            await asyncio.sleep(_TICK_S / 20)

    async def _until(self, found: Callable[[], Any]) -> Any:
        while not self._error:
            if result := found():
                return result
            self._changed.clear()
            await self._changed.wait()
        raise self._error

    def _hand_out(self) -> None:
        self._changed.set()

    def _in_background(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._closing.add(task)
        task.add_done_callback(self._closing.discard)

    async def _keep_watch(self) -> None:
        room = 0
        while True:
            await asyncio.sleep(_TICK_S)
            self._retire()
            if self._unplaced or any(worker.is_in_use for worker in self._alive()):
                busy = {worker for worker in self.workers if worker.blocking}
                room, computing = await inspect_workers(self._alive(), self.config)
                self._stats.computing.extend(computing[worker] for worker in busy & computing.keys())
            backlog = self._backlog()
            # Closing idle instances takes time, so their worker goes only after that.
            in_use = {worker for worker in self.workers if worker.is_in_use or worker.instances}
            self._scale(backlog.workers, cpus_each([backlog], _LEAST_CPUS), room, in_use)
            self._close_spare_instances()

    def _retire(self) -> None:
        self._retiring += [worker for worker in self.workers if worker.is_retiring]
        self.workers = [worker for worker in self.workers if not worker.is_retiring]
        for worker in self._retiring:
            if not (worker.is_in_use or worker.instances):
                worker.end()
        self._retiring = [worker for worker in self._retiring if not worker.ended_because]

    def _backlog(self) -> Backlog:
        now = time.monotonic()
        running = [now - worker.blocking.since for worker in self.workers if worker.blocking]
        queued = [*self._unplaced, *(sent.since for worker in self.workers for sent in worker.queued)]
        return Backlog(self._stats, running, len(queued), now - min(queued, default=now))

    def _close_spare_instances(self) -> None:
        for worker in (*self.workers[max(self._wanted) :], *self._retiring):
            for name, numbers in worker.instances.idle.items():
                while numbers and not worker.ended_because:
                    self.discard(worker, worker.instances.take(name)[0])


class _PoolLease:
    def __init__(self, pool: EnvironmentPool, name: str | None, alone: bool) -> None:
        self._pool, self._name, self._alone = pool, name, alone
        self._worker: EnvironmentWorkerHandle | None = None
        self._number = 0
        self.environment: Callable[[], Any] | None = None

    async def hold(self, worker: EnvironmentWorkerHandle, number: int, is_new: bool) -> None:
        self._worker, self._number = worker, number
        self.environment = RemoteInstance(worker.actor, number)
        if not is_new:
            return
        try:
            call, timeout_s = Call("create", self._name, instance=number), self._pool.config.start_timeout_s
            outcome = await (await worker.start(self, call, timeout_s, self._alone))
            if outcome.error is not None:
                raise EpisodeLostError(f"creating its environment failed: {outcome.cause}")
        except BaseException:
            self.release(reusable=False)
            raise

    async def start(self, call: Call) -> Awaitable[Outcome]:
        if not self._worker:
            return await self._pool.start_on_any(self, call, self._alone)
        call = replace(call, instance=self._number)
        return await self._worker.start(self, call, self._pool.config.timeout_s, self._alone)

    async def check(self, pings: bool) -> None:
        if self._worker and pings:
            await self._worker.ping()
        if self._worker and self._worker.ended_because:
            raise self._worker.loss_of(self)

    def release(self, reusable: bool) -> None:
        worker, self._worker = self._worker, None
        if worker and reusable:
            worker.instances.give_back(self._number, self._name)
        elif worker:
            self._pool.discard(worker, self._number)
