"""One generator as the coordinator sees it: calls to it, and whether it still works."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import ray
from ray.exceptions import ObjectLostError, OutOfMemoryError, RayError, RayTaskError

from actors.errors import LostError, RunError, advice, kind_of, summary
from actors.generation.actor import Generator
from actors.generation.config import EngineSpec
from actors.generation.room import Room
from actors.runtime.deadline import within
from actors.runtime.placement import OUTSIDE_THE_CALLERS_GROUP, Placement, cannot_start
from actors.types import Group, PolicyVersion, Request
from actors.weights.transfer import GeneratorLostError

_PING_EVERY_S = 2
_PING_WAIT_S = 60
_PINGS_PER_SECOND = 8  # to all generators together; a call that is under way notices a death without any ping
_CLOSE_WAIT_S = 5
_MEMORY_FIX = "Lower generators.gpu_memory_utilization, max_model_len or chunk_size, or raise tensor_parallel"


class GeneratorHandle:
    """Starts an actor. Every call turns Ray's errors into `GeneratorLostError`, or into an error for the user."""

    def __init__(self, spec: EngineSpec, placement: Placement) -> None:
        self._timeout_s, self._start_timeout_s = spec.config.timeout_s, spec.config.start_timeout_s
        self._ping_every_s = min(max(_PING_EVERY_S, placement.count / _PINGS_PER_SECOND), self._timeout_s / 4)
        self.actor = start_actor(Generator, placement)
        self.placed = self.actor.progress.remote()
        self._starting = self.actor.start.remote(spec)
        self.is_ready = False
        self.lost_because: str | None = None
        self.room = Room(spec.config)
        self._is_vllm = spec.config.engine == "vllm"
        self._calls = 0

    async def start(self, is_replacement: bool) -> None:
        """Wait until the engine is up."""
        try:
            with self._calling():
                await self.placed  # the wait for a node is not the generator's doing
                await within(self._starting, self._start_timeout_s)
        except TimeoutError:
            raise self.lose(f"it did not start in generators.start_timeout_s ({self._start_timeout_s:g} s)") from None
        except RunError as error:
            if not is_replacement:
                raise
            # The same settings have worked before, so the cause is more likely this node, and worth another try.
            raise self.lose(str(error).partition("\n")[0].rstrip(".")) from None
        self.is_ready = True

    async def watch(self) -> None:
        """Ends only by raising, when the generator is dead, or has had work and made no progress for too long."""
        last, since = None, time.monotonic()
        while True:
            await asyncio.sleep(self._ping_every_s)
            is_busy = self._calls > 0
            try:
                progress = await within(self.call("progress"), min(_PING_WAIT_S, self._timeout_s))
            except TimeoutError:
                raise self.lose("it does not answer") from None
            if progress != last or not is_busy:
                last, since = progress, time.monotonic()
            elif time.monotonic() - since > self._timeout_s:
                raise self.lose(f"it made no progress for generators.timeout_s ({self._timeout_s:g} s)")

    async def call(self, method: str, *arguments: Any) -> Any:
        with self._calling():
            return await getattr(self.actor, method).remote(*arguments)

    async def generate(self, policy: PolicyVersion, requests: list[Request]) -> AsyncIterator[Group]:
        try:
            if len(requests) == 1 or self._is_vllm:  # each item of a stream costs the coordinator as much as a call
                for group in await self.call("generate_all", policy, requests):
                    yield group
                return
            with self._calling():
                async for reference in self.actor.generate.remote(policy, requests):
                    yield await reference
        finally:
            self.room.returned += sum(request.sampling.count for request in requests)

    def lose(self, because: str) -> GeneratorLostError:
        self.lost_because, self.is_ready = self.lost_because or because, False
        ray.kill(self.actor)
        return GeneratorLostError(self.lost_because)

    async def release(self, policy: PolicyVersion) -> None:
        if self.is_ready:  # a generator that is still starting holds no weights
            with suppress(GeneratorLostError):
                await self.call("release", policy)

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
                raise self.lose(died) from None
            problem = f"a generator failed: {summary(error)}.{advice(error, _MEMORY_FIX)}\n{caught}"
            raise kind_of(error)(problem) from None
        finally:
            self._calls -= 1


def start_actor(actor_class: type, placement: Placement, **options: Any) -> Any:
    actor = ray.remote(actor_class).options(
        num_cpus=placement.cpus,
        num_gpus=placement.gpus,
        max_concurrency=100_000,  # vLLM does its own queueing
        enable_task_events=False,  # Ray would keep a record of every call
        runtime_env={"env_vars": placement.env_vars()},
        **OUTSIDE_THE_CALLERS_GROUP | placement.nodes() | options,
    )
    return actor.remote()


def end_actors(actors: list[Any]) -> None:
    closing = [actor.close.remote() for actor in actors]
    ray.wait(closing, num_returns=len(closing), timeout=_CLOSE_WAIT_S)
    for actor in actors:
        ray.kill(actor)
