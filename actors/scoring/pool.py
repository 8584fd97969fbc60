"""The reward pool, which runs every reward on a group and applies `only_if`, `clip`, adaptive weights and state."""

import asyncio
import copy
import json
import statistics
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from ray import cloudpickle

from actors.runtime.driver_files import DriverFiles
from actors.runtime.placement import Placement
from actors.runtime.repeated_warnings import warn_of_occurrence
from actors.scoring.actor import WorkerSetup
from actors.scoring.built_ins import as_scored, for_evaluation, weighting
from actors.scoring.calls import Failure, Outcome, RewardRequest, RewardResult, Score, passes
from actors.scoring.config import RewardConfig, RewardPoolConfig, trained_on, worst_score
from actors.scoring.loading import CodeSnapshot, InScript
from actors.scoring.script_calls import AskScript, ScriptCalls, needs_workers
from actors.scoring.search import FailureSearch, all_of, is_unexplained
from actors.scoring.states import RewardStateChain, RewardStateSlot
from actors.scoring.workers import RewardWorkers

_EVALUATION_PAUSES_S = (1, 5)  # before each retry, so that a short outage can pass


@dataclass(frozen=True)
class _Modified:
    """A reward's final result, and the scores that another reward's `only_if` reads."""

    result: RewardResult
    as_condition: list[Score]  # before `clip`; a completion that this reward skipped does not pass


_Tasks = dict[str | None, asyncio.Task[_Modified]]  # by reward name


class RewardPool:
    """Scores groups on a pool of workers. `placement` describes the workers that always run."""

    def __init__(
        self,
        rewards: Sequence[RewardConfig],
        search_path: Sequence[str],
        placement: Placement,
        config: RewardPoolConfig,
        servers: Mapping[str, Any] | None = None,
        driver_files: DriverFiles | None = None,
        code: CodeSnapshot | None = None,
        ask_script: AskScript | None = None,
    ) -> None:
        self._set_rewards(rewards)
        # The workers' own list, which stays the same in every view.
        self._loaded = {reward.name: (index, reward) for index, reward in enumerate(self._scored)}
        path = [*search_path, *filter(None, sys.path)]
        setup = WorkerSetup(
            cloudpickle.dumps(self._scored), path, driver_files or DriverFiles(), code or CodeSnapshot(), servers or {}
        )
        self._workers = RewardWorkers(self._scored, setup, config, placement) if needs_workers(rewards) else None
        self._script = ScriptCalls(ask_script) if ask_script else None

    def view(self, rewards: Sequence[RewardConfig]) -> Self:
        """A pool that shares these workers, for rewards with the same names, `fn`, `stateful` and `timeout_s`."""
        view = copy.copy(self)
        view._set_rewards(rewards)
        return view

    @property
    def size(self) -> int:
        return self._workers.size if self._workers else 0

    async def placed(self) -> None:
        if self._workers:
            await self._workers.placed()

    async def started(self) -> None:
        if self._workers:
            await self._workers.started()

    async def score(
        self, call: RewardRequest, slot: RewardStateSlot | None = None, training: bool = False, ranked: bool = True
    ) -> list[RewardResult]:
        """Every reward's scores for one group, in the order of the config.

        If the completions will not be `ranked`, no call is spent on finding out whether their text causes a NaN.
        """
        if any(episode.failure for episode in call.episodes):
            return await self._without_failed_episodes(call, slot, training, ranked)
        slot = slot or RewardStateChain(self._rewards, {}).next()
        tasks: _Tasks = {}
        for index, reward in enumerate(self._rewards):
            if not (training and reward.eval_only):
                tasks[reward.name] = asyncio.create_task(self._modified(index, call, slot, tasks, ranked))
        return [modified.result for modified in await all_of(list(tasks.values()))]

    def close(self) -> None:
        if self._workers:
            self._workers.close()

    def _set_rewards(self, rewards: Sequence[RewardConfig]) -> None:
        self._rewards, self._scored = rewards, [as_scored(reward) for reward in rewards]
        self._rules = [weighting(reward) for reward in rewards]
        self._trained_on = trained_on(rewards)
        self._failures: Counter[str | None] = Counter()

    async def _without_failed_episodes(
        self, call: RewardRequest, slot: RewardStateSlot | None, training: bool, ranked: bool
    ) -> list[RewardResult]:
        """Score the other completions. A failed episode counts as a failure of every reward."""
        for reward in self._scored:
            if self._script and call.part and isinstance(reward.fn, InScript):
                await self._script.leave_out(str(reward.name), call.part)
        failures = [episode.failure for episode in call.episodes]
        played = [number for number, failure in enumerate(failures) if not failure]
        results = await self.score(call.only(*played), slot, training, ranked)
        return [result.spread(played, failures) for result in results]

    async def _modified(
        self, index: int, call: RewardRequest, slot: RewardStateSlot, others: _Tasks, ranked: bool
    ) -> _Modified:
        """Run one reward on the completions that pass its `only_if`, then apply its weighting and its `clip`."""
        reward, rule = self._rewards[index], self._rules[index]
        name = str(reward.name)
        conditions = (await others[reward.only_if]).as_condition if reward.only_if else []
        if conditions:
            call = call.only(*(number for number, condition in enumerate(conditions) if passes(condition)))
        if self._scored[index].stateful:
            call = replace(call, reward_state=await asyncio.shield(slot.before[name]))
        result = await self._score(index, call, ranked) if call.completions else RewardResult.of([])
        if name in slot.before:
            state = await asyncio.shield(slot.before[name])
            result = _weighted(result, name, rule, state, call.evaluation) if rule else result
            slot.after[name].set_result(result.reward_state or state)  # a failed call changes nothing
        if not conditions:
            return _Modified(_clipped(result, reward), result.scores)
        own = iter(result.scores)
        as_condition = [next(own) if passes(condition) else condition for condition in conditions]
        return _Modified(_with_skipped(_clipped(result, reward), conditions, reward), as_condition)

    async def _score(self, index: int, call: RewardRequest, ranked: bool) -> RewardResult:
        """Get one reward's raw scores. An evaluation needs every score, so it retries after a pause."""
        reward = self._scored[index]
        reward = for_evaluation(reward) if call.evaluation else reward
        index, loaded = self._loaded[reward.name]
        if reward.args is not loaded.args and cloudpickle.dumps(reward.args) != cloudpickle.dumps(loaded.args):
            call = replace(call, args=reward.args)
        send = partial(self._send, reward.name)
        keeps_whole = bool(reward.groupwise or reward.stateful)
        if not keeps_whole and self._workers and not isinstance(loaded.fn, InScript):
            keeps_whole = (await self._workers.loaded()).groupwise[index]  # the function itself may say so
        needs_causes = call.evaluation or (ranked and reward.name in self._trained_on)
        result = await FailureSearch(send, call, keeps_whole).result(needs_causes)
        for pause_s in _EVALUATION_PAUSES_S:
            if call.evaluation and any(map(is_unexplained, result.scores)):
                await asyncio.sleep(pause_s)
                result = _mended(result, await FailureSearch(send, call, keeps_whole).result(needs_causes))
        for number, score in enumerate(result.scores):
            # A failure that stops the run is reported when it does. A reward of weight 0 never stops training.
            if isinstance(score, Failure) and not (score.stops_the_run and (reward.weight or not ranked)):
                self._log_failure(reward, call.row(number).where, score)
        return result

    async def _send(self, name: str | None, call: RewardRequest, alone: bool, deadlines: int) -> Outcome:
        index, loaded = self._loaded[name]
        if self._script and isinstance(loaded.fn, InScript):
            return await self._script.call(str(name), call)
        assert self._workers
        return await self._workers.call(index, call, alone, deadlines)

    def _log_failure(self, reward: RewardConfig, what: str, failure: Failure) -> None:
        self._failures[reward.name] += 1
        warn_of_occurrence(self._failures[reward.name], f"Reward {reward.name!r} failed on {what}: {failure.cause}")


