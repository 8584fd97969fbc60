"""All of a pool's workers: which kind takes a call, and a watch over their memory and their number."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import ray
from ray.exceptions import RayError

from actors.runtime.driver_files import on_node, this_node
from actors.runtime.placement import Placement
from actors.scoring.actor import Inconclusive, LoadedRewards, WorkerSetup
from actors.scoring.call_batching import CallBatcher
from actors.scoring.calls import Failure, RewardRequest, RewardResult
from actors.scoring.config import RewardConfig, RewardPoolConfig
from actors.scoring.handle import AsyncWorker, PinnedWorkers, WorkerHandle, WorkerLost, WorkerTimeouts
from actors.scoring.loading import is_built_in, traits
from actors.scoring.sync_workers import SyncWorkers
from actors.scoring.usage import NodeUsage, measure

log = logging.getLogger("grpo")

_TICK_S = 0.2
_MEASURE_WAIT_S = 2
_ASSEMBLY_WAIT_S = 30
_JUDGE_CALLS = 10_000  # judges have limits of their own
_MEMORY_SHARE = 0.25  # of its node, for a worker without max_memory_gb


class RewardWorkers:
    def __init__(
        self, rewards: Sequence[RewardConfig], setup: WorkerSetup, config: RewardPoolConfig, placement: Placement
    ) -> None:
        self._rewards, self._config, self._here = rewards, config, this_node()
        shared_setup = ray.put(replace(setup, servers={}))
        names = [reward.name for reward in rewards]
        self._blocking = SyncWorkers(shared_setup, config, placement, PinnedWorkers(names))
        self._bundles = CallBatcher(self._blocking)
        self._shared = AsyncWorker(
            shared_setup,
            WorkerTimeouts(config),
            PinnedWorkers(names),
            config.max_async_calls,
            cpus=0.001,
            **placement.nodes(),
        )
        # One process makes every request, so limits hold for the pool. It runs beside the cache and the key files.
        beside = on_node(setup.driver_files.node or self._here)
        self._judges = AsyncWorker(
            ray.put(setup), WorkerTimeouts(config), PinnedWorkers(names), _JUDGE_CALLS, cpus=0, **beside
        )
        if any(traits(reward.fn).is_judge for reward in rewards):
            self._judges.start()
        self._loaded = asyncio.create_task(self._blocking.first_loaded())
        self._is_active = False
        self._room = 0
        self._announced = config.size
        self._watch = asyncio.create_task(self._keep_watch())

    @property
    def size(self) -> int:
        """The blocking workers that are ready."""
        return sum(bool(worker.loaded) for worker in self._blocking.workers)

    async def loaded(self) -> LoadedRewards:
        if self._watch.done():
            self._watch.result()
        return await asyncio.shield(self._loaded)

    async def assembled(self) -> None:
        """Workers that are still starting would slow the first calls, which have deadlines."""
        await self.loaded()
        with suppress(TimeoutError):
            async with asyncio.timeout(_ASSEMBLY_WAIT_S):
                while self.size < self._config.size:
                    await asyncio.sleep(_TICK_S / 4)

    async def call(
        self, index: int, call: RewardRequest, alone: bool, deadlines: int
    ) -> RewardResult | Failure | Inconclusive | WorkerLost:
        """`alone` asks for a worker that is known to be alive, and that runs nothing else."""
        reward, loaded = self._rewards[index], await self.loaded()
        self._is_active = True
        if traits(reward.fn).is_judge:  # it applies timeout_s to each request, so waiting for a limit does not count
            return await self._judges.call(index, call, None)
        # An async reward whose attributes change cannot be tried in another worker, which has other attributes.
        if not loaded.shares_a_worker[index] or (alone and index not in self._shared.pins):
            may_bundle = is_built_in(reward.fn) and not (alone or reward.stateful)  # a user's may have side effects
            if may_bundle and deadlines == 1 and (bundled := await self._bundles.call(index, call, reward.timeout_s)):
                return bundled
            return await self._blocking.call(index, call, reward.timeout_s, alone, deadlines)
        outcome = await self._shared.call(index, call, reward.timeout_s, deadlines, alone)
        return Inconclusive(outcome.cause) if isinstance(outcome, WorkerLost) else outcome

    def close(self) -> None:
        self._watch.cancel()
        self._loaded.cancel()
        for workers in (self._blocking, self._shared, self._judges):
            workers.close()

    async def _keep_watch(self) -> None:
        while True:
            await asyncio.sleep(_TICK_S)
            if self._is_active or self._blocking.running or self._shared.calls:
                self._is_active = False
                await self._inspect()
            self._blocking.resize(self._room)
            self._announce()

    async def _inspect(self) -> None:
        by_node = defaultdict(list)
        for worker in (*self._blocking.workers, self._shared.worker):
            if worker and worker.process and worker.loaded and not worker.ended_because:
                by_node[worker.process.node].append(worker)
        running = dict(self._blocking.running)
        nodes = await asyncio.gather(*(self._measure(node, workers) for node, workers in by_node.items()))
        self._room = 0
        for workers, node in zip(by_node.values(), nodes, strict=True):
            if node is None:
                continue
            cap = (self._config.max_memory_gb or 0) * 1e9 or _MEMORY_SHARE * node.total_memory
            usages = [node.processes[worker.process.pid] for worker in workers if worker.process]
            self._room += max(0, node.free_memory) // max(1, 2 * max(usage.memory for usage in usages))
            for worker, usage in zip(workers, usages, strict=True):
                if worker in running:
                    self._blocking.stats[running[worker][0]].computing.append(usage.computing)
                if not worker.is_warming and usage.memory - worker.memory_at_rest > cap:
                    worker.end(f"its worker grew by more than reward_pool.max_memory_gb ({cap / 1e9:.3g} GB)")

    async def _measure(self, node: str, workers: list[WorkerHandle]) -> NodeUsage | None:
        pids = [worker.process.pid for worker in workers if worker.process]
        if node == self._here:
            return await asyncio.to_thread(measure, pids)
        with suppress(RayError, TimeoutError):  # calls find out by themselves that a node is gone
            task = _measure_there.options(**on_node(node)).remote(pids)
            return await asyncio.wait_for(task, _MEASURE_WAIT_S)
        return None

    def _announce(self) -> None:
        """By doublings, and at either end, so that a growing pool takes few lines."""
        size, before, config = self.size, self._announced, self._config
        is_at_rest = size == config.size and self._blocking.is_at_minimum
        if size != before and (size >= 2 * before or size == config.largest_size or is_at_rest):
            log.info("The reward pool now has %d worker%s.", size, "s" * (size > 1))
            self._announced = size


_measure_there = ray.remote(num_cpus=0, max_retries=0)(measure)
