"""Sending one run's requests to the generators, each with the right version of the weights."""

import asyncio
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

from actors.errors import RunError
from actors.generation.handle import GeneratorHandle
from actors.generation.pool import IF_IT_RECURS, TRIES, GeneratorPool
from actors.types import Group, PolicyVersion, Request
from actors.weights.transfer import GeneratorLostError, Transfer


@dataclass(frozen=True)
class _ServedVersion:
    """A version of the weights, and the chunks of requests that were made while it was current."""

    weights: Transfer
    may_load: asyncio.Task[None]
    chunks: list[asyncio.Task[None]] = field(default_factory=list)


class GeneratorRouter:
    """A request is served by the version that was current when it was made, however long it has to wait.

    Background work runs in `tasks`, so an error in any of it ends the attempt.
    """

    def __init__(self, pool: GeneratorPool, tasks: asyncio.TaskGroup) -> None:
        self.none_left = pool.none_left
        self._pool = pool
        self._tasks = tasks
        self._current: _ServedVersion | None = None
        self._unreleased: set[PolicyVersion] = set()

    def receivers(self, policy: PolicyVersion) -> list[GeneratorHandle]:
        """The generators that are up. They are told to release `policy` even if its transfer never ends."""
        self._unreleased.add(policy)
        return self._pool.ready()

    def switch_to(self, transfer: Transfer) -> None:
        """Serve later requests with these weights. The earlier version is released once its requests have ended."""
        old = self._current
        self._current = _ServedVersion(transfer, self._tasks.create_task(self._until_replaceable(old)))
        self._unreleased.add(transfer.policy)
        if old:
            self._tasks.create_task(self._release(old))

    def generate(self, requests: Sequence[Request]) -> list[asyncio.Future[Group]]:
        """Start the requests. Each future resolves as soon as its own group is complete."""
        assert self._current, "switch_to comes first"
        policy = self._current.weights.policy
        if any(request.oldest_version > policy.version for request in requests):
            raise RuntimeError(f"a request needs newer weights than {policy}")
        groups = {request.id: asyncio.get_running_loop().create_future() for request in requests}
        for chunk in self._chunks(requests):
            self._current.chunks.append(self._tasks.create_task(self._sample(self._current, chunk, groups)))
        return list(groups.values())

    def close(self) -> None:
        """The pool may go on to serve other runs, so it must not keep this run's weights."""
        for policy in self._unreleased:
            self._pool.release_soon(policy)

    def _chunks(self, requests: Sequence[Request]) -> list[list[Request]]:
        """The requests that go to a generator together.

        vLLM batches by itself. For transformers, fixed chunks keep the low bits the same on any generator.
        """
        config = self._pool.spec.config
        limit = 0 if config.engine == "vllm" else config.chunk_size
        chunks: list[list[Request]] = []
        completions = 0
        for request in requests:
            completions += request.sampling.count
            if not chunks or completions > limit:
                chunks.append([])
                completions = request.sampling.count
            chunks[-1].append(request)
        return chunks

    async def _sample(
        self, version: _ServedVersion, chunk: list[Request], groups: dict[int, asyncio.Future[Group]]
    ) -> None:
        """A chunk that is lost with its generator is redone whole, so its groups come out as they would have."""
        await version.may_load
        for losses in itertools.count(1):
            generator = await self._pool.least_loaded()
            unfinished = len(chunk)
            generator.groups_in_flight += unfinished
            try:
                await version.weights.catch_up(generator)
                async for group in generator.generate(version.weights.policy, chunk):
                    generator.groups_in_flight -= 1
                    unfinished -= 1
                    if not groups[group.id].done():
                        groups[group.id].set_result(group)
                return
            except GeneratorLostError as error:
                if losses >= TRIES + len(self._pool.generators):  # too many for one lost node to explain
                    message = f"{losses} generators were lost on the same prompts: {error}. {IF_IT_RECURS}."
                    raise RunError(message) from None
            finally:
                generator.groups_in_flight -= unfinished

    async def _until_replaceable(self, old: _ServedVersion | None) -> None:
        """Whole weights change in place, so no request may be running on them. Adapters are served side by side."""
        if old and self._pool.spec.lora_rank is None:
            await asyncio.gather(old.may_load, *old.chunks)

    async def _release(self, version: _ServedVersion) -> None:
        await asyncio.gather(*version.chunks, version.weights.delivered())
        await self._pool.release(version.weights.policy)
        self._unreleased.remove(version.weights.policy)
