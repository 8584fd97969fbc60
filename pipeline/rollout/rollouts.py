"""Streaming groups from the generators to the reward pool."""

import asyncio
from collections.abc import Awaitable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

from actors.generation.completion_reader import CompletionReader
from actors.generation.router import GeneratorRouter
from actors.runtime.stopwatch import Stopwatch
from actors.scoring.calls import BatchPart, RewardRequest, TrainerState
from actors.scoring.config import RewardConfig
from actors.scoring.pool import RewardPool
from actors.scoring.script_calls import parts_for
from actors.scoring.states import RewardStateChain, RewardStateSlot, States
from actors.types import Group, Request
from pipeline.inputs.prompt_sets import Prompts
from pipeline.inputs.prompts import PromptRow
from pipeline.inputs.schedule import BatchPlan, TrainingPosition
from pipeline.rollout.batch import DrawnBatch, ScoredBatch, ScoredGroup, is_flat
from pipeline.rollout.spec import RunSpec


@dataclass(frozen=True)
class _Task:
    """Prompts, and how their completions are scored."""

    prompts: Prompts
    rewards: list[RewardConfig]
    pool: RewardPool
    training: bool


@dataclass(frozen=True)
class _Draw:
    """One group to sample."""

    position: int
    row: int
    seed: int
    state_slot: RewardStateSlot


class Rollouts:
    """Each method starts its work at once, with the generators' current policy, and returns a task."""

    def __init__(self, spec: RunSpec, generators: GeneratorRouter, pool: RewardPool, tasks: asyncio.TaskGroup) -> None:
        self._spec, self._generators, self._tasks = spec, generators, tasks
        self._state_chain = RewardStateChain(spec.reward_spec.rewards, spec.reward_states)
        self._reader = CompletionReader(spec.tokenizer)

        def task(prompts: Prompts, rewards: list[RewardConfig], training: bool) -> _Task:
            rewards = [reward for reward in rewards if not (training and reward.eval_only)]
            return _Task(prompts, rewards, pool.view(rewards) if spec.stages else pool, training)

        rewards = spec.reward_spec.rewards
        self._held_out = task(spec.held_out, [r for r in rewards if r.name not in spec.not_evaluated], False)
        self._stages = [task(stage.train, stage.rewards(rewards), True) for stage in spec.stages]
        self._stages = self._stages or [task(spec.train, rewards, True)]

    def training(self, turn: BatchPlan) -> asyncio.Task[DrawnBatch]:
        """With `resample`, the policy has to stay until the task is done."""
        spec, schedule, positions = self._spec, self._spec.schedule, range(turn.start.position, turn.end.position)
        task, clock = self._stages[schedule.stage(turn.start.position)], Stopwatch()
        start = partial(self._round, task, turn.start, clock)
        first = start([_Draw(n, schedule.row(n), schedule.seed(n), self._state_chain.next()) for n in positions])
        # Every group that might be drawn takes its turn with the states now, ahead of any later batch.
        spares = [{n: self._state_chain.next() for n in positions} for _ in range(spec.resample)]
        last = self._state_chain.next()

        async def draw() -> DrawnBatch:
            rounds = [await first]
            for number, state_slots in enumerate(spares):
                flat = [scored.group.position for scored in rounds[-1] if is_flat(scored, task.rewards, spec.trl)]
                draws = [_Draw(n, *schedule.redraw(n, number), state_slots.pop(n)) for n in flat]
                for unused in state_slots.values():
                    _skip(unused, but=())
                rounds.append(await start(draws))
            _skip(last, but=())
            return DrawnBatch(rounds, task.rewards, spec.trl, await last.states_after(), clock.seconds)

        return self._tasks.create_task(draw())

    def evaluation(self, cursor: TrainingPosition, states: States) -> asyncio.Task[ScoredBatch]:
        """The seeds are the same at every step. Every group gets `states`, and what it makes of them is dropped."""
        spec, task = self._spec, self._held_out
        draws = [
            _Draw(n, n, spec.schedule.seed(n, evaluation=True), RewardStateChain(task.rewards, states).next())
            for n in range(len(task.prompts))
        ]
        groups = self._round(task, cursor, Stopwatch(), draws)

        async def collect() -> ScoredBatch:
            return ScoredBatch(await groups, task.rewards, spec.trl, states)

        return self._tasks.create_task(collect())

    def _round(
        self, task: _Task, cursor: TrainingPosition, clock: Stopwatch, draws: Sequence[_Draw]
    ) -> asyncio.Task[list[ScoredGroup]]:
        spec, schedule = self._spec, self._spec.schedule
        state = TrainerState(cursor.step, schedule.max_steps, schedule.epoch(cursor.position), schedule.epochs)
        prompts = [task.prompts[draw.row] for draw in draws]
        requests = [Request(draw.position, p.ids, draw.seed) for draw, p in zip(draws, prompts, strict=True)]
        sampling = spec.sampling if task.training else spec.eval_sampling
        groups = self._generators.generate(requests, sampling)
        parts = parts_for(task.rewards, len(draws), spec.completions_per_step // sampling.count)

        async def score(
            prompt: PromptRow, coming: Awaitable[Group], draw: _Draw, part: BatchPart | None
        ) -> ScoredGroup:
            _skip(draw.state_slot, but=task.rewards)
            with clock.timing("generation"):
                group = await coming
            # A group that waits for the rest of its batch is waiting for generation.
            is_early = part and not all(each.done() for each in groups)
            with nullcontext() if is_early else clock.timing("scoring"):
                ids = [completion.ids for completion in group.completions]
                completions = [self._reader.content(prompt.prompt, each) for each in ids]
                text = self._reader.decode(prompt.ids)
                call = RewardRequest(
                    *(prompt.where, prompt.content, prompt.columns, completions, ids, state, text),
                    finish_reasons=[completion.finish_reason for completion in group.completions],
                    evaluation=not task.training,
                    part=part,
                    run=spec.policy.run,
                )
                return ScoredGroup(group, call, await task.pool.score(call, draw.state_slot, task.training))

        async def score_all() -> list[ScoredGroup]:
            return await asyncio.gather(*map(score, prompts, groups, draws, parts))

        return self._tasks.create_task(score_all())


def _skip(state_slot: RewardStateSlot, but: Sequence[RewardConfig]) -> None:
    """Pass on, unchanged, the states of the rewards that do not score this group."""

    def pass_on(after: asyncio.Future[bytes | None], before: asyncio.Future[bytes | None]) -> None:
        after.set_result(before.result())

    for name in state_slot.before.keys() - {reward.name for reward in but}:
        state_slot.before[name].add_done_callback(partial(pass_on, state_slot.after[name]))
