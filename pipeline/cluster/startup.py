"""Waiting for the cluster, out loud, and without two jobs each holding half of what both need."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager

import ray

from actors.runtime.driver_files import on_node, this_node

log = logging.getLogger("grpo")

_AGAIN_S = 60


class GpuAdmissionLock:
    """Exists under one name for the whole cluster, and ends with the job that made it."""


@asynccontextmanager
async def turn_to_take_gpus() -> AsyncIterator[None]:
    """One job at a time gathers its GPUs. It then waits only for jobs that have all of theirs, and so will end."""
    kind = ray.remote(GpuAdmissionLock).options(
        name="taking-gpus", namespace="ray-grpo", num_cpus=0, **on_node(this_node())
    )

    async def take() -> ray.actor.ActorHandle:
        while True:
            try:
                return kind.remote()
            except ValueError:  # the name is taken
                await asyncio.sleep(1)

    taking = asyncio.create_task(take())
    try:
        await waiting_for("another job to get its GPUs first", taking)
        yield
    finally:
        if not taking.cancel():
            ray.kill(taking.result())


async def waiting_for(what: str, arrival: Awaitable[object], quiet_s: float = 10) -> None:
    task = asyncio.ensure_future(arrival)
    try:
        while not (await asyncio.wait([task], timeout=quiet_s))[0]:
            log.info("Waiting for %s.", what)
            quiet_s = _AGAIN_S
        task.result()
    finally:
        task.cancel()
