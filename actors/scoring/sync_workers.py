"""The workers that take one call at a time: which call gets the next free worker, and how many workers run."""

import asyncio
import logging
import statistics
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import ray
from ray.exceptions import RayTaskError

from actors.errors import RunError, summary
from actors.runtime.placement import Placement
from actors.scoring.actor import LoadedRewards, RewardWorker, deadline_missed
from actors.scoring.calls import Failure, Inconclusive, RewardRequest, RewardResult
from actors.scoring.config import RewardPoolConfig
from actors.scoring.handle import WORKER_DEATHS, PinnedWorkers, WorkerHandle, WorkerTimeouts

log = logging.getLogger("grpo")

_START_UP_S = 1.0  # a worker is worth starting for about this much work
_SHARES = (0.05, 0.25, 0.5, 1.0)  # the fractions of a CPU that a worker may reserve
_ROUND_DOWN = 0.15  # even a worker that mostly waits is sometimes seen computing
_NO_REWARD = -1  # the index under which `first_loaded` waits for any worker
_STARTS_TRIED = 3
_PLACEMENT_WAIT_S = 5  # after this, a worker that has not started is taken to have no room
_FIRST_CALL_S = 10  # how long other calls wait for a reward object's first call


@dataclass
class CallStats:
    """How long one reward's recent calls took, and whether they were seen computing or waiting."""

    seconds: deque[float] = field(default_factory=lambda: deque(maxlen=15))
    computing: deque[bool] = field(default_factory=lambda: deque(maxlen=50))

    @property
    def usual_s(self) -> float:
        return statistics.median(self.seconds or [0.0])


@dataclass(frozen=True)
class Backlog:
    """One reward's running and queued calls."""

    stats: CallStats
    running: Sequence[float]  # how many seconds each call has run
    queued: int
    waited_s: float  # by the oldest queued call

    @property
    def workers(self) -> int:
        """One worker per running call and per second of queued work, and at least one if nothing moves."""
        seconds = max(self.stats.usual_s, min(self.running, default=0.0))
        more = min(self.queued, int(self.queued * seconds / _START_UP_S))
        if self.queued and not self.running and self.waited_s > _START_UP_S / 2:
            return max(more, 1)
        return len(self.running) + more


def cpus_each(backlogs: Sequence[Backlog]) -> float:
    """The CPUs for a new worker to reserve, which is about the share of its time that it will spend computing."""
    seen = [backlog for backlog in backlogs if backlog.stats.computing and backlog.workers]
    if not seen:
        return _SHARES[0]
    busy = statistics.fmean([statistics.fmean(b.stats.computing) for b in seen], [b.workers for b in seen])
    return next(share for share in _SHARES if share >= busy - _ROUND_DOWN)


