"""All the generators of a run, seen as one: routing and versions."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import ray

from actors.generation.actor import Generator
from actors.generation.config import EngineSpec
from actors.placement import Placement
from actors.types import Group, Policy, Request, Sampling

_CLOSE_WAIT_S = 5


@dataclass(frozen=True)
class _Version:
    policy: Policy
    loaded: asyncio.Task[None]
    chunks: list[asyncio.Task[None]] = field(default_factory=list)


class Generators:
    """A request is served by the policy that was current when it was made, however long it waits.

    Background work runs in `tasks`, so an error in any of it ends the run.
    """

    def __init__(self, spec: EngineSpec, placement: Placement, tasks: asyncio.TaskGroup) -> None:
        self._spec, self._tasks = spec, tasks
        self._actors = start_actors(Generator, placement)
        self._starting = [actor.start.remote(spec) for actor in self._actors]
        self._load = [0] * placement.count  # groups in flight on each
        self._current: _Version | None = None

    async def started(self) -> None:
        await asyncio.gather(*self._starting)

    async def stage(self, policy: Policy, bucket: ray.ObjectRef) -> None:
        """Copy one bucket of a coming policy to every generator."""
        await self._on_all("stage", policy, bucket)

    def switch_to(self, policy: Policy) -> None:
        """Serve later requests with a policy whose buckets are all staged. Does not wait."""
        self._current = _Version(policy, self._tasks.create_task(self._replace(self._current, policy)))

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[asyncio.Future[Group]]:
        """Start the requests. Each future resolves as soon as its own group is complete."""
        assert self._current, "switch_to comes first"
        groups = {request.position: asyncio.get_running_loop().create_future() for request in requests}
        # vLLM batches by itself. For transformers, fixed chunks keep the low bits the same on any generator.
        size = 1 if self._spec.config.engine == "vllm" else max(1, self._spec.config.chunk_size // sampling.count)
        for start in range(0, len(requests), size):
            chunk = self._run(self._current, list(requests[start : start + size]), sampling, groups)
            self._current.chunks.append(self._tasks.create_task(chunk))
        return list(groups.values())

    def close(self) -> None:
        end_actors(self._actors)

    async def _run(
        self, version: _Version, chunk: list[Request], sampling: Sampling, groups: dict[int, asyncio.Future[Group]]
    ) -> None:
        await version.loaded
        index = self._load.index(min(self._load))
        self._load[index] += len(chunk)
        async for reference in self._actors[index].generate.remote(version.policy, chunk, sampling):
            group = await reference
            self._load[index] -= 1
            if not groups[group.position].cancelled():
                groups[group.position].set_result(group)

    async def _replace(self, old: _Version | None, policy: Policy) -> None:
        if old:
            await old.loaded
            if self._spec.lora_rank is None:  # whole weights change in place, under no running request
                await asyncio.gather(*old.chunks)
        await self._on_all("load", policy)
        if old:
            self._tasks.create_task(self._release(old))

    async def _release(self, version: _Version) -> None:
        await asyncio.gather(*version.chunks)
        await self._on_all("release", version.policy)

    async def _on_all(self, method: str, *args: Any) -> None:
        await asyncio.gather(*(getattr(actor, method).remote(*args) for actor in self._actors))


def start_actors(actor_class: type, placement: Placement) -> list[Any]:
    actor = ray.remote(actor_class).options(
        num_cpus=placement.cpus,
        num_gpus=placement.gpus,
        max_concurrency=100_000,  # vLLM does its own queueing
        runtime_env={"env_vars": placement.env_vars()},
    )
    return [actor.remote() for _ in range(placement.count)]


def end_actors(actors: Sequence[Any]) -> None:
    closing = [actor.close.remote() for actor in actors]
    ray.wait(closing, num_returns=len(closing), timeout=_CLOSE_WAIT_S)
    for actor in actors:
        ray.kill(actor)
