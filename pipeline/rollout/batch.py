"""Scored groups, and what is made of them: the learner's samples, metrics and records."""

import copy
import hashlib
import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from actors.masking import masked
from actors.scoring.built_ins import gold_column
from actors.scoring.calls import Failure, RewardRequest, RewardResult
from actors.scoring.config import RewardConfig, trained_on, worst_score
from actors.scoring.states import States
from actors.types import Completion, Group, Metrics, Sample
from pipeline.config.schema import TrlConfig
from pipeline.rollout.advantages import Mask, advantages, bounded, ranked_last, spread, totals
from pipeline.text import shortened

# Unscaled advantages can overflow the learner's float32. Shrinking a whole batch keeps its gradient's direction.
_LARGEST_ADVANTAGE = 1e9
_COUNTS = ("judges/", "reward_failures/", "tools/failed_episodes")  # metrics that are sums, not means
_MAX_GOLD_CHARACTERS = 4000  # every completion's record repeats it


@dataclass(frozen=True)
class ScoredGroup:
    group: Group
    call: RewardRequest
    results: list[RewardResult]  # one for each reward
    set_name: str = ""  # if the data is a list of sets

    @property
    def has_failures(self) -> bool:
        return any(isinstance(score, Failure) for result in self.results for score in result.scores)


@dataclass(frozen=True)
class ScoredRounds:
    """The groups of one training batch. With `rollout.resample`, later rounds redraw the flat groups."""

    rounds: Sequence[Sequence[ScoredGroup]]  # a run that resamples has more than one, even if they are empty
    rewards: Sequence[RewardConfig]
    reward_states: States  # after the last group
    seconds: Mapping[str, float]  # in which some group was being sampled, or scored


