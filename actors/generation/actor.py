"""The Ray actor around an engine."""

import asyncio
import shutil
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from actors.generation.config import EngineSpec
from actors.generation.engine import Engine, build_engine
from actors.runtime.scratch import scratch_folder
from actors.runtime.stopwatch import BusyClock
from actors.types import Group, PolicyVersion, Request, Sampling, WeightShard

_POLL_S = 0.05


class Generator:
    """Collects each policy's buckets in a folder on its own node and hands that to the engine."""

    def __init__(self) -> None:
        self._cleanup = ExitStack()
        self._folder = self._cleanup.enter_context(scratch_folder())
        self._calls_ended = 0
        self._busy = BusyClock()
        self._users: Counter[PolicyVersion] = Counter()
        self._engine: Engine | None = None

    async def start(self, spec: EngineSpec) -> None:
        self._engine = build_engine(replace(spec, source=await asyncio.to_thread(spec.source.on_this_node)))

    async def progress(self) -> int:
        """A number that keeps rising unless the generator is idle or hung."""
        return self._calls_ended + (self._engine.progress if self._engine else 0)

    async def stage(self, policy: PolicyVersion, bucket: WeightShard) -> None:
        with self._using(policy):
            self._path(policy).mkdir(exist_ok=True)
            await asyncio.to_thread((self._path(policy) / bucket.name).write_bytes, bucket.data)
        self._calls_ended += 1

    async def load(self, policy: PolicyVersion) -> None:
        assert self._engine
        with self._using(policy), self._busy.working():
            await self._engine.load(policy, folder if (folder := self._path(policy)).exists() else None)
        self._calls_ended += 1

    async def generate(
        self, policy: PolicyVersion, requests: list[Request], sampling: Sampling
    ) -> AsyncIterator[Group]:
        assert self._engine
        with self._using(policy):
            groups = self._engine.generate(policy, requests, sampling)
            while True:
                with self._busy.working():  # but not while Ray takes a group away
                    if (group := await anext(groups, None)) is None:
                        return
                packed = tuple(completion.packed() for completion in group.completions)
                yield replace(group, completions=packed, busy_s=self._busy.take())

    async def generate_one(self, policy: PolicyVersion, request: Request, sampling: Sampling) -> Group:
        """A plain call costs the caller less than a stream does."""
        (group,) = [group async for group in self.generate(policy, [request], sampling)]
        return group

    async def release(self, policy: PolicyVersion) -> None:
        """A run that has ended early may have left calls behind."""
        assert self._engine
        while self._users[policy]:
            await asyncio.sleep(_POLL_S)
        del self._users[policy]
        await self._engine.release(policy)
        await asyncio.to_thread(shutil.rmtree, self._path(policy), ignore_errors=True)

    async def close(self) -> None:
        self._cleanup.close()
        if self._engine:
            self._engine.close()

    @contextmanager
    def _using(self, policy: PolicyVersion) -> Iterator[None]:
        self._users[policy] += 1
        try:
            yield
        finally:
            self._users[policy] -= 1

    def _path(self, policy: PolicyVersion) -> Path:
        return self._folder / str(policy)
