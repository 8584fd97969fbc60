"""The Ray actor around an engine."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from actors.generation.completion_reader import CompletionReader
from actors.generation.config import EngineSpec
from actors.generation.engine import Engine, build_engine
from actors.generation.vllm_engine import VllmEngine
from actors.model.tokenizer import unpickle_tokenizer
from actors.runtime.compiler import check_compiler
from actors.runtime.scratch import scratch_folder
from actors.runtime.stopwatch import Stopwatch
from actors.types import Group, PolicyVersion, Request
from actors.weights.files import FileReceiver, WeightShard
from actors.weights.transfer import Rendezvous

_POLL_S = 0.05


class Generator:
    """Receives weights, has the engine sample, and decodes. Decoding here scales with the number of generators."""

    def __init__(self) -> None:
        check_compiler()
        self._cleanup = ExitStack()
        self._files = FileReceiver(self._cleanup.enter_context(scratch_folder()))
        self._clock = Stopwatch()
        self._engine: Engine | None = None
        self._keeps_files = True
        self._open_calls: Counter[PolicyVersion] = Counter()
        self._ended_calls = 0
        self._warnings: list[str] = []

    async def start(self, spec: EngineSpec) -> None:
        source = await asyncio.to_thread(spec.source.on_this_node)
        self._engine = build_engine(replace(spec, source=source))
        self._cleanup.callback(self._engine.close)
        self._reader = CompletionReader(unpickle_tokenizer(spec.tokenizer), self._warnings.append)
        self._keeps_files = not spec.updates_in_place
        if spec.sleeps:  # the learner loads next
            await self.sleep()

    async def progress(self) -> int:
        """A number that keeps rising unless the generator is idle or hangs."""
        if isinstance(self._engine, VllmEngine):
            self._engine.check_alive()
        return self._ended_calls + (self._engine.progress if self._engine else 0)

    async def until_ended(self, completions: int) -> int:
        """Wait until this many completions have ended in the generator's life, and return how many have."""
        assert isinstance(self._engine, VllmEngine)
        while self._engine.ended < completions:
            await asyncio.sleep(_POLL_S)
        return self._engine.ended

    async def sleep(self) -> None:
        if isinstance(self._engine, VllmEngine):  # the other engine cannot
            await self._engine.sleep()

    async def receive_stream(
        self, policy: PolicyVersion, layers: int, new_group: Rendezvous | None, first_rank: int
    ) -> str | None:
        assert isinstance(self._engine, VllmEngine)
        with self._using(policy), self._clock.timing("busy"):
            return await self._engine.receive_stream(policy, layers, new_group, first_rank)

    async def receive_file(self, policy: PolicyVersion, shard: WeightShard) -> None:
        with self._using(policy):
            await self._files.receive(policy, shard)

    async def load_files(self, policy: PolicyVersion) -> None:
        assert self._engine
        with self._using(policy), self._clock.timing("busy"):
            await self._files.load(policy, self._engine)
            if not self._keeps_files:
                await self._files.delete(policy)

    async def generate(self, policy: PolicyVersion, requests: list[Request]) -> AsyncIterator[Group]:
        assert self._engine
        with self._using(policy):
            groups = self._engine.generate(policy, requests)
            tools = {request.id: request.tools for request in requests}
            while True:
                with self._clock.timing("busy"):  # which leaves out the time that Ray takes to fetch a group
                    group = await anext(groups, None)
                if group is None:
                    return
                yield self._decoded(group, tools[group.id])

    async def generate_all(self, policy: PolicyVersion, requests: list[Request]) -> list[Group]:
        return [group async for group in self.generate(policy, requests)]

    async def release(self, policy: PolicyVersion) -> None:
        """Forget a policy. A run that ended early may have left calls behind, which have to end first."""
        assert self._engine
        while self._open_calls[policy]:
            await asyncio.sleep(_POLL_S)
        del self._open_calls[policy]
        await self._engine.release(policy)
        await self._files.delete(policy)

    async def close(self) -> None:
        self._cleanup.close()

    def _decoded(self, group: Group, tools: Sequence[dict[str, Any]]) -> Group:
        contents = tuple(self._reader.content(each.prompt, each.ids, tools=tools) for each in group.completions)
        return replace(
            group,
            completions=tuple(completion.packed() for completion in group.completions),
            contents=contents,
            prompt_text=self._reader.decode(group.completions[0].prompt.ids),
            warnings=tuple(self._warnings),
            busy_s=self._clock.take()["busy"],
        )

    @contextmanager
    def _using(self, policy: PolicyVersion) -> Iterator[None]:
        self._open_calls[policy] += 1
        try:
            yield
        finally:
            self._open_calls[policy] -= 1
            self._ended_calls += 1
