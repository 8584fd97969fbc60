"""Streaming groups from the generators to the reward pool.

A group is scored the moment its last completion ends. Its prompt, its seed and its place among the stateful rewards
follow from its position alone, so the result does not depend on the order in which groups arrive.
"""

import asyncio
import itertools
import logging
from collections import deque
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

from actors.environments.calls import Environments
from actors.generation.router import GeneratorRouter
from actors.runtime.stopwatch import Stopwatch
from actors.scoring.calls import RewardRequest, TrainerState
from actors.scoring.config import RewardConfig
from actors.scoring.pool import RewardPool
from actors.scoring.script_calls import parts_for
from actors.scoring.states import RewardStateChain, RewardStateSlot, States
from actors.types import Group, Request
from pipeline.inputs.prompt_sets import Prompts
from pipeline.inputs.schedule import BatchPlan, TrainingPosition
from pipeline.inputs.stages import only_in_stages
from pipeline.rollout.batch import ScoredBatch, ScoredGroup, ScoredRounds, is_flat
from pipeline.rollout.episodes import Episodes
from pipeline.rollout.spec import RunSpec

log = logging.getLogger("grpo")


@dataclass(frozen=True)
class _Task:
    """A set of prompts, and the rewards that score their completions."""

    prompts: Prompts
    rewards: list[RewardConfig]
    pool: RewardPool
    is_training: bool


@dataclass(frozen=True)
class _Draw:
    """One group to sample."""

    position: int
    row: int
    seed: int
    state_slot: RewardStateSlot


