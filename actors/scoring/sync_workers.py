"""The workers that take one call at a time: who gets the next free one, and how many there are."""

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
from actors.scoring.calls import Failure, RewardRequest, RewardResult
from actors.scoring.config import RewardPoolConfig
from actors.scoring.handle import WORKER_DEATHS, PinnedWorkers, WorkerHandle, WorkerLost, WorkerTimeouts

_START_UP_S = 1.0  # a worker is worth starting for about this much work
_SHARES = (0.05, 0.25, 0.5, 1.0)  # of a CPU
_ROUND_DOWN = 0.15  # a waiting worker is also caught computing now and then


@dataclass
class CallStats:
    """What has lately been seen of one reward."""

    seconds: deque[float] = field(default_factory=lambda: deque(maxlen=15))
    computing: deque[bool] = field(default_factory=lambda: deque(maxlen=50))

    @property
    def usual_s(self) -> float:
        return statistics.median(self.seconds or [0.0])


@dataclass(frozen=True)
class Backlog:
    stats: CallStats
    running: Sequence[float]  # seconds so far, of each call
    queued: int
    waited_s: float  # the longest of those

    @property
    def workers(self) -> int:
        seconds = max(self.stats.usual_s, min(self.running, default=0.0))
        is_held_up = self.queued > 0 and not self.running and self.waited_s > _START_UP_S / 2
        return len(self.running) + max(is_held_up, min(self.queued, int(self.queued * seconds / _START_UP_S)))


def cpus_each(backlogs: Sequence[Backlog]) -> float:
    """About the share of its time that a new worker would compute for."""
    seen = [backlog for backlog in backlogs if backlog.stats.computing and backlog.workers]
    if not seen:
        return _SHARES[0]
    busy = statistics.fmean([statistics.fmean(b.stats.computing) for b in seen], [b.workers for b in seen])
    return next(share for share in _SHARES if share >= busy - _ROUND_DOWN)


log = logging.getLogger("grpo")

_NO_REWARD = -1
_STARTS_TRIED = 3
_PLACEMENT_WAIT_S = 5
_FIRST_CALL_S = 10