class ScoredBatch:
    """Groups with their total rewards and advantages.

    A failure that a completion's own text caused ranks it last in its group. Any other failure leaves it out.
    """

    def __init__(
        self,
        groups: Sequence[ScoredGroup],
        rewards: Sequence[RewardConfig],
        trl: TrlConfig,
        reward_states: States | None = None,
    ) -> None:
        self.groups, self.rewards, self._trl = groups, rewards, trl
        self.reward_states = reward_states or {}  # after the last group
        self._names = [str(reward.name) for reward in rewards]
        cells = [list(zip(*(result.scores for result in scored.results), strict=True)) for scored in groups]
        self._cells = np.array(cells, dtype=object)  # (groups, completions, rewards)
        self._failed = np.vectorize(lambda cell: isinstance(cell, Failure))(self._cells)
        self._skipped = np.zeros_like(self._failed)
        for index, scored in enumerate(groups):
            for column, result in enumerate(scored.results):
                self._skipped[index, list(result.skipped), column] = True
        self._scores = np.where(self._failed, np.nan, self._cells).astype(float)

        self.trained_on = trained_on(rewards)
        counted = [reward.name in self.trained_on for reward in rewards]
        if groups[0].call.evaluation:  # every prompt counts there, so a missing score is the worst
            self._give_the_worst(self._failed | self._skipped)
            self._has_failed = self._by_text = np.zeros(self._failed.shape[:2], dtype=bool)
        else:  # A group that is skipped whole has no score of its own to stay below.
            self._give_the_worst(self._skipped.all(axis=1, keepdims=True) & ~np.isnan(self._scores))
            by_text = np.vectorize(lambda cell: isinstance(cell, Failure) and cell.by_text)(self._cells)
            self._has_failed, self._by_text = (each[..., counted].any(axis=-1) for each in (self._failed, by_text))

        summed = [bool(reward.weight) and not reward.eval_only for reward in rewards]
        scores, weights = self._scores[..., summed], np.array([reward.weight for reward in rewards])[summed]
        self._totals = ranked_last(totals(scores, self._has_failed, weights), self._by_text, weights)
        self._advantages = advantages(
            scores, self._has_failed, self._by_text, weights, trl.scale_rewards, trl.multi_objective_aggregation
        )

    @property
    def has_failures(self) -> bool:
        """Whether a reward that is trained on has failed."""
        return bool(self._has_failed.any())

    def samples(self) -> list[Sample]:
        """The rows for the learners. A completion that is left out is not in the loss's denominator either."""
        samples, left_out = [], (self._has_failed & ~self._by_text).tolist()
        advantage = (self._advantages / max(1.0, np.abs(self._advantages).max() / _LARGEST_ADVANTAGE)).tolist()
        for index, scored in enumerate(self.groups):
            for number, completion in enumerate(scored.group.completions):
                if left_out[index][number]:
                    continue
                if self._trl.mask_truncated_completions and completion.finish_reason == "length":
                    completion = replace(completion, loss_mask=bytearray(len(completion.ids)))
                samples.append(Sample(completion, advantage[index][number]))
        return samples

    def failures(self) -> dict[str, list[Failure]]:
        return {name: list(self._cells[..., i][self._failed[..., i]]) for i, name in enumerate(self._names)}

    @property
    def size(self) -> int:
        return self._totals.size

    def by_set(self) -> dict[str, "ScoredBatch"]:
        """The groups of each named set, with the scores that they have in the whole batch."""
        sets = {}
        for name in dict.fromkeys(scored.set_name for scored in self.groups if scored.set_name):
            rows = [index for index, scored in enumerate(self.groups) if scored.set_name == name]
            sets[name] = part = copy.copy(self)
            part.groups = [self.groups[index] for index in rows]
            vars(part).update({key: array[rows] for key, array in vars(self).items() if isinstance(array, np.ndarray)})
        return sets

    def metrics(self) -> Metrics:
        """An evaluation also has each set's metrics, under the set's name."""
        sets = self.by_set() if self.groups[0].call.evaluation else {}
        by_set = {f"{name}/{key}": value for name, part in sets.items() for key, value in part._metrics().items()}
        return self._metrics() | by_set

    def _metrics(self) -> Metrics:
        completions = [completion for scored in self.groups for completion in scored.group.completions]
        logged = defaultdict(list)
        for name, value in (pair for scored in self.groups for result in scored.results for pair in result.metrics):
            logged[name].append(value)
        metrics = {"reward": _mean(self._totals.flat)}
        if self._totals.shape[1] > 1:
            spreads = spread(self._totals, axis=1)[(~np.isnan(self._totals)).sum(axis=1) > 1, 0]
            metrics |= {"reward_std": _mean(spreads), "frac_reward_zero_std": _mean(spreads == 0)}
        metrics |= {f"rewards/{name}": _mean(bounded(self._scores[..., i]).flat) for i, name in enumerate(self._names)}
        metrics |= {f"reward_failures/{name}": len(failures) for name, failures in self.failures().items()}
        for scored in self.groups:
            for reward, result in zip(self._names, scored.results, strict=True):
                for name, count in result.counts:
                    key = f"judges/{reward}/{name}"
                    metrics[key] = (metrics.get(key) or 0) + count
        metrics["completions/mean_length"] = _mean(completion.loss_tokens for completion in completions)
        metrics["completions/clipped_ratio"] = _mean(c.finish_reason == "length" for c in completions)
        metrics |= _tool_metrics(completions)
        return metrics | {f"logged/{name}": _mean(values) for name, values in logged.items()}

    def records(self) -> Iterator[dict[str, Any]]:
        """A line of `completions/` for each completion."""
        columns = (self._cells.tolist(), self._scores.tolist(), self._totals.tolist(), self._advantages.tolist())
        column = gold_column(self.rewards, self.groups[0].call.columns)
        for scored, *of_group in zip(self.groups, *columns, strict=True):
            gold = _gold_text(scored.call.columns.get(column)) if column else None
            for number, (row, scores, total, advantage) in enumerate(zip(*of_group, strict=True)):
                completion, cells = scored.group.completions[number], dict(zip(self._names, row, strict=True))
                results = dict(zip(self._names, scored.results, strict=True))
                yield {
                    "position": scored.group.id,
                    "row": scored.call.where,
                    **({"set": scored.set_name} if scored.set_name else {}),
                    "version": completion.last_version,
                    **_prompt_fields(scored.call, number),
                    "completion": scored.call.completions[number],
                    "gold": gold,
                    "tokens": completion.loss_tokens,
                    "finish_reason": completion.finish_reason,
                    "reward": _or_none(total),
                    "advantage": advantage,
                    "rewards": dict(zip(self._names, map(_or_none, scores), strict=True)),
                    "failures": {name: cell.cause for name, cell in cells.items() if isinstance(cell, Failure)},
                    "skipped": [name for name, result in results.items() if number in result.skipped],
                    "extra": {key: text for result in scored.results for key, text in result.extras[number].items()},
                }

    def _give_the_worst(self, where: Mask) -> None:
        for column, reward in enumerate(self.rewards):
            if where[..., column].any():
                scores = self._scores[..., column]
                worst = worst_score(reward, scores[~np.isnan(scores)].tolist())
                self._scores[..., column] = np.where(where[..., column], worst, scores)


