"""The workers that take one call at a time: which call gets the next free worker, and how many are needed."""

import asyncio
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from functools import partial

import ray
from ray.exceptions import RayTaskError

from actors.runtime.placement import Placement
from actors.scoring.actor import LoadedRewards, RewardWorker, deadline_missed
from actors.scoring.calls import Failure, Inconclusive, RewardRequest, RewardResult
from actors.scoring.config import RewardPoolConfig
from actors.scoring.handle import REWARD_POOL, WORKER_DEATHS, PinnedWorkers, WorkerHandle, WorkerTimeouts
from actors.scoring.scaling import PLACEMENT_WAIT_S, Backlog, CallStats, ScalingWorkers, cpus_each

_NO_REWARD = -1  # the index under which `first_loaded` waits for any worker
_FIRST_CALL_S = 10  # how long other calls wait for a reward object's first call


class SyncWorkers(ScalingWorkers[WorkerHandle]):
    """Gives each call a worker to itself, so that a deadline times only that call and can kill it."""

    def __init__(
        self, setup: ray.ObjectRef, config: RewardPoolConfig, placement: Placement, pins: PinnedWorkers
    ) -> None:
        self._pins = pins
        self.running: dict[WorkerHandle, tuple[int, float]] = {}  # the reward's index, and the call's start
        self.stats: defaultdict[int, CallStats] = defaultdict(CallStats)
        self._queues: defaultdict[int, deque[tuple[asyncio.Future[WorkerHandle], float]]] = defaultdict(deque)
        start = partial(WorkerHandle, RewardWorker, setup, WorkerTimeouts(config.timeout_s, config.start_timeout_s))
        super().__init__(start, config, placement, REWARD_POOL)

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
        pinned, backlogs = self._pins.workers, self._backlogs()
        needed = len(pinned) + sum(backlog.workers for backlog in backlogs)
        self._scale(needed, cpus_each(backlogs), room, in_use={*self.running, *pinned})
        self._hand_out()  # `_idle_for` holds some calls back for a limited time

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
        if any(worker.process or now - worker.created < PLACEMENT_WAIT_S for worker in others):
            return [worker for worker in idle if worker not in pinned]
        return idle
