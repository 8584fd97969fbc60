"""The number that trials are ranked by."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Literal

from actors.errors import InputError, suggest
from actors.scoring.built_ins import for_evaluation
from actors.scoring.calls import passes
from actors.scoring.config import RewardConfig, worst_score
from pipeline.run_folder.readers import CompletionRecord

log = logging.getLogger("grpo")

_TOTAL = "eval/reward"
_ONE_REWARD = "eval/rewards/"
_LENGTH = "eval/completions/mean_length"
_CUT_OFF = "eval/completions/clipped_ratio"
_OF_ONE_SET = re.compile(r"eval/(?!rewards/|completions/)(.+?)/(reward|rewards/.+|completions/.+)")


@dataclass(frozen=True)
class EvaluationScores:
    """One evaluation by prompt. Missing scores stay open, because their value depends on the other evaluations."""

    known: dict[int, float]  # by prompt: the metric, with 0 in place of each missing score
    missing: dict[str, dict[int, float]]  # by reward and prompt: the share of completions that failed or were skipped
    extremes: dict[str, tuple[float, float]]  # by reward: its lowest and its highest score
    unasked: tuple[int, ...] = ()  # prompts that became held-out prompts only after this evaluation
    sample: tuple[int, ...] = ()  # the prompts that were asked, if they were not all of them


class Metric:
    """Computes `tune.metric` for each held-out prompt, so that trials can be compared on the same prompts."""

    def __init__(self, name: str, mode: Literal["max", "min"], rewards: Sequence[RewardConfig]) -> None:
        self.name = name
        self.set_name, self._measure = _split(name)
        self._weights = _weights(self._measure, rewards)
        # A reward's worst score follows from the sign of its weight, so flip the sign if less is better.
        self.sign = sign = 1 if mode == "max" else -1
        self._rewards = {
            str(reward.name): reward.model_copy(update={"weight": sign * self._weights[str(reward.name)]})
            for reward in rewards
            if reward.name in self._weights
        }

    def scores(self, records: Sequence[CompletionRecord]) -> EvaluationScores:
        """Summarises the records of one evaluation, as they are stored in `completions/`."""
        values, misses, seen = defaultdict(list), defaultdict(list), defaultdict(list)
        for record in (each for each in records if not self.set_name or each.get("set") == self.set_name):
            missing = [name for name, reward in self._rewards.items() if _is_missing(reward, record)]
            given = {name: record["rewards"].get(name) for name in self._rewards if name not in missing}
            given = {name: score for name, score in given.items() if score is not None}
            if self._measure in (_LENGTH, _CUT_OFF):
                value = record["tokens"] if self._measure == _LENGTH else record["finish_reason"] == "length"
            elif given or missing:
                value = sum(self._weights[name] * score for name, score in given.items())
            else:
                continue
            values[record["position"]].append(float(value))
            for name in missing:
                misses[name].append(record["position"])
            for name, score in given.items():
                seen[name].append(score)
        shares = {name: {n: count / len(values[n]) for n, count in Counter(at).items()} for name, at in misses.items()}
        extremes = {name: (min(each), max(each)) for name, each in seen.items()}
        return EvaluationScores({position: fmean(each) for position, each in values.items()}, shares, extremes)

    def by_prompt(self, evaluations: Sequence[EvaluationScores]) -> list[dict[int, float]]:
        """Fills in every evaluation with the same worst score, so that no trial gains from an unscored prompt."""
        worst = {}
        for name, reward in self._rewards.items():
            seen = [score for each in evaluations for score in each.extremes.get(name, ())]
            worst[name] = self._weights[name] * worst_score(reward, seen)
        unasked = {position for each in evaluations for position in each.unasked}
        positions = sorted({position for each in evaluations for position in each.known} - unasked)

        def value(scores: EvaluationScores, position: int) -> float:
            if position not in scores.known:
                return sum(worst.values())
            shares = {name: scores.missing.get(name, {}).get(position, 0) for name in worst}
            return scores.known[position] + sum(share * worst[name] for name, share in shares.items())

        def asked(scores: EvaluationScores) -> list[int]:
            return sorted(set(scores.sample).intersection(positions)) if scores.sample else positions

        return [{position: value(each, position) for position in asked(each)} for each in evaluations]


def check_metric(metric: str, variants: Sequence[Sequence[RewardConfig]], sets: Collection[str]) -> None:
    """Checks that the metric exists and means the same under all `variants`, the rewards at different points."""
    names = [str(reward.name) for reward in variants[0]]
    known = [_TOTAL, *(_ONE_REWARD + name for name in names), _LENGTH, _CUT_OFF]
    known += [each.replace("eval/", f"eval/{name}/", 1) for name in sets for each in known]
    if f"eval/{metric}" in known:
        raise InputError(
            f"tune.metric {metric} is measured on each trial's own training samples, so it cannot rank them. "
            f"Use eval/{metric}."
        )
    if metric not in known:
        raise InputError(f"tune.metric: {metric!r} is not measured for each held-out prompt. {suggest(metric, known)}")

    def is_fixed(candidate: str) -> bool:
        return all(_definition(candidate, each) == _definition(candidate, variants[0]) for each in variants)

    if not is_fixed(metric):
        others = [each for each in known if each.startswith(_ONE_REWARD) and is_fixed(each)]
        fix = f"Set tune.metric to {' or '.join(others)}" if others else "Add an eval_only reward as tune.metric"
        raise InputError(f"tune.metric: the swept keys change what {metric} means, so it cannot rank trials. {fix}.")
    measured = _definition(metric, variants[0])
    stateful = [str(reward.name) for reward in variants[0] if reward.stateful and reward.name in measured]
    if stateful:
        log.warning("%s depends on the state of %r, which differs between trials.", metric, min(stateful))


def _split(metric: str) -> tuple[str, str]:
    """Returns the held-out set that a metric is limited to, if any, and the metric's name without it."""
    match = _OF_ONE_SET.fullmatch(metric)
    return (match[1], f"eval/{match[2]}") if match else ("", metric)


def _is_missing(reward: RewardConfig, record: CompletionRecord) -> bool:
    """Whether the reward failed or was skipped. Without a `skipped` list, the `only_if` score tells."""
    if reward.name in record["failures"]:
        return True
    if "skipped" in record or not reward.only_if:
        return reward.name in record.get("skipped", ())
    return reward.only_if in record["failures"] or not passes(record["rewards"][reward.only_if])


def _weights(metric: str, rewards: Sequence[RewardConfig]) -> dict[str, float]:
    """Returns the weight of each reward that the metric sums."""
    if metric == _TOTAL:
        return {str(reward.name): reward.weight for reward in rewards if not reward.eval_only}
    return {metric.removeprefix(_ONE_REWARD): 1.0} if metric.startswith(_ONE_REWARD) else {}


def _definition(metric: str, rewards: Sequence[RewardConfig]) -> dict[str, Any]:
    """Returns, by reward, every setting that the metric's value depends on."""
    by_name = {str(reward.name): reward for reward in rewards}
    parts, definition = _weights(_split(metric)[1], rewards), {}
    while parts:
        name, weight = parts.popitem()
        reward = by_name[name]
        skipped_get_the_highest = bool(reward.only_if) and reward.weight < 0
        definition[name] = (weight, for_evaluation(reward).args, reward.clip, reward.only_if, skipped_get_the_highest)
        if reward.only_if and reward.only_if not in definition:
            parts.setdefault(reward.only_if, 1.0)
    return definition