def _mended(earlier: RewardResult, later: RewardResult) -> RewardResult:
    """Take from a retry only the scores that were missing."""
    sources = [later if is_unexplained(score) else earlier for score in earlier.scores]
    return replace(
        earlier,
        scores=[source.scores[number] for number, source in enumerate(sources)],
        extras=[source.extras[number] for number, source in enumerate(sources)],
        metrics=earlier.metrics or later.metrics,
        counts=[*earlier.counts, *later.counts],
    )


def _clipped(result: RewardResult, reward: RewardConfig) -> RewardResult:
    low, high = reward.clip or (None, None)
    result = result if low is None else _mapped(result, lambda score: max(score, low))
    return result if high is None else _mapped(result, lambda score: min(score, high))


def _with_skipped(result: RewardResult, conditions: list[Score], reward: RewardConfig) -> RewardResult:
    """Put back the completions that did not pass. Being skipped is never better than being scored."""
    worst = worst_score(reward, _numbers(result))
    scores: list[Score] = [None if isinstance(condition, Failure) else worst for condition in conditions]
    passed = [number for number, condition in enumerate(conditions) if passes(condition)]
    return replace(result.spread(passed, scores), skipped=frozenset(range(len(conditions))).difference(passed))


def _weighted(result: RewardResult, name: str, rule: Any, state: bytes | None, evaluation: bool) -> RewardResult:
    """Apply and update an adaptive weight. An evaluation is left unweighted, as the worst policy weighs the most."""
    weight = json.loads(state)["weight"] if state else rule.initial
    numbers = _numbers(result)
    logged = [(f"{name}/weight", weight)]
    if numbers:
        logged.append((f"{name}/score", statistics.fmean(numbers)))
    return replace(
        result if evaluation else _mapped(result, lambda score: weight * score),
        metrics=[*result.metrics, *logged],
        reward_state=json.dumps({"weight": rule.after(weight, numbers)}).encode(),
    )


def _numbers(result: RewardResult) -> list[float]:
    return [score for score in result.scores if isinstance(score, float)]


def _mapped(result: RewardResult, change: Callable[[float], float]) -> RewardResult:
    return replace(result, scores=[change(score) if isinstance(score, float) else score for score in result.scores])
