"""Playing the episodes of many groups side by side, with a coroutine for each."""

import asyncio
import itertools
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace

from actors.environments.calls import Environments
from actors.environments.instances import InstanceLimit
from actors.generation.router import GeneratorRouter
from actors.runtime.stopwatch import Stopwatch
from actors.scoring.calls import RewardRequest, Row
from actors.scoring.search import all_of
from actors.types import Group, Request
from pipeline.inputs.prompts import PromptRow
from pipeline.rollout.episode import Episode, EpisodeContext
from pipeline.rollout.spec import RunSpec
from pipeline.rollout.turns import Turns

_DIFFERENT_PROMPTS = (
    "reset gives the episodes of one group different prompts, so their advantages also reflect which task each got. "
    "To compare like with like, derive the task from the row, such as from a column of seeds."
)


class GroupInPlay:
    """The episodes of one request. They keep their instances until `close`, because rewards read those."""

    def __init__(self, sampled: asyncio.Future[Group], episodes: Sequence[Episode] = ()) -> None:
        self.sampled, self.episodes = sampled, episodes
        self.closed = asyncio.Event()
        self.admitted_by: InstanceLimit | None = None

    async def play(self, group_id: int) -> None:
        await all_of([asyncio.create_task(episode.play()) for episode in self.episodes])
        while await self._replay(pings=False):  # one that ended early may have lost its worker since
            pass
        self.sampled.set_result(self._group(group_id))
        await self.closed.wait()

    async def replay_lost(self) -> Group | None:
        """The group with new episodes in place of those whose instance has been lost, or None if none has been."""
        return self._group(self.sampled.result().id) if await self._replay(pings=True) else None

    def for_rewards(self, request: RewardRequest) -> RewardRequest:
        """Add each episode's own prompt, and what it leaves for the rewards."""
        if not self.episodes:
            return request
        rows = [
            Row(request.row(index).where, request.columns, episode.transcript.prompt_messages, episode.prompt_text)
            for index, episode in enumerate(self.episodes)
        ]
        return replace(request, rows=rows, episodes=[episode.for_rewards() for episode in self.episodes])

    def close(self) -> None:
        for episode in self.episodes:
            episode.release()
        if self.admitted_by and not self.closed.is_set():
            self.admitted_by.give_back(len(self.episodes))
        self.closed.set()

    async def _replay(self, pings: bool) -> bool:
        return any(await all_of([asyncio.create_task(episode.play(pings)) for episode in self.episodes]))

    def _group(self, group_id: int) -> Group:
        episodes = self.episodes
        warnings = {warning for episode in episodes for warning in episode.warnings}
        if len({episode.transcript.prompt for episode in episodes if episode.transcript.ids}) > 1:
            warnings.add(_DIFFERENT_PROMPTS)
        return Group(
            group_id,
            tuple(episode.transcript.completion() for episode in episodes),
            tuple(episode.transcript.messages for episode in episodes),
            max((episode.prompt_text for episode in episodes), key=bool),
            tuple(warnings),
            sum(episode.busy_s for episode in episodes),
        )


class Episodes:
    """Turns requests into groups. A group gets the weights that are served when it is asked for, in all its turns."""

    def __init__(
        self, spec: RunSpec, generators: GeneratorRouter, environments: Environments | None, tasks: asyncio.TaskGroup
    ) -> None:
        self._generators, self._tasks = generators, tasks
        prepared, trl = spec.prepared, spec.trl
        self._batch_size = prepared.config.completions_per_step
        self._context, self._limit = None, None
        if environments and (toolset := prepared.model.toolset):
            longest = max(prompts.longest for prompts in prepared.prompt_sets)
            options = trl.chat_template_kwargs or {}
            self._context = EpisodeContext(toolset, environments, options, longest, trl.max_tool_calling_iterations)
            if toolset.has_environment:  # without a limit, an evaluation would take an instance for every prompt
                in_training = max(self._batch_size, prepared.eval_sampling.count) * (spec.plan.max_staleness + 1)
                self._limit = environments.limit or InstanceLimit(in_training)

    def start(self, requests: Sequence[Request], rows: Sequence[PromptRow], clock: Stopwatch) -> list[GroupInPlay]:
        if not self._context:  # every episode ends with its first turn, so a group's episodes are sampled as one
            return [GroupInPlay(group) for group in self._generators.generate(requests)]
        row_of = {request.id: row for request, row in zip(requests, rows, strict=True)}
        return [group for chunk in self._chunks(requests) for group in self._start_chunk(chunk, row_of, clock)]

    def _chunks(self, requests: Sequence[Request]) -> list[list[Request]]:
        """The groups that take their turns together.

        They get their instances together, so a chunk has to fit the limit. It lies within one batch of a script's
        rewards, because those hold their instances until the whole batch has been played.
        """
        if not requests or not self._generators.samples_in_chunks:
            return [[request] for request in requests]
        most = min(self._batch_size, self._limit.size) if self._limit else self._batch_size
        groups = max(1, most // requests[0].sampling.count)
        pieces = (requests[start : start + groups] for start in range(0, len(requests), groups))
        return [chunk for piece in pieces for chunk in self._generators.chunks(piece)]

    def _start_chunk(self, chunk: list[Request], rows: dict[int, PromptRow], clock: Stopwatch) -> list[GroupInPlay]:
        assert self._context
        context, stack = self._context, ExitStack()

        def turns_of(numbers: Sequence[int]) -> Turns:
            return stack.enter_context(closing(Turns(self._generators, numbers, chunk[0].takes_updates)))

        size, numbers = sum(request.sampling.count for request in chunk), itertools.count()
        together = turns_of(range(size)) if self._generators.samples_in_chunks else None
        groups = {}
        for request in chunk:
            row, episodes = rows[request.id], []
            tools = context.toolset.schemas[context.toolset.environment_of(row.columns, row.where)]
            single = replace(request, sampling=replace(request.sampling, count=1), tools=tools)
            for index in range(request.sampling.count):
                first = replace(single, id=next(numbers), seed=request.seed + index)
                episodes.append(Episode(context, row, first, together or turns_of([first.id]), clock))
            sampled: asyncio.Future[Group] = asyncio.get_running_loop().create_future()
            groups[request.id] = stack.enter_context(closing(GroupInPlay(sampled, episodes)))

        async def play() -> None:
            if self._limit:
                await self._limit.take(size)
                for group in groups.values():
                    group.admitted_by = self._limit
            await all_of([asyncio.create_task(group.play(group_id)) for group_id, group in groups.items()])

        self._tasks.create_task(play()).add_done_callback(lambda _: stack.close())
        return list(groups.values())
