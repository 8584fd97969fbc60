"""The Ray actor around an engine."""

import asyncio
import shutil
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path

from actors.generation.config import EngineSpec
from actors.generation.engine import Engine, build_engine
from actors.types import Bucket, Group, Policy, Request, Sampling


class Generator:
    """Collects each policy's buckets in a folder on its own node and hands that to the engine."""

    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="grpo-weights-")
        self._engine: Engine | None = None

    async def start(self, spec: EngineSpec) -> None:
        self._engine = build_engine(spec)

    async def stage(self, policy: Policy, bucket: Bucket) -> None:
        self._path(policy).mkdir(exist_ok=True)
        await asyncio.to_thread((self._path(policy) / bucket.name).write_bytes, bucket.data)

    async def load(self, policy: Policy) -> None:
        assert self._engine
        await self._engine.load(policy, self._path(policy))

    async def generate(self, policy: Policy, requests: list[Request], sampling: Sampling) -> AsyncIterator[Group]:
        assert self._engine
        async for group in self._engine.generate(policy, requests, sampling):
            yield group

    async def release(self, policy: Policy) -> None:
        assert self._engine
        await self._engine.release(policy)
        await asyncio.to_thread(shutil.rmtree, self._path(policy))

    async def close(self) -> None:
        self._folder.cleanup()
        if self._engine:
            self._engine.close()

    def _path(self, policy: Policy) -> Path:
        return Path(self._folder.name) / str(policy)
