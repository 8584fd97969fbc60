"""Streaming groups from the generators to the reward pool."""

import asyncio
from collections.abc import Awaitable

from actors.generation.fleet import Generators
from actors.scoring.calls import Call, TrainerState
from actors.scoring.pool import RewardPool
from actors.scoring.states import Baton, Relay, States
from actors.types import Group, Request
from pipeline.brief import Brief
from pipeline.prompts import Prompt, completion_content
from pipeline.schedule import Cursor, Turn
from pipeline.scored import ScoredBatch, ScoredGroup


class Rollouts:
    """Each method starts its work at once, with the generators' current policy, and returns a task."""

    def __init__(self, brief: Brief, generators: Generators, pool: RewardPool, tasks: asyncio.TaskGroup) -> None:
        self._brief, self._generators, self._pool, self._tasks = brief, generators, pool, tasks
        self._relay = Relay(brief.kit.rewards, brief.reward_states)

    def training(self, turn: Turn) -> asyncio.Task[ScoredBatch]:
        brief, positions = self._brief, range(turn.start.position, turn.end.position)
        prompts = [brief.train[brief.schedule.row(position)] for position in positions]
        requests = [
            Request(n, prompt.ids, brief.schedule.seed(n)) for n, prompt in zip(positions, prompts, strict=True)
        ]
        return self._start(prompts, requests, [self._relay.next() for _ in prompts], turn.start, training=True)

    def evaluation(self, cursor: Cursor, states: States) -> asyncio.Task[ScoredBatch]:
        """The seeds are the same at every step. Every group gets `states`, and what it makes of them is dropped."""
        brief = self._brief
        requests = [Request(n, p.ids, brief.schedule.seed(n, evaluation=True)) for n, p in enumerate(brief.held_out)]
        batons = [Relay(brief.kit.rewards, states).next() for _ in requests]
        return self._start(list(brief.held_out), requests, batons, cursor, training=False)

    def _start(
        self, prompts: list[Prompt], requests: list[Request], batons: list[Baton], cursor: Cursor, training: bool
    ) -> asyncio.Task[ScoredBatch]:
        brief, schedule, tokenizer = self._brief, self._brief.schedule, self._brief.tokenizer
        state = TrainerState(cursor.step, schedule.max_steps, schedule.epoch(cursor.position), schedule.epochs)
        groups = self._generators.generate(requests, brief.sampling if training else brief.eval_sampling)

        async def score(prompt: Prompt, coming: Awaitable[Group], baton: Baton) -> ScoredGroup:
            group = await coming
            ids = [list(completion.ids) for completion in group.completions]
            completions = [completion_content(prompt, each, tokenizer) for each in ids]
            text = tokenizer.decode(list(prompt.ids))
            call = Call(prompt.where, prompt.content, prompt.columns, completions, ids, state, text)
            return ScoredGroup(group, call, await self._pool.score(call, baton, training))

        async def score_all() -> ScoredBatch:
            scored = await asyncio.gather(*map(score, prompts, groups, batons))
            rewards = [reward for reward in brief.kit.rewards if not (training and reward.eval_only)]
            return ScoredBatch(scored, rewards, brief.trl, await batons[-1].passed_on())

        return self._tasks.create_task(score_all())
