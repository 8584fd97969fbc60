"""The reward pool: conditions, state, retries, and the search for the completion at fault."""

import asyncio
import copy
import logging
import sys
from collections import Counter
from collections.abc import Awaitable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from ray import cloudpickle

from actors.placement import Placement
from actors.scoring.actor import Inconclusive, Setup
from actors.scoring.built_ins import as_scored, weighting
from actors.scoring.calls import Call, Failure, Result, Score
from actors.scoring.code import Code
from actors.scoring.config import RewardConfig, RewardPoolConfig
from actors.scoring.crew import Crew
from actors.scoring.in_script import InScript
from actors.scoring.modifiers import clipped, passes, weighted, with_skipped
from actors.scoring.script_calls import AskScript, ScriptCalls, needs_workers
from actors.scoring.states import Baton, Relay
from actors.scoring.worker import Lost
from actors.supplies import Supplies

log = logging.getLogger("grpo")

_FAILURES_LOGGED = 20  # for each reward; after that, every hundredth


@dataclass(frozen=True)
class _Modified:
    result: Result
    as_condition: list[Score]  # before `clip`; what this reward skipped has not passed it


class RewardPool:
    """`placement` is for the workers that always run. Without `config` there are no others."""

    def __init__(
        self,
        rewards: Sequence[RewardConfig],
        search_path: Sequence[str],
        placement: Placement,
        config: RewardPoolConfig | None = None,
        servers: Mapping[str, Any] | None = None,
        supplies: Supplies | None = None,
        code: Code | None = None,
        ask_script: AskScript | None = None,
    ) -> None:
        self._take_on(rewards)
        self._loaded = {reward.name: (index, reward) for index, reward in enumerate(self._scored)}  # in the workers
        config = config or RewardPoolConfig(min_workers=placement.count, max_workers=placement.count)
        path = [*search_path, *filter(None, sys.path)]
        setup = Setup(cloudpickle.dumps(self._scored), path, supplies or Supplies(), code or Code(), servers or {})
        self._crew = Crew(self._scored, setup, config, placement) if needs_workers(rewards) else None
        self._script = ScriptCalls(ask_script) if ask_script else None

    def view(self, rewards: Sequence[RewardConfig]) -> Self:
        """The same workers, for some of the same rewards by name. `fn`, `stateful` and `timeout_s` stay."""
        view = copy.copy(self)
        view._take_on(rewards)
        return view

    @property
    def size(self) -> int:
        return self._crew.size if self._crew else 0

    async def started(self) -> None:
        if self._crew:
            await self._crew.assembled()

    async def score(self, call: Call, baton: Baton | None = None, training: bool = False) -> list[Result]:
        """Every reward's scores for one group, in the order of the config."""
        baton = baton or Relay(self._rewards, {}).next()
        tasks: dict[str | None, asyncio.Task[_Modified]] = {}
        for index, reward in enumerate(self._rewards):
            if not (training and reward.eval_only):
                tasks[reward.name] = asyncio.create_task(self._modified(index, call, baton, tasks))
        return [modified.result for modified in await _all(list(tasks.values()))]

    def close(self) -> None:
        if self._crew:
            self._crew.close()

    def _take_on(self, rewards: Sequence[RewardConfig]) -> None:
        self._rewards, self._scored = rewards, [as_scored(reward) for reward in rewards]
        self._rules = [weighting(reward) for reward in rewards]
        self._failures: Counter[str | None] = Counter()
        self._warned: set[str | None] = set()

    async def _modified(
        self, index: int, call: Call, baton: Baton, others: Mapping[Any, Awaitable[_Modified]]
    ) -> _Modified:
        reward, name, rule = self._rewards[index], str(self._rewards[index].name), self._rules[index]
        conditions = (await others[reward.only_if]).as_condition if reward.only_if else []
        if conditions:
            call = call.only(*(number for number, condition in enumerate(conditions) if passes(condition)))
        if self._scored[index].stateful:
            call = replace(call, reward_state=await asyncio.shield(baton.before[name]))
        result = await self._score(index, call) if call.completions else Result.of([])
        if name in baton.before:
            state = await asyncio.shield(baton.before[name])
            result = weighted(result, name, rule, state) if rule else result
            baton.after[name].set_result(result.reward_state or state)  # a failed call changes nothing
        if not conditions:
            return _Modified(clipped(result, reward), result.scores)
        self._point_out_a_missing_floor(reward, result)
        own = iter(result.scores)
        as_condition = [next(own) if passes(condition) else condition for condition in conditions]
        return _Modified(with_skipped(clipped(result, reward), conditions, reward), as_condition)

    def _point_out_a_missing_floor(self, reward: RewardConfig, result: Result) -> None:
        goes_negative = any(isinstance(score, float) and score < 0 for score in result.scores)
        if (
            goes_negative
            and reward.weight > 0
            and (reward.clip or [None])[0] is None
            and reward.name not in self._warned
        ):
            self._warned.add(reward.name)
            log.warning("Reward %r has only_if and negative scores. Give its lowest score in clip.", reward.name)

    async def _score(self, index: int, call: Call) -> Result:
        reward, count = self._scored[index], len(call.completions)
        index, loaded = self._loaded[reward.name]
        if reward.args is not loaded.args and cloudpickle.dumps(reward.args) != cloudpickle.dumps(loaded.args):
            call = replace(call, args=reward.args)
        outcome, alone = await self._attempt(index, call, alone=False)
        if isinstance(outcome, Result):
            result = outcome
        elif count == 1 or reward.groupwise or reward.stateful or await self._says_it_is_groupwise(index):
            result = Result.of([outcome] * count)
        else:
            singly = await _all([asyncio.create_task(self._attempt(index, call.only(i), alone)) for i in range(count)])
            result = Result.joined([each if isinstance(each, Result) else Result.of([each]) for each, _ in singly])
            if not any(isinstance(score, Failure) for score in result.scores):
                self._log_failure(reward, f"a whole group for {call.where}, though on none singly", outcome)
        for number, score in enumerate(result.scores):
            if isinstance(score, Failure) and not score.stops_the_run:
                self._log_failure(reward, call.row(number).where, score)
        return result

    async def _says_it_is_groupwise(self, index: int) -> bool:
        return self._crew is not None and (await self._crew.loaded()).groupwise[index]

    async def _attempt(self, index: int, call: Call, alone: bool) -> tuple[Result | Failure, bool]:
        """Also says whether the call has had to run alone, in which case its parts must too."""
        _, reward = list(self._loaded.values())[index]
        if self._script and isinstance(reward.fn, InScript):
            return await self._script.call(str(reward.name), call), False
        assert self._crew
        outcome = await self._crew.call(index, call, alone)
        if isinstance(outcome, Lost | Inconclusive):
            outcome, alone = await self._crew.call(index, call, alone=True), True
        return (outcome if isinstance(outcome, Result | Failure) else Failure(outcome.cause)), alone

    def _log_failure(self, reward: RewardConfig, what: str, failure: Failure) -> None:
        self._failures[reward.name] += 1
        count = self._failures[reward.name]
        if count <= _FAILURES_LOGGED or count % 100 == 0:
            more = f" That makes {count}; from here, every hundredth is shown." if count >= _FAILURES_LOGGED else ""
            log.warning("Reward %r failed on %s: %s.%s", reward.name, what, failure.cause, more)


async def _all(tasks: list[asyncio.Task[Any]]) -> list[Any]:
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
