"""Keeping a pool of CPU workers at the size that its backlog asks for, and within its nodes' memory."""

import asyncio
import logging
import statistics
import time
from collections import defaultdict, deque
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from actors.errors import RunError, summary
from actors.runtime.driver_files import this_node
from actors.runtime.placement import Placement
from actors.scoring.config import WorkerPoolConfig
from actors.scoring.handle import PoolNames, WorkerHandle
from actors.scoring.usage import NodeUsage, ask_node, measure

log = logging.getLogger("grpo")

W = TypeVar("W", bound=WorkerHandle)

PLACEMENT_WAIT_S = 5  # after this, a worker that has not started is taken to have no room
_START_UP_S = 1.0  # a worker is worth starting for about this much work
_SHARES = (0.05, 0.25, 0.5, 1.0)  # the fractions of a CPU that a worker may reserve
_ROUND_DOWN = 0.15  # even a worker that mostly waits is sometimes seen computing
_STARTS_TRIED = 3
_MEASURE_WAIT_S = 2
_MEMORY_SHARE = 0.25  # of its node's memory, which a worker may use if max_memory_gb is not set


@dataclass
class CallStats:
    """How long recent calls of one kind took, and whether they were seen computing or waiting."""

    seconds: deque[float] = field(default_factory=lambda: deque(maxlen=15))
    computing: deque[bool] = field(default_factory=lambda: deque(maxlen=50))

    @property
    def usual_s(self) -> float:
        return statistics.median(self.seconds or [0.0])


@dataclass(frozen=True)
class Backlog:
    """The running and queued calls of one kind."""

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


def cpus_each(backlogs: Sequence[Backlog], least: float = _SHARES[0]) -> float:
    """The CPUs for a new worker to reserve, which is about the share of its time that it will spend computing."""
    seen = [backlog for backlog in backlogs if backlog.stats.computing and backlog.workers]
    if not seen:
        return least
    busy = statistics.fmean([statistics.fmean(b.stats.computing) for b in seen], [b.workers for b in seen])
    return next(share for share in (least, *_SHARES) if share >= busy - _ROUND_DOWN)


class ScalingWorkers(Generic[W]):
    """Starts, replaces and ends workers. A subclass says how many it needs, and gives them their calls.

    A worker that Ray has no room for stays pending, which is how the autoscaler learns of the need.
    """

    def __init__(
        self, start: Callable[..., W], config: WorkerPoolConfig, placement: Placement, names: PoolNames
    ) -> None:
        """`start` takes the CPUs to reserve, and Ray's options for the choice of node."""
        self._start, self._config, self.placement, self._names = start, config, placement, names
        self.workers: list[W] = []  # oldest first
        self._wanted: dict[int, float] = {}  # when each pool size was last needed
        self._failed_starts = 0
        self._error: BaseException | None = None
        self._fill_to_minimum()

    @property
    def is_at_minimum(self) -> bool:
        return max(self._wanted, default=0) <= self._config.size == len(self.workers)

    def close(self) -> None:
        self._error = RunError(f"the {self._names.worker}s have been ended")
        for worker in self.workers:
            worker.end()

    def _hand_out(self) -> None:
        """Give idle workers to the calls that wait. This is called whenever a worker has loaded, or has failed to."""
        raise NotImplementedError

    def _scale(self, needed: int, cpus: float, room: int, in_use: Container[W]) -> None:
        """Grow at once, by at most the `room` more workers that fit in memory. Shrink to the largest recent need."""
        now, config = time.monotonic(), self._config
        needed = min(max(needed, config.size), config.largest_size)
        self._wanted = {size: at for size, at in self._wanted.items() if now - at < config.idle_timeout_s}
        self._wanted[needed] = now
        cpus = config.cpus_per_worker or cpus
        self._fill_to_minimum()
        for worker in self.workers[config.size :]:
            has_no_room = not worker.loaded and now - worker.created > PLACEMENT_WAIT_S
            if has_no_room and needed > config.size and worker.cpus > cpus:
                self._remove(worker)  # a smaller reservation may fit
        ready = sum(bool(worker.loaded) for worker in self.workers)
        while len(self.workers) < min(needed, ready + room) and not self._error:
            self._add(cpus)
        spare = [worker for worker in self.workers if worker not in in_use]
        spare.sort(key=lambda worker: not worker.loaded)
        while spare and len(self.workers) > max(self._wanted):
            self._remove(spare.pop())

    def _fill_to_minimum(self) -> None:
        self.workers = [worker for worker in self.workers if not worker.ended_because]
        while len(self.workers) < self._config.size and not self._error:
            self._add(self._config.cpus_per_worker or self.placement.cpus)

    def _add(self, cpus: float) -> None:
        worker = self._start(cpus, **self.placement.nodes())
        worker.loading.add_done_callback(lambda _: self._started(worker))
        self.workers.append(worker)

    def _started(self, worker: W) -> None:
        """Put a worker to use once it has loaded the user's code, or replace it if that failed."""
        if worker.loading.cancelled():
            return
        error, names = worker.loading.exception(), self._names
        if worker.ended_because and not isinstance(error, RunError):  # the pool ended it, so the code is not at fault
            if not self._error and not any(other.process for other in self.workers):
                log.info("Waiting for a %s to start.", names.worker)
            self._fill_to_minimum()
            return
        self._failed_starts = self._failed_starts + 1 if error else 0
        if error:
            worker.end()
            if isinstance(error, RunError):
                self._error = error
            elif self._failed_starts >= _STARTS_TRIED + self._config.largest_size:  # more than a lost node explains
                self._error = RunError(f"{names.worker}s keep dying while they load {names.code}: {summary(error)}")
            self._fill_to_minimum()
        self._hand_out()

    def _remove(self, worker: W) -> None:
        worker.end()
        self.workers.remove(worker)


async def inspect_workers(workers: Iterable[W], config: WorkerPoolConfig) -> tuple[int, dict[W, bool]]:
    """End the workers that use too much memory. Returns how many more would fit, and whether each one is computing."""
    by_node = defaultdict(list)
    for worker in workers:
        if worker.process and worker.loaded and not worker.ended_because:
            by_node[worker.process.node].append(worker)
    nodes = await asyncio.gather(*(_measure(node, its_workers) for node, its_workers in by_node.items()))
    room, computing = 0, {}
    for its_workers, node in zip(by_node.values(), nodes, strict=True):
        if node is None:
            continue
        cap = (config.max_memory_gb or 0) * 1e9 or _MEMORY_SHARE * node.total_memory
        usages = [node.processes[worker.process.pid] for worker in its_workers if worker.process]
        room += max(0, node.free_memory) // max(1, 2 * max(usage.memory for usage in usages))
        for worker, usage in zip(its_workers, usages, strict=True):
            computing[worker] = usage.computing
            if not worker.is_warming and usage.memory - worker.memory_at_rest > cap:
                worker.end(f"its worker grew by more than {worker.names.section}.max_memory_gb ({cap / 1e9:.3g} GB)")
    return room, computing


async def _measure(node: str, workers: Sequence[WorkerHandle]) -> NodeUsage | None:
    pids = [worker.process.pid for worker in workers if worker.process]
    if node == this_node():
        return await asyncio.to_thread(measure, pids)
    return await ask_node(node, _MEASURE_WAIT_S, measure, pids)
