"""Streaming groups from the generators to the reward pool."""

import asyncio
from collections.abc import Awaitable

from actors.generation.fleet import Generators
from actors.scoring.pool import RewardPool
from actors.scoring.scorer import Call, TrainerState
from actors.types import Group, Request, Sampling
from pipeline.job import Job
from pipeline.prompts import Prompt, completion_content
from pipeline.schedule import Cursor, Turn
from pipeline.scored import ScoredBatch, ScoredGroup


class Rollouts:
    """Each method starts its work at once, with the generators' current policy, and returns a task."""

    def __init__(self, job: Job, generators: Generators, pool: RewardPool, tasks: asyncio.TaskGroup) -> None:
        self._job, self._generators, self._pool, self._tasks = job, generators, pool, tasks

    def training(self, turn: Turn) -> asyncio.Task[ScoredBatch]:
        job, positions = self._job, range(turn.start.position, turn.end.position)
        prompts = [job.train[job.schedule.row(position)] for position in positions]
        requests = [Request(n, prompt.ids, job.schedule.seed(n)) for n, prompt in zip(positions, prompts, strict=True)]
        return self._start(prompts, requests, job.sampling, turn.start)

    def evaluation(self, cursor: Cursor) -> asyncio.Task[ScoredBatch]:
        """The seeds are the same at every step, so two evaluations differ only by the weights."""
        job = self._job
        requests = [Request(n, p.ids, job.schedule.seed(n, evaluation=True)) for n, p in enumerate(job.held_out)]
        return self._start(job.held_out, requests, job.eval_sampling, cursor)

    def _start(
        self, prompts: list[Prompt], requests: list[Request], sampling: Sampling, cursor: Cursor
    ) -> asyncio.Task[ScoredBatch]:
        schedule, config = self._job.schedule, self._job.config
        state = TrainerState(cursor.step, schedule.max_steps, schedule.epoch(cursor.position), schedule.epochs)
        groups = self._generators.generate(requests, sampling)

        async def score_all() -> ScoredBatch:
            scoring = (self._score(prompt, group, state) for prompt, group in zip(prompts, groups, strict=True))
            return ScoredBatch(await asyncio.gather(*scoring), config.rewards, config.trl)

        return self._tasks.create_task(score_all())

    async def _score(self, prompt: Prompt, coming: Awaitable[Group], state: TrainerState) -> ScoredGroup:
        group = await coming
        ids = [list(completion.ids) for completion in group.completions]
        completions = [completion_content(prompt, each, self._job.model.tokenizer) for each in ids]
        call = Call(prompt.where, prompt.content, prompt.columns, completions, ids, state)
        return ScoredGroup(group, call, await self._pool.score(call))
