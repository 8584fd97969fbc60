"""The starting model is the same in every trial, so it is evaluated once."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from actors.environments.calls import Environments
from actors.generation.router import GeneratorRouter
from actors.scoring.built_ins import for_evaluation
from actors.scoring.config import RewardConfig
from actors.scoring.pool import RewardPool
from actors.scoring.states import States
from pipeline.inputs.schedule import TrainingPosition
from pipeline.rollout.batch import ScoredBatch, ScoredGroup
from pipeline.rollout.rollouts import Rollouts
from pipeline.rollout.spec import RunSpec
from tune.trials.shared_rewards import OutageCheck


@dataclass
class Baseline:
    """The starting model's scored groups, which the first trial to need them samples."""

    outages: OutageCheck
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    groups: Sequence[ScoredGroup] = ()
    scoring: list[Any] = field(default_factory=list)  # what the groups' scores depend on


class TrialRollouts(Rollouts):
    """Reuses the baseline for step 0, and scores it again only if this trial's rewards differ."""

    def __init__(
        self,
        spec: RunSpec,
        generators: GeneratorRouter,
        pool: RewardPool,
        environments: Environments | None,
        tasks: asyncio.TaskGroup,
        baseline: Baseline,
    ) -> None:
        super().__init__(spec, generators, pool, environments, tasks)
        self._pool, self._baseline = pool, baseline
        self._starting_model: list[asyncio.Task[Any]] = []

    def resampling(self) -> list[asyncio.Task[Any]]:
        """The starting model's requests are made late if another trial has begun them and failed."""
        return [*self._starting_model, *super().resampling()]

    def evaluation(self, cursor: TrainingPosition, states: States) -> asyncio.Task[ScoredBatch]:
        lora = self._spec.plan.learner.lora
        if cursor.step or getattr(lora, "init_lora_weights", True) is False:  # such an adapter changes the model
            return self._tasks.create_task(self._checked(super().evaluation(cursor, states)))
        self._starting_model.append(self._tasks.create_task(self._evaluate_starting_model(cursor, states)))
        return self._starting_model[0]

    async def _checked(self, evaluation: asyncio.Task[ScoredBatch]) -> ScoredBatch:
        batch = await evaluation
        await self._baseline.outages.check_evaluation(batch, self._pool)
        return batch

    async def _evaluate_starting_model(self, cursor: TrainingPosition, states: States) -> ScoredBatch:
        baseline, rewards = self._baseline, self._spec.reward_spec.rewards
        async with baseline.lock:
            if not baseline.groups:
                batch = await self._checked(super().evaluation(cursor, states))
                baseline.groups, baseline.scoring = batch.groups, _scoring(rewards)
                return batch
        if _scoring(rewards) == baseline.scoring:
            results = [[replace(result, counts=[]) for result in scored.results] for scored in baseline.groups]
        elif self._spec.prepared.held_out.has_environment:  # the rewards read instances, which have moved on
            return await self._checked(super().evaluation(cursor, states))
        else:
            results = await asyncio.gather(*(self._pool.score(scored.call) for scored in baseline.groups))
        groups = [replace(scored, results=each) for scored, each in zip(baseline.groups, results, strict=True)]
        return ScoredBatch(groups, rewards, self._spec.trl, states)


def _scoring(rewards: Sequence[RewardConfig]) -> list[Any]:
    return [(r.args, r.clip, r.only_if, r.only_if and r.weight < 0) for r in map(for_evaluation, rewards)]
