"""All of a pool's workers: how a call is sent to them, and keeping their memory and their number in bounds."""

import asyncio
import logging
import math
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import ray

from actors.runtime.driver_files import on_node, this_node
from actors.runtime.placement import Placement
from actors.scoring.actor import AsyncRewardWorker, LoadedRewards, WorkerSetup
from actors.scoring.async_worker import AsyncWorker
from actors.scoring.calls import Outcome, RewardRequest
from actors.scoring.config import RewardConfig, RewardPoolConfig
from actors.scoring.handle import PinnedWorkers, WorkerHandle, WorkerTimeouts
from actors.scoring.loading import is_built_in, traits
from actors.scoring.scaling import inspect_workers
from actors.scoring.sync_workers import SyncWorkers

log = logging.getLogger("grpo")

_TICK_S = 0.2
_START_WAIT_S = 30
_JUDGE_CALLS = 10_000  # judges have limits of their own
_QUICK_S = 0.005  # a reward is quick if its calls usually take less
_MAX_BATCH = 16
_BUSY_CALLS, _GATHER_S = 64, 0.05  # above this many calls per second, a message waits this long for more calls


class RewardWorkers:
    """Holds the synchronous workers, one worker for async rewards, and one worker for judges."""

    def __init__(
        self, rewards: Sequence[RewardConfig], setup: WorkerSetup, config: RewardPoolConfig, placement: Placement
    ) -> None:
        self._rewards, self._config = rewards, config
        self._node = this_node()
        shared_setup = ray.put(replace(setup, servers={}))
        names = [reward.name for reward in rewards]
        self._sync = SyncWorkers(shared_setup, config, placement, PinnedWorkers(names))
        self._batcher = CallBatcher(self._sync)

        def async_worker(loads: ray.ObjectRef, max_calls: int, cpus: float, nodes: Callable[[], Any]) -> AsyncWorker:
            timeouts = WorkerTimeouts(config.timeout_s, config.start_timeout_s)
            start = partial(WorkerHandle, AsyncRewardWorker, loads, timeouts, cpus)
            return AsyncWorker(lambda: start(max_concurrency=100_000, **nodes()), PinnedWorkers(names), max_calls)

        self._shared = async_worker(shared_setup, config.max_async_calls, 0.001, lambda: self._sync.placement.nodes())
        # One process makes all the judges' requests, so that their limits hold for the whole pool. It runs on the
        # driver's node, which has the cache and the files with API keys.
        driver_node = on_node(setup.driver_files.node or self._node)
        self._judges = async_worker(ray.put(setup), _JUDGE_CALLS, 0, lambda: driver_node)
        if any(traits(reward.fn).is_judge for reward in rewards):
            self._judges.start()
        self._loaded = asyncio.create_task(self._sync.first_loaded())
        self._is_active = False
        self._room = 0  # how many more workers fit in memory
        self._announced = config.size
        self._had_nodes_at = time.monotonic()  # when the workers that the pool cannot do without last all had a node
        self._watch = asyncio.create_task(self._keep_watch())

    @property
    def size(self) -> int:
        """How many synchronous workers are ready."""
        return sum(bool(worker.loaded) for worker in self._sync.workers)

    async def loaded(self) -> LoadedRewards:
        if self._watch.done():
            self._watch.result()
        return await asyncio.shield(self._loaded)

    async def placed(self) -> None:
        """Wait until one worker has a node, which is enough to score with."""
        while not self._loaded.done() and not any(worker.process for worker in self._sync.workers):
            await asyncio.sleep(_TICK_S / 4)

    async def started(self) -> None:
        """Wait for the first workers. If some were still starting, they would slow calls that have deadlines."""
        await self.loaded()
        with suppress(TimeoutError):
            async with asyncio.timeout(_START_WAIT_S):
                while self.size < self._config.size:
                    await asyncio.sleep(_TICK_S / 4)

    async def call(self, index: int, call: RewardRequest, alone: bool, deadlines: int) -> Outcome:
        """Send a call to the right kind of worker. `alone` asks for a live worker that runs nothing else."""
        reward = self._rewards[index]
        loaded = await self.loaded()
        self._is_active = True
        # A judge applies timeout_s to each request itself, so that waiting for its limits does not count.
        if traits(reward.fn).is_judge:
            return await self._judges.call(index, call, None)
        # An async reward is retried in a synchronous worker, unless the shared worker holds its changed attributes.
        if loaded.shares_a_worker[index] and (not alone or index in self._shared.pins):
            return await self._shared.call(index, call, reward.timeout_s, deadlines, alone)
        # A lost batch is sent again, so a user's reward, which may have side effects, is never batched.
        if is_built_in(reward.fn) and not (alone or reward.stateful) and deadlines == 1:
            outcome = await self._batcher.call(index, call, reward.timeout_s)
            if outcome:
                return outcome
        answer = await self._sync.call_each(index, [call], reward.timeout_s, alone, deadlines)
        return answer[0] if isinstance(answer, list) else answer

    def close(self) -> None:
        self._watch.cancel()
        self._loaded.cancel()
        for workers in (self._sync, self._shared, self._judges):
            workers.close()

    async def _keep_watch(self) -> None:
        while True:
            await asyncio.sleep(_TICK_S)
            if self._is_active or self._sync.running or self._shared.running_calls:
                self._is_active = False
                await self._inspect()
            self._sync.resize(self._room)
            self._announce()
            self._drop_labels_if_overdue()

    def _drop_labels_if_overdue(self) -> None:
        """The nodes that the plan prefers may never come, as when an account has no quota for spot nodes."""
        placement, now = self._sync.placement, time.monotonic()
        shared = [self._shared.worker] if self._shared.worker and self._shared.running_calls else []
        placed = [worker.created for worker in self._sync.workers if worker.process]
        if len(placed) >= self._config.size and all(worker.process for worker in shared):
            self._had_nodes_at = now
        # A newer worker that has found a node shows that the others are only being replaced.
        elif 0 < placement.prefers_labels_for_s < now - max([self._had_nodes_at, *placed]):
            log.warning(
                "Reward workers have waited %g s for a node with the label %s, so they now run on any node. The "
                "autoscaler's log says why none came. To wait for such nodes instead, set reward_pool.labels.",
                placement.prefers_labels_for_s,
                ", ".join(f"{key}={value}" for key, value in placement.labels.items()),
            )
            self._sync.placement = replace(placement, labels={}, prefers_labels_for_s=0)
            for worker in (*self._sync.workers, *shared):
                if not worker.process:
                    worker.end("its worker found no node")  # it is asked for again, without the labels

    async def _inspect(self) -> None:
        """Measure every worker, note which are computing, and end those that use too much memory."""
        running = dict(self._sync.running)
        workers = filter(None, (*self._sync.workers, self._shared.worker))
        self._room, computing = await inspect_workers(workers, self._config)
        for worker in running.keys() & computing.keys():
            self._sync.stats[running[worker][0]].computing.append(computing[worker])

    def _announce(self) -> None:
        """Log the pool's size when it doubles or reaches either limit, so that a growing pool takes few lines."""
        size, before, config = self.size, self._announced, self._config
        is_at_rest = size == config.size and self._sync.is_at_minimum
        if size != before and (size >= 2 * before or size == config.largest_size or is_at_rest):
            log.info("The reward pool now has %d worker%s.", size, "s" if size > 1 else "")
            self._announced = size


