"""Waiting for a shared cluster to provide a run's resources, but not for ever."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import replace

import ray

from actors.errors import RunError
from actors.runtime.driver_files import on_node, this_node
from actors.runtime.placement import Placement
from pipeline.cluster.hardware import Hardware, Node, misfit

log = logging.getLogger("grpo")

_CHECK_EVERY_S = 2
_REPEAT_S = 60


class Gathering:
    """The roles that a run has asked for, and its deadline for getting them.

    A run that holds no GPU, on a cluster whose nodes would do if other jobs ended, is only queued. That costs nothing,
    so that time does not count.
    """

    def __init__(self, timeout_s: float) -> None:
        self.timeout_s = timeout_s
        self._roles: dict[str, Placement] = {}
        self._missing: set[str] = set()
        self._holds_some: dict[str, Callable[[], object]] = {}

    async def wait(
        self, role: str, placement: Placement, placed: Awaitable[None], holds_some: Callable[[], object], quiet_s: float
    ) -> None:
        """`holds_some` tells whether some of the role's actors are running while others are still missing."""
        self._roles[role] = replace(placement, labels={}) if placement.prefers_labels_for_s else placement
        self._holds_some[role] = holds_some
        self._missing.add(role)
        await _announcing_wait(f"the cluster to provide {role}: {placement}", self._in_time(placed), quiet_s)
        self._missing.discard(role)

    async def _in_time(self, placed: Awaitable[None]) -> None:
        task, waited_s = asyncio.ensure_future(placed), 0
        try:
            while not (await asyncio.wait([task], timeout=_CHECK_EVERY_S))[0]:
                lacking = misfit(self._roles, await asyncio.to_thread(_nodes_up))
                waited_s += _CHECK_EVERY_S if lacking or self._holds_a_gpu() else 0
                if waited_s >= self.timeout_s and not task.done():
                    raise RunError(self._explanation(lacking))
            task.result()
        finally:
            task.cancel()

    def _holds_a_gpu(self) -> bool:
        with_gpus = (role for role, placement in self._roles.items() if placement.gpus)
        return any(role not in self._missing or self._holds_some[role]() for role in with_gpus)

    def _explanation(self, lacking: str | None) -> str:
        missing = ", ".join(f"{role} {placement}" for role, placement in self._roles.items() if role in self._missing)
        if lacking:
            cause = (
                f"The nodes that are up are too few: the run needs {lacking}. The autoscaler's log says why a node did "
                "not start (`ray monitor cluster.yaml`, or on Kubernetes `kubectl describe pod`). The usual cause is "
                "the cloud account's quota, or a region that is out of that instance type."
            )
        else:
            cause = (
                "Enough nodes are up, so other jobs hold them, or they are still installing the job's runtime env. "
                "`ray status` and `ray job list` show which."
            )
        return (
            f"the cluster did not provide {missing} in coordinator.resources_timeout_s ({self.timeout_s:g} s), so the "
            f"run has given back what it held. {cause} The same command tries again."
        )


def _nodes_up() -> list[Node]:
    return [Node.of(node["Resources"], node["Labels"], is_up=True) for node in ray.nodes() if node["Alive"]]


@asynccontextmanager
async def gpu_admission(hardware: Hardware) -> AsyncIterator[None]:
    """Let one job at a time gather its GPUs, so that two jobs never each hold half of what both need."""
    if not hardware.has_contested_gpus:
        yield
        return

    class GpuAdmissionLock:  # A local class is pickled by value, so a user's pipeline.py cannot hide it from a worker.
        """An actor that exists under one name in the whole cluster. It ends with the job that made it."""

    options = {"name": "taking-gpus", "namespace": "ray-grpo", "num_cpus": 0, **on_node(this_node())}
    lock = ray.remote(GpuAdmissionLock).options(**options)

    async def acquire() -> ray.actor.ActorHandle:
        while True:
            try:
                return lock.remote()
            except ValueError:  # the name is taken
                await asyncio.sleep(1)

    acquiring = asyncio.create_task(acquire())
    try:
        await _announcing_wait("another job to get its GPUs first", acquiring, quiet_s=10)
        yield
    finally:
        if not acquiring.cancel():
            ray.kill(acquiring.result())


async def _announcing_wait(what: str, work: Awaitable[object], quiet_s: float) -> None:
    task = asyncio.ensure_future(work)
    try:
        await asyncio.wait([task], timeout=quiet_s)
        while not task.done():
            log.info("Waiting for %s.", what)
            await asyncio.wait([task], timeout=_REPEAT_S)
        task.result()
    finally:
        task.cancel()