class SyncWorkers:
    """A deadline measures one call alone, and can end it by ending the worker.

    A worker that Ray has no room for stays pending, which is how the autoscaler learns of the need.
    """

    def __init__(
        self, setup: ray.ObjectRef, config: RewardPoolConfig, placement: Placement, pins: PinnedWorkers
    ) -> None:
        self._setup, self._config, self._placement, self._pins = setup, config, placement, pins
        self._timeouts = WorkerTimeouts(config)
        self.workers: list[WorkerHandle] = []  # from the oldest
        self.running: dict[WorkerHandle, tuple[int, float]] = {}  # the reward, and since when
        self.stats: defaultdict[int, CallStats] = defaultdict(CallStats)
        self._queues: defaultdict[int, deque[tuple[asyncio.Future[WorkerHandle], float]]] = defaultdict(deque)
        self._wanted: dict[int, float] = {}  # when each size was last wanted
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

    async def call(
        self, index: int, call: RewardRequest, timeout_s: float, is_retry: bool, deadlines: int
    ) -> RewardResult | Failure | WorkerLost:
        answer = await self.call_each(index, [call], timeout_s, is_retry, deadlines)
        return answer[0] if isinstance(answer, list) else answer

    async def call_each(
        self, index: int, calls: Sequence[RewardRequest], timeout_s: float, is_retry: bool, deadlines: int = 1
    ) -> list[RewardResult | Failure] | Failure | WorkerLost:
        """In one message to one worker, and under one deadline."""
        while True:
            worker = await self._take(index)
            reached, deadline_s = worker.is_warm(index) and not is_retry and not worker.is_silent, timeout_s
            try:
                if not reached:  # one that died or froze while idle must not count against a call
                    await worker.ping()
                    reached = True
                await worker.warm_up(index)
                deadline_s = deadlines * await worker.deadline(index, calls, timeout_s)
                self.running[worker] = (index, time.monotonic())
                outcomes, seconds, changed = await worker.answer(worker.actor.score.remote(index, calls), deadline_s)
                self.stats[index].seconds.append(seconds / len(calls))
                if changed:
                    self._pins.changed_in(index, worker)
                if self._pins.worker_of(index) in (None, worker):  # or it began before that was known, and is redone
                    return outcomes
            except RayTaskError as error:
                raise error.cause from None
            except TimeoutError:
                self.stats[index].seconds.append(deadline_s)
                return Failure(worker.end(deadline_missed(deadline_s)).cause)
            except WORKER_DEATHS:
                lost = worker.end()
                if reached:
                    return lost
            except asyncio.CancelledError:
                worker.end()  # it would still be busy with this call
                raise
            finally:
                self._give_back(worker)

    def resize(self, room: int) -> None:
        """Grow at once, by at most what `room` in memory allows, and shrink to the largest recent need."""
        now, config, backlogs = time.monotonic(), self._config, self._backlogs()
        pinned = self._pins.workers
        needed = min(max(len(pinned) + sum(backlog.workers for backlog in backlogs), config.size), config.largest_size)
        self._wanted = {size: at for size, at in self._wanted.items() if now - at < config.idle_timeout_s} | {
            needed: now
        }
        cpus = config.cpus_per_worker or cpus_each(backlogs)
        self._fill_to_minimum()
        for worker in self.workers[config.size :]:
            if (
                needed > config.size
                and not worker.loaded
                and worker.cpus > cpus
                and now - worker.created > _PLACEMENT_WAIT_S
            ):
                self._remove(worker)  # a smaller reservation may fit
        ready = sum(bool(worker.loaded) for worker in self.workers)
        while len(self.workers) < min(needed, ready + room):
            self._add(cpus)
        spare = [worker for worker in self.workers if worker not in self.running and worker not in pinned]
        spare.sort(key=lambda worker: not worker.loaded)
        while spare and len(self.workers) > max(self._wanted):
            self._remove(spare.pop())
        self._hand_out()  # some calls are held back for a time only

    def close(self) -> None:
        self._error = RunError("the reward pool is closed")
        for worker in self.workers:
            worker.end()

    def _backlogs(self) -> list[Backlog]:
        now = time.monotonic()
        return [
            Backlog(
                self.stats[index],
                [
                    0.0 if w.is_warming else now - since
                    for w, (reward, since) in self.running.items()
                    if reward == index
                ],
                len(queue),
                now - queue[0][1] if queue else 0.0,
            )
            for index, queue in self._queues.items()
            if not self._pins.worker_of(index)
        ]

    async def _take(self, index: int) -> WorkerHandle:
        turn: asyncio.Future[WorkerHandle] = asyncio.get_running_loop().create_future()
        self._queues[index].append((turn, time.monotonic()))
        self._hand_out()
        try:
            return await turn
        except asyncio.CancelledError:
            if not turn.cancelled() and not turn.exception():
                self._give_back(turn.result())
            raise

    def _give_back(self, worker: WorkerHandle) -> None:
        del self.running[worker]
        self._fill_to_minimum()
        self._hand_out()

    def _hand_out(self) -> None:
        """The reward with the fewest workers goes first, and among those the quickest."""
        while True:
            choices = {index: self._idle_for(index) for index, queue in self._queues.items() if queue}
            if not (waiting := [index for index, idle in choices.items() if idle or self._error]):
                return
            served = [reward for reward, _ in self.running.values()]
            index = min(waiting, key=lambda index: (served.count(index), self.stats[index].usual_s))
            turn, _ = self._queues[index].popleft()
            if turn.cancelled():
                continue
            if self._error:
                turn.set_exception(self._error)
                continue
            worker = next((worker for worker in choices[index] if worker.is_warm(index)), choices[index][0])
            self.running[worker] = (index, time.monotonic())
            turn.set_result(worker)

    def _idle_for(self, index: int) -> list[WorkerHandle]:
        idle = [w for w in self.workers if w.loaded and not w.ended_because and w not in self.running]
        if not idle or index == _NO_REWARD:
            return idle
        if own := self._pins.worker_of(index):
            return [own] if own in idle else []
        now, pinned = time.monotonic(), self._pins.workers
        # An object's first call shows whether it changes. Waiting for that keeps the later ones in their order.
        is_untried = idle[0].loaded and idle[0].loaded.is_watched_object[index] and not self.stats[index].seconds
        if is_untried and any(busy == index and now - since < _FIRST_CALL_S for busy, since in self.running.values()):
            return []
        # A call that hangs would take another reward's attributes with it, so it goes elsewhere if it can.
        others = [worker for worker in self.workers if worker not in pinned and not worker.ended_because]
        if any(worker.process or now - worker.created < _PLACEMENT_WAIT_S for worker in others):
            return [worker for worker in idle if worker not in pinned]
        return idle

    def _fill_to_minimum(self) -> None:
        self.workers = [worker for worker in self.workers if not worker.ended_because]
        while len(self.workers) < self._config.size and not self._error:
            self._add(self._config.cpus_per_worker or self._placement.cpus)

    def _add(self, cpus: float) -> None:
        if self._error:
            return
        worker = WorkerHandle(RewardWorker, self._setup, self._timeouts, cpus, **self._placement.nodes())
        worker.loading.add_done_callback(lambda _: self._started(worker))
        self.workers.append(worker)

    def _started(self, worker: WorkerHandle) -> None:
        if worker.loading.cancelled():
            return
        error = worker.loading.exception()
        if worker.ended_because and not isinstance(error, RunError):  # by the pool, which says nothing of the rewards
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