class CallBatcher:
    """Sends several calls to a quick reward in one message, because a message costs more than such a call.

    The reward must be safe to call twice. It still gets one group at a time.
    """

    def __init__(self, workers: SyncWorkers) -> None:
        self._workers = workers
        self._waiting: defaultdict[int, deque[tuple[RewardRequest, asyncio.Future[Outcome | None]]]] = defaultdict(
            deque
        )
        self._senders: defaultdict[int, set[asyncio.Task[None]]] = defaultdict(set)
        self._arrivals: defaultdict[int, deque[float]] = defaultdict(lambda: deque([-math.inf], maxlen=_BUSY_CALLS))

    async def call(self, index: int, call: RewardRequest, timeout_s: float) -> Outcome | None:
        """None means that the call must be sent alone: the reward is not quick, or its batch was lost or late."""
        if not self._is_quick(index):
            return None
        outcome: asyncio.Future[Outcome | None] = asyncio.get_running_loop().create_future()
        self._waiting[index].append((call, outcome))
        self._arrivals[index].append(time.monotonic())
        if len(self._senders[index]) <= len(self._workers.workers):  # one extra sender shows the pool a backlog
            self._senders[index].add(asyncio.create_task(self._send(index, timeout_s)))
        return await outcome

    def _is_quick(self, index: int) -> bool:
        return bool(self._workers.stats[index].seconds) and self._workers.stats[index].usual_s < _QUICK_S

    async def _send(self, index: int, timeout_s: float) -> None:
        waiting = self._waiting[index]
        while waiting:
            if len(waiting) < _MAX_BATCH and time.monotonic() - self._arrivals[index][0] < 1:
                await asyncio.sleep(_GATHER_S)
            if not waiting:
                break
            calls, futures = zip(*(waiting.popleft() for _ in range(min(len(waiting), _MAX_BATCH))), strict=True)
            for future, outcome in zip(futures, await self._outcomes(index, calls, timeout_s), strict=True):
                if not future.done():
                    future.set_result(outcome)
        self._senders[index].discard(asyncio.current_task())

    async def _outcomes(self, index: int, calls: Sequence[RewardRequest], timeout_s: float) -> Sequence[Outcome | None]:
        with suppress(Exception):  # the call that caused it raises it again when it is sent alone
            if self._is_quick(index):
                answer = await self._workers.call_each(index, calls, timeout_s, is_retry=False)
                if isinstance(answer, list):
                    return answer
                if len(calls) == 1:
                    return [answer]
        return [None] * len(calls)