class Rollouts:
    """Work starts as soon as it is asked for, with the weights that the generators serve at that moment."""

    def __init__(
        self,
        spec: RunSpec,
        generators: GeneratorRouter,
        pool: RewardPool,
        environments: Environments | None,
        tasks: asyncio.TaskGroup,
    ) -> None:
        self.no_generator_left = generators.none_left
        self._spec = spec
        self._generators = generators
        self._episodes = Episodes(spec, generators, environments, tasks)
        self._tasks = tasks
        self._unstarted = deque(spec.schedule.batches(spec.start.cursor))
        self._started: deque[asyncio.Task[ScoredRounds]] = deque()
        self._warned: set[str] = set()
        prepared, rewards = spec.prepared, spec.reward_spec.rewards
        self._state_chain = RewardStateChain(rewards, spec.start.reward_states)
        self._extra_rounds = prepared.config.rollout.resample

        def task(prompts: Prompts, rewards: list[RewardConfig], is_training: bool) -> _Task:
            rewards = [reward for reward in rewards if not (is_training and reward.eval_only)]
            return _Task(prompts, rewards, pool.view(rewards) if prepared.stages else pool, is_training)

        evaluated = [reward for reward in rewards if reward.name not in only_in_stages(prepared.config)]
        self._held_out = task(prepared.held_out, evaluated, is_training=False)
        self._stages = [task(stage.train, stage.rewards(rewards), is_training=True) for stage in prepared.stages]
        self._stages = self._stages or [task(prepared.train, rewards, is_training=True)]

    def start_ahead(self, version: int) -> None:
        """Start every batch for which this version of the weights is fresh enough."""
        while self._unstarted and self._oldest_version(self._unstarted[0]) <= version:
            self._started.append(self._start_batch(self._unstarted.popleft()))

    def prompts_needed(self, version: int) -> int:
        """How many prompts the batches that `start_ahead` would start reach to."""
        fresh = itertools.takewhile(lambda plan: self._oldest_version(plan) <= version, self._unstarted)
        return max((plan.end.position for plan in fresh), default=0)

    def next_scored(self) -> asyncio.Task[ScoredRounds]:
        """The oldest batch that has been started."""
        return self._started.popleft()

    def resampling(self) -> list[asyncio.Task[ScoredRounds]]:
        """The started batches that may still make requests, because they resample their flat groups.

        Where weights change under running requests, timing decides a round's weights anyway, so none is waited for.
        """
        return list(self._started) if self._extra_rounds and not self._generators.updates_in_place else []

    def evaluation(self, cursor: TrainingPosition, states: States) -> asyncio.Task[ScoredBatch]:
        """The seeds are the same at every step. Every group gets `states`, and its changes to them are dropped."""
        task, schedule = self._held_out, self._spec.schedule
        draws = [
            _Draw(row, row, schedule.seed(row, evaluation=True), RewardStateChain(task.rewards, states).next())
            for row in schedule.samples.get(cursor.version, range(len(task.prompts)))
        ]
        groups = self._start_round(task, cursor, cursor.version, Stopwatch(), draws)

        async def collect() -> ScoredBatch:
            return ScoredBatch(await groups, task.rewards, self._spec.trl, states)

        return self._tasks.create_task(collect())

    def _oldest_version(self, plan: BatchPlan) -> int:
        return self._spec.schedule.oldest_version(plan, self._spec.plan.max_staleness)

    def _start_batch(self, plan: BatchPlan) -> asyncio.Task[ScoredRounds]:
        schedule, clock = self._spec.schedule, Stopwatch()
        task = self._stages[schedule.stage(plan.start.position)]
        positions = range(plan.start.position, plan.end.position)
        start_round = partial(self._start_round, task, plan.start, self._oldest_version(plan), clock)
        first = start_round([_Draw(n, schedule.row(n), schedule.seed(n), self._state_chain.next()) for n in positions])
        # Every group that might be resampled takes its place in the chain of states now, ahead of any later batch.
        spare_slots = [{n: self._state_chain.next() for n in positions} for _ in range(self._extra_rounds)]
        last_slot = self._state_chain.next()

        async def all_rounds() -> ScoredRounds:
            rounds = [await first]
            for number, slots in enumerate(spare_slots):
                flat = [scored.group.id for scored in rounds[-1] if is_flat(scored, task.rewards, self._spec.trl)]
                draws = [_Draw(n, *schedule.redraw(n, number), slots.pop(n)) for n in flat]
                for unused in slots.values():
                    _pass_states_on(unused)
                rounds.append(await start_round(draws))
            _pass_states_on(last_slot)
            return ScoredRounds(rounds, task.rewards, await last_slot.states_after(), clock.take())

        return self._tasks.create_task(all_rounds())

    def _start_round(
        self, task: _Task, cursor: TrainingPosition, oldest_version: int, clock: Stopwatch, draws: Sequence[_Draw]
    ) -> asyncio.Task[list[ScoredGroup]]:
        prepared, schedule = self._spec.prepared, self._spec.schedule
        epoch, batch_size = schedule.epoch(cursor.position), prepared.config.completions_per_step
        state = TrainerState(cursor.step, schedule.max_steps, epoch, schedule.epochs, batch_size)
        sampling = prepared.sampling if task.is_training else prepared.eval_sampling
        rows = [task.prompts[draw.row] for draw in draws]
        requests = [
            Request(draw.position, row.prompt, sampling, draw.seed, oldest_version, takes_updates=task.is_training)
            for draw, row in zip(draws, rows, strict=True)
        ]
        groups = self._episodes.start(requests, rows, clock)
        parts = parts_for(task.rewards, len(draws), prepared.config.completions_per_step // sampling.count)

        async def score(index: int, group: Group, slot: RewardStateSlot) -> ScoredGroup:
            row, part = rows[index], parts[index]
            for warning in sorted(set(group.warnings) - self._warned):
                log.warning("%s", warning)
            self._warned.update(group.warnings)
            # A script's reward takes the whole batch, and waiting for the batch's other groups is not scoring.
            is_early = part and not all(other.sampled.done() for other in groups)
            with nullcontext() if is_early else clock.timing("scoring"):
                request = RewardRequest(
                    row.where,
                    row.content,
                    row.columns,
                    list(group.contents),
                    [completion.ids for completion in group.completions],
                    state,
                    group.prompt_text,
                    finish_reasons=[completion.finish_reason for completion in group.completions],
                    evaluation=not task.is_training,
                    part=part,
                    run=self._spec.start.policy.run,
                )
                request = groups[index].for_rewards(request)
                results = await task.pool.score(request, slot, task.is_training)
                return ScoredGroup(group, request.without_environments(), results, row.set_name)

        async def play_and_score(index: int) -> ScoredGroup:
            slot = draws[index].state_slot
            _pass_states_on(slot, scored_by=task.rewards)
            with clock.timing("generation"):
                group: Group | None = await groups[index].sampled
            while group:
                scored = await score(index, group, slot)
                # A reward fails if an instance is lost while it reads it, which another episode's tool may cause.
                group = await groups[index].replay_lost() if scored.has_failures else None
                slot = slot.again()
            groups[index].close()
            return scored

        async def score_all() -> list[ScoredGroup]:
            return await asyncio.gather(*map(play_and_score, range(len(draws))))

        return self._tasks.create_task(score_all())


def _pass_states_on(slot: RewardStateSlot, scored_by: Sequence[RewardConfig] = ()) -> None:
    """Hand the next group, unchanged, the states of the rewards that do not score this group."""

    def pass_on(after: asyncio.Future[bytes | None], before: asyncio.Future[bytes | None]) -> None:
        after.set_result(before.result())

    for name in slot.before.keys() - {reward.name for reward in scored_by}:
        slot.before[name].add_done_callback(partial(pass_on, slot.after[name]))
