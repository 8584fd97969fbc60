"""One generator, as its fleet sees it: the weights that it holds, and whether it still works."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import ObjectLostError, OutOfMemoryError, RayError, RayTaskError

from actors.errors import LostError, RunError, advice, kind_of, summary
from actors.generation.actor import Generator
from actors.generation.config import EngineSpec
from actors.runtime.deadline import within
from actors.runtime.placement import Placement, cannot_start
from actors.types import Group, PolicyVersion, Request, Sampling

_PING_EVERY_S, _PING_WAIT_S = 2, 60
_PINGS_A_SECOND = 8  # to a whole fleet. A call under way learns of a death without one.
_CLOSE_WAIT_S = 5
_MEMORY_FIX = "Lower generators.gpu_memory_utilization, max_model_len or chunk_size, or raise tensor_parallel"


class GeneratorLostError(Exception):
    pass


@dataclass(eq=False)
class Version:
    """Its buckets are kept while it is in use, for a replacement to load."""

    policy: PolicyVersion
    buckets: list[ray.ObjectRef] = field(default_factory=list)
    copies: list[asyncio.Task[None]] = field(default_factory=list)  # of each bucket, to all generators


class GeneratorHandle:
    def __init__(self, spec: EngineSpec, placement: Placement) -> None:
        self._timeout_s, self._start_timeout_s = spec.config.timeout_s, spec.config.start_timeout_s
        self._ping_every_s = min(max(_PING_EVERY_S, placement.count / _PINGS_A_SECOND), self._timeout_s / 4)
        self.actor = start_actor(Generator, placement)
        self.placed = self.actor.progress.remote()
        self._starting = self.actor.start.remote(spec)
        self.is_ready = False
        self.lost_because: str | None = None
        self.load = 0  # groups in flight
        self._calls = 0
        self._staged: dict[PolicyVersion, int] = {}  # buckets
        self._served: set[PolicyVersion] = set()
        self._copying, self._loading = asyncio.Lock(), asyncio.Lock()

    async def start(self, errors_may_pass: bool) -> None:
        try:
            with self._calling():
                await self.placed  # the wait for a node is not the generator's doing
                await within(self._starting, self._start_timeout_s)
        except TimeoutError:
            raise self._lose(f"it did not start in generators.start_timeout_s ({self._start_timeout_s:g} s)") from None
        except RunError as error:
            if not errors_may_pass:  # or the same settings have worked before
                raise
            raise self._lose(str(error).partition("\n")[0].rstrip(".")) from None
        self.is_ready = True

    async def watch(self) -> None:
        """Ends only by raising, when the generator is dead, or has had work and made no progress for too long."""
        last, since = None, time.monotonic()
        while True:
            await asyncio.sleep(self._ping_every_s)
            is_busy = self._calls > 0
            try:
                with self._calling():
                    progress = await within(self.actor.progress.remote(), min(_PING_WAIT_S, self._timeout_s))
            except TimeoutError:
                raise self._lose("it does not answer") from None
            if progress != last or not is_busy:
                last, since = progress, time.monotonic()
            elif time.monotonic() - since > self._timeout_s:
                raise self._lose(f"it made no progress for generators.timeout_s ({self._timeout_s:g} s)")

    async def stage(self, version: Version) -> None:
        """Copy whichever of its buckets have not been yet."""
        async with self._copying:
            while (done := self._staged.setdefault(version.policy, 0)) < len(version.buckets):
                with self._calling():
                    await self.actor.stage.remote(version.policy, version.buckets[done])
                self._staged[version.policy] = done + 1

    async def generate(self, version: Version, chunk: list[Request], sampling: Sampling) -> AsyncIterator[Group]:
        """It never serves before it has loaded that version."""
        if version.policy not in self._served:
            async with self._loading:
                if version.policy not in self._served:
                    await self.stage(version)
                    with self._calling():
                        await self.actor.load.remote(version.policy)
                    self._served.add(version.policy)
        with self._calling():
            if len(chunk) == 1:
                yield await self.actor.generate_one.remote(version.policy, chunk[0], sampling)
                return
            async for reference in self.actor.generate.remote(version.policy, chunk, sampling):
                yield await reference

    async def release(self, version: Version) -> None:
        self._served.discard(version.policy)
        if self._staged.pop(version.policy, None) is not None:
            with suppress(GeneratorLostError), self._calling():
                await self.actor.release.remote(version.policy)

    @contextmanager
    def _calling(self) -> Iterator[None]:
        self._calls += 1
        try:
            yield
        except RayError as caught:
            error = caught.cause if isinstance(caught, RayTaskError) else caught
            if isinstance(error, ObjectLostError) and isinstance(caught, RayTaskError):
                raise LostError("the learner's weights were lost on their way to a generator") from None
            if cause := cannot_start(caught):
                raise RunError(f"a generator cannot start: {cause}") from None
            if error is caught or type(error).__name__ == "EngineDeadError":
                died = "its node ran out of memory" if isinstance(error, OutOfMemoryError) else "its process died"
                raise self._lose(died) from None
            problem = f"a generator failed: {summary(error)}.{advice(error, _MEMORY_FIX)}\n{caught}"
            raise kind_of(error)(problem) from None
        finally:
            self._calls -= 1

    def _lose(self, because: str) -> GeneratorLostError:
        self.lost_because, self.is_ready = self.lost_because or because, False
        ray.kill(self.actor)
        return GeneratorLostError(self.lost_because)


def start_actor(actor_class: type, placement: Placement, *arguments: Any, **options: Any) -> Any:
    actor = ray.remote(actor_class).options(
        num_cpus=placement.cpus,
        num_gpus=placement.gpus,
        max_concurrency=100_000,  # vLLM does its own queueing
        enable_task_events=False,  # Ray would keep a record of every call
        runtime_env={"env_vars": placement.env_vars()},
        **placement.nodes() | options,
    )
    return actor.remote(*arguments)


def end_actors(actors: list[Any]) -> None:
    closing = [actor.close.remote() for actor in actors]
    ray.wait(closing, num_returns=len(closing), timeout=_CLOSE_WAIT_S)
    for actor in actors:
        ray.kill(actor)