class SyncWorkers:
    """Gives each call a worker to itself, so that a deadline times only that call and can kill it.

    A worker that Ray has no room for stays pending, which is how the autoscaler learns of the need.
    """

    def __init__(
        self, setup: ray.ObjectRef, config: RewardPoolConfig, placement: Placement, pins: PinnedWorkers
    ) -> None:
        self._setup, self._config, self.placement, self._pins = setup, config, placement, pins
        self._timeouts = WorkerTimeouts(config)
        self.workers: list[WorkerHandle] = []  # oldest first
        self.running: dict[WorkerHandle, tuple[int, float]] = {}  # the reward's index, and the call's start
        self.stats: defaultdict[int, CallStats] = defaultdict(CallStats)
        self._queues: defaultdict[int, deque[tuple[asyncio.Future[WorkerHandle], float]]] = defaultdict(deque)
        self._wanted: dict[int, float] = {}  # when each pool size was last needed
        self._failed_starts = 0
        self._error: BaseException | None = None
        self._fill_to_minimum()

    @property
    def is_at_minimum(self) -> bool:
        return max(self._wanted, default=0) <= self._config.size == len(self.workers)

    async def first_loaded(self) -> LoadedRewards:
        worker = await self._take(_NO_REWARD)
        self._give_back(worker)
        assert worker.loaded
        return worker.loaded

    async def call_each(
        self, index: int, calls: Sequence[RewardRequest], timeout_s: float, is_retry: bool, deadlines: int = 1
    ) -> list[RewardResult | Failure] | Failure | Inconclusive:
        """Send the calls in one message and under one deadline. Anything but a list is the outcome of them all."""
        while True:
            worker = await self._take(index)
            reached = worker.is_warm(index) and not is_retry and not worker.is_silent
            deadline_s = timeout_s
            try:
                if not reached:  # a worker that died or froze while idle must not count against the call
                    await worker.ping()
                    reached = True
                await worker.warm_up(index)
                deadline_s = deadlines * await worker.deadline(index, calls, timeout_s)
                self.running[worker] = (index, time.monotonic())
                outcomes, seconds, changed = await worker.answer(worker.actor.score.remote(index, calls), deadline_s)
                self.stats[index].seconds.append(seconds / len(calls))
                if changed:
                    self._pins.changed_in(index, worker)
                # If the reward was tied to another worker meanwhile, the call is redone there.
                if self._pins.worker_of(index) in (None, worker):
                    return outcomes
            except RayTaskError as error:
                raise error.cause from None
            except TimeoutError:
                self.stats[index].seconds.append(deadline_s)
                return Failure(worker.end(deadline_missed(deadline_s)))
            except WORKER_DEATHS:
                cause = worker.end()
                if reached:
                    return Inconclusive(cause)
            except asyncio.CancelledError:
                worker.end()  # it would still be busy with this call
                raise
            finally:
                self._give_back(worker)

    def resize(self, room: int) -> None:
        """Grow at once, by at most the `room` more workers that fit in memory. Shrink to the largest recent need."""
        now = time.monotonic()
        config, pinned = self._config, self._pins.workers
        backlogs = self._backlogs()
        needed = min(max(len(pinned) + sum(backlog.workers for backlog in backlogs), config.size), config.largest_size)
        self._wanted = {size: at for size, at in self._wanted.items() if now - at < config.idle_timeout_s}
        self._wanted[needed] = now
        cpus = config.cpus_per_worker or cpus_each(backlogs)
        self._fill_to_minimum()
        for worker in self.workers[config.size :]:
            has_no_room = not worker.loaded and now - worker.created > _PLACEMENT_WAIT_S
            if has_no_room and needed > config.size and worker.cpus > cpus:
                self._remove(worker)  # a smaller reservation may fit
        ready = sum(bool(worker.loaded) for worker in self.workers)
        while len(self.workers) < min(needed, ready + room) and not self._error:
            self._add(cpus)
        spare = [worker for worker in self.workers if worker not in self.running and worker not in pinned]
        spare.sort(key=lambda worker: not worker.loaded)
        while spare and len(self.workers) > max(self._wanted):
            self._remove(spare.pop())
        self._hand_out()  # `_idle_for` holds some calls back for a limited time

    def close(self) -> None:
        self._error = RunError("the reward pool is closed")
        for worker in self.workers:
            worker.end()

    def _backlogs(self) -> list[Backlog]:
        now = time.monotonic()
        backlogs = []
        for index, queue in self._queues.items():
            if not self._pins.worker_of(index):  # more workers would not help a reward that is tied to one
                starts = {worker: since for worker, (reward, since) in self.running.items() if reward == index}
                running = [0.0 if worker.is_warming else now - since for worker, since in starts.items()]
                backlogs.append(Backlog(self.stats[index], running, len(queue), now - queue[0][1] if queue else 0.0))
        return backlogs

    async def _take(self, index: int) -> WorkerHandle:
        request: asyncio.Future[WorkerHandle] = asyncio.get_running_loop().create_future()
        self._queues[index].append((request, time.monotonic()))
        self._hand_out()
        try:
            return await request
        except asyncio.CancelledError:
            if not request.cancelled() and not request.exception():
                self._give_back(request.result())
            raise

    def _give_back(self, worker: WorkerHandle) -> None:
        del self.running[worker]
        self._fill_to_minimum()
        self._hand_out()

    def _hand_out(self) -> None:
        """Give idle workers to queued calls. The reward with the fewest workers goes first, then the quickest."""
        while True:
            choices = {index: self._idle_for(index) for index, queue in self._queues.items() if queue}
            waiting = [index for index, idle in choices.items() if idle or self._error]
            if not waiting:
                return
            served = [reward for reward, _ in self.running.values()]
            index = min(waiting, key=lambda index: (served.count(index), self.stats[index].usual_s))
            request, _ = self._queues[index].popleft()
            if request.cancelled():
                continue
            if self._error:
                request.set_exception(self._error)
                continue
            worker = next((worker for worker in choices[index] if worker.is_warm(index)), choices[index][0])
            self.running[worker] = (index, time.monotonic())
            request.set_result(worker)

    def _idle_for(self, index: int) -> list[WorkerHandle]:
        """The idle workers that may take a call to this reward now."""
        idle = [w for w in self.workers if w.loaded and not w.ended_because and w not in self.running]
        if not idle or index == _NO_REWARD:
            return idle
        if own := self._pins.worker_of(index):
            return [own] if own in idle else []
        now, pinned = time.monotonic(), self._pins.workers
        # An object's first call shows whether it changes its attributes. Later calls wait for that, to stay in order.
        is_untried = idle[0].loaded and idle[0].loaded.is_watched_object[index] and not self.stats[index].seconds
        if is_untried and any(busy == index and now - since < _FIRST_CALL_S for busy, since in self.running.values()):
            return []
        # Killing a hung call would lose the attributes of a reward pinned to that worker, so prefer other workers.
        others = [worker for worker in self.workers if worker not in pinned and not worker.ended_because]
        if any(worker.process or now - worker.created < _PLACEMENT_WAIT_S for worker in others):
            return [worker for worker in idle if worker not in pinned]
        return idle

    def _fill_to_minimum(self) -> None:
        self.workers = [worker for worker in self.workers if not worker.ended_because]
        while len(self.workers) < self._config.size and not self._error:
            self._add(self._config.cpus_per_worker or self.placement.cpus)

    def _add(self, cpus: float) -> None:
        worker = WorkerHandle(RewardWorker, self._setup, self._timeouts, cpus, **self.placement.nodes())
        worker.loading.add_done_callback(lambda _: self._started(worker))
        self.workers.append(worker)

    def _started(self, worker: WorkerHandle) -> None:
        """Put a worker to use once it has loaded the rewards, or replace it if that failed."""
        if worker.loading.cancelled():
            return
        error = worker.loading.exception()
        if worker.ended_because and not isinstance(error, RunError):  # the pool ended it, so no reward is at fault
            if not self._error and not any(other.process for other in self.workers):
                log.info("Waiting for a reward worker to start.")
            self._fill_to_minimum()
            return
        self._failed_starts = self._failed_starts + 1 if error else 0
        if error:
            worker.end()
            if isinstance(error, RunError):
                self._error = error
            elif self._failed_starts >= _STARTS_TRIED + self._config.largest_size:  # more than a lost node explains
                self._error = RunError(f"reward workers keep dying while they load the rewards: {summary(error)}")
            self._fill_to_minimum()
        self._hand_out()

    def _remove(self, worker: WorkerHandle) -> None:
        worker.end()
        self.workers.remove(worker)