def _tool_metrics(completions: Sequence[Completion]) -> Metrics:
    """The first two are TRL's: calls per episode, and the share of calls that gave an error."""
    uses = [completion.tool_use for completion in completions if completion.tool_use]
    if not uses:
        return {}
    calls, reasons = sum(use.calls for use in uses), [completion.finish_reason for completion in completions]
    return {
        "tools/call_frequency": calls / len(uses),
        "tools/failure_frequency": sum(use.errors for use in uses) / max(calls, 1),
        "tools/over_budget_ratio": reasons.count("tool_budget") / len(uses),
        "tools/failed_episodes": reasons.count("failed"),
    }


def _prompt_fields(call: RewardRequest, number: int) -> dict[str, Any]:
    """An environment may write another prompt each time, so then a hash of the row tells which task it was."""
    prompt = call.row_with_prompt(number).prompt if call.rows else call.prompt
    if prompt is call.prompt:
        return {"prompt": prompt}
    row = json.dumps([call.prompt, sorted(call.columns.items())], default=str)
    return {"prompt": prompt, "task": hashlib.blake2b(row.encode(), digest_size=8).hexdigest()}


def _gold_text(value: object) -> str | None:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    text = json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, list | dict) else str(value)
    return shortened(masked(text), _MAX_GOLD_CHARACTERS)


def _or_none(value: float) -> float | None:
    return None if math.isnan(value) else value


def _mean(values: Iterable[Any]) -> float | None:
    known = [float(value) for value in values if math.isfinite(value)]
    return sum(known) / len(known) if known else None


def is_flat(group: ScoredGroup, rewards: Sequence[RewardConfig], trl: TrlConfig) -> bool:
    """Whether all its advantages are 0. A group with failures is not flat, or resampling would hide them."""
    alone = ScoredBatch([group], rewards, trl)
    return not alone.has_failures and not any(sample.advantage for sample in alone.samples())


def with_advantages(scored: ScoredRounds, trl: TrlConfig) -> "TrainingBatch":
    """The first round, in which each flat group is replaced by a later one at its position that is not flat."""
    first, *later = scored.rounds
    better = {group.group.id: group for groups in later for group in groups if not is_flat(group, scored.rewards, trl)}
    return TrainingBatch([better.get(group.group.id, group) for group in first], scored, len(better), trl)


class TrainingBatch(ScoredBatch):
    """The groups that are trained on, with the cost of all that were sampled for them."""

    def __init__(self, groups: Sequence[ScoredGroup], scored: ScoredRounds, replaced: int, trl: TrlConfig) -> None:
        super().__init__(groups, scored.rewards, trl, scored.reward_states)
        first = scored.rounds[0]
        sampled = [group for groups in scored.rounds for group in groups]
        self.seconds = scored.seconds
        self.tokens = sum(completion.loss_tokens for each in sampled for completion in each.group.completions)
        self.generator_seconds = sum(each.group.busy_s for each in sampled)  # summed over all generators
        self._resampling: Metrics = {}
        self._first_and_all = []
        if len(sampled) > len(first):
            self._first_and_all = [ScoredBatch(first, self.rewards, trl), ScoredBatch(sampled, self.rewards, trl)]
        if len(scored.rounds) > 1:
            self._resampling = {
                "resample/groups": len(sampled) - len(first),
                "resample/replaced": replaced,
                "resample/frac_zero_std": super().metrics()["frac_reward_zero_std"],
            }

    def metrics(self) -> Metrics:
        """Means are the first round's, which no filter has touched. Counts cover every round."""
        if not self._first_and_all:
            return super().metrics() | self._resampling
        first, everything = (batch.metrics() for batch in self._first_and_all)
        return first | {key: n for key, n in everything.items() if key.startswith(_COUNTS)} | self._resampling
