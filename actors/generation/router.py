"""Sending one run's requests to the generators, each with the right version of the weights."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from actors.errors import LostError, RunError
from actors.generation.handle import GeneratorHandle
from actors.generation.pool import IF_IT_RECURS, TRIES, GeneratorPool
from actors.generation.room import LEAST_QUEUE
from actors.types import Group, PolicyVersion, Request
from actors.weights.transfer import GeneratorLostError, SupersededError, Transfer

_GENERATORS_A_COMPLETION = 16  # of a chunk; with groups of 8, this keeps the calls to those of 128 generators


@dataclass(frozen=True)
class _ServedVersion:
    """A version of the weights, and the work that needs exactly this version."""

    weights: Transfer
    may_load: asyncio.Task[None]
    work: list[asyncio.Future[None]] = field(default_factory=list)
    is_replaced: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass
class Session:
    """The turns of an episode, which get one version of the weights and, on vLLM, the generator with their prefix."""

    pinned: _ServedVersion | None  # None if newer weights may take over
    ended: asyncio.Future[None]
    generator: GeneratorHandle | None = None

    def close(self) -> None:
        if not self.ended.done():
            self.ended.set_result(None)
        self.pinned = None


class GeneratorRouter:
    """A request is served by the version that was current when it was made, however long it has to wait.

    The exception is a request that `takes_updates`, on an engine that updates in place. It starts on the version that
    is current when a generator has room for it, and later versions take over as they arrive.

    Background work runs in `tasks`, so an error in any of it ends the attempt.
    """

    def __init__(self, pool: GeneratorPool, tasks: asyncio.TaskGroup) -> None:
        self.none_left = pool.none_left
        self.updates_in_place = pool.spec.updates_in_place
        self.samples_in_chunks = pool.spec.config.engine != "vllm"  # a result's low bits depend on its chunk
        self._pool = pool
        self._tasks = tasks
        self._current: _ServedVersion | None = None
        self._unreleased: set[PolicyVersion] = set()

    def receivers(self, policy: PolicyVersion) -> list[GeneratorHandle]:
        """The generators that are up. They are told to release `policy` even if its transfer never ends."""
        self._unreleased.add(policy)
        return self._pool.ready()

    async def until_updatable(self) -> None:
        while self.updates_in_place and self._current and not all(task.done() for task in self._current.work):
            if self.none_left.done():
                raise LostError("no generator is left to end the evaluation, and there is no room for one")
            unfinished = [task for task in self._current.work if not task.done()]
            await asyncio.wait([*unfinished, self.none_left], return_when=asyncio.FIRST_COMPLETED)

    def switch_to(self, transfer: Transfer) -> None:
        """Serve later requests with these weights. The earlier version is released once its requests have ended."""
        old = self._current
        self._current = _ServedVersion(transfer, self._tasks.create_task(self._until_replaceable(old)))
        self._unreleased.add(transfer.policy)
        if self.updates_in_place:  # a generator that is busy gets no request that would make it catch up
            for generator in transfer.candidates(self._pool.ready()):
                self._current.work.append(self._tasks.create_task(self._load(self._current, generator)))
        self._pool.notify()
        if old:
            old.is_replaced.set()
            self._tasks.create_task(self._release(old))

    def open_session(self, takes_updates: bool) -> Session:
        """The current version stays served until the session is closed, unless newer weights may take over."""
        assert self._current, "switch_to comes first"
        session = Session(None, asyncio.get_running_loop().create_future())
        if not (self.updates_in_place and takes_updates):
            session.pinned = self._current
            self._current.work.append(session.ended)
        return session

    def generate(self, requests: Sequence[Request], session: Session | None = None) -> list[asyncio.Future[Group]]:
        """Start the requests. Each future resolves as soon as its own group is back."""
        assert self._current, "switch_to comes first"
        policy = self._current.weights.policy
        if any(request.oldest_version > policy.version for request in requests):
            raise RuntimeError(f"a request needs newer weights than {policy}")
        groups = {request.id: asyncio.get_running_loop().create_future() for request in requests}
        for chunk in self.chunks(requests):
            if session:
                self._tasks.create_task(self._sample(session.pinned, chunk, groups, session))
            elif self.updates_in_place and all(request.takes_updates for request in chunk):
                self._tasks.create_task(self._sample(None, chunk, groups))
            else:
                self._current.work.append(self._tasks.create_task(self._sample(self._current, chunk, groups)))
        return list(groups.values())

    def close(self) -> None:
        """The pool may go on to serve other runs, so it must not keep this run's weights."""
        for policy in self._unreleased:
            self._pool.release_soon(policy)

    def chunks(self, requests: Sequence[Request]) -> list[list[Request]]:
        """The requests that go to a generator together.

        For transformers, fixed chunks keep the low bits the same on any generator. vLLM batches by itself, so it gets
        single groups, unless there are so many generators that a call for each group would hold up the coordinator.
        """
        config, generators = self._pool.spec.config, len(self._pool.generators)
        limit = config.chunk_size
        if config.engine == "vllm":
            half_a_share = sum(request.sampling.count for request in requests) // (2 * generators)
            limit = min(generators // _GENERATORS_A_COMPLETION, half_a_share, LEAST_QUEUE)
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
        self,
        pinned: _ServedVersion | None,
        chunk: list[Request],
        groups: dict[int, asyncio.Future[Group]],
        session: Session | None = None,
    ) -> None:
        """A chunk that is lost with its generator is redone whole, so its groups come out as they would have."""

        def serving() -> _ServedVersion:
            assert self._current
            return pinned or self._current

        def candidates(ready: list[GeneratorHandle]) -> list[GeneratorHandle]:
            return serving().weights.candidates(ready)

        completions, losses = sum(request.sampling.count for request in chunk), 0
        await serving().may_load
        while True:
            generator = None
            if session and session.generator in candidates(self._pool.ready()) and not self.samples_in_chunks:
                generator = self._pool.take_room_on(session.generator, completions)
            generator = generator or await self._pool.take_room(completions, candidates)
            if session:
                session.generator = generator
            policy, is_replaced = serving().weights.policy, serving().is_replaced
            try:
                await serving().weights.catch_up(generator)
                async for group in generator.generate(policy, chunk):
                    _check_versions(group, policy, is_pinned=pinned is not None)
                    if not groups[group.id].done():
                        groups[group.id].set_result(group)
                return
            except GeneratorLostError as error:
                losses += 1
                if losses >= TRIES + len(self._pool.generators):  # too many for one lost node to explain
                    message = f"{losses} generators were lost on the same prompts: {error}. {IF_IT_RECURS}."
                    raise RunError(message) from None
                continue
            except SupersededError:
                if pinned:
                    raise LostError("every generator was lost that had the weights under evaluation") from None
            finally:
                self._pool.free_room(generator, completions)
            await is_replaced.wait()

    async def _load(self, version: _ServedVersion, generator: GeneratorHandle) -> None:
        await version.may_load
        with suppress(GeneratorLostError, SupersededError):  # the requests deal with both
            await version.weights.catch_up(generator)

    async def _until_replaceable(self, old: _ServedVersion | None) -> None:
        """Whole weights replace each other, so work on the old ones has to end. Adapters are served side by side."""
        if old and self._pool.spec.lora_rank is None:
            await asyncio.gather(old.may_load, *old.work)

    async def _release(self, version: _ServedVersion) -> None:
        policy = version.weights.policy
        await asyncio.gather(*version.work)
        await version.weights.delivered()
        del version  # its files leave the object store now, though requests that began on it may run much longer
        await self._pool.release(policy)
        self._unreleased.remove(policy)


def _check_versions(group: Group, policy: PolicyVersion, is_pinned: bool) -> None:
    """The engine labels the tokens itself, so a generator that has missed an update shows here."""
    for each in group.completions:
        if each.first_version < policy.version or (is_pinned and each.last_version != policy.version):
            versions = " to ".join(map(str, sorted({each.first_version, each.last_version})))
            raise RunError(f"a generator sampled with version {versions} of the weights, and not {policy.version}.")
