"""What `only_if`, `clip` and an adaptive weight do to a reward's result."""

import json
import statistics
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from actors.scoring.calls import Failure, RewardResult, Score
from actors.scoring.config import RewardConfig


def passes(condition: Score) -> bool:
    """Whether a completion passes an `only_if`. A condition that does not apply to it counts as passed."""
    return condition is None or (not isinstance(condition, Failure) and condition > 0)


def clipped(result: RewardResult, reward: RewardConfig) -> RewardResult:
    low, high = reward.clip or (None, None)
    result = result if low is None else _mapped(result, lambda score: max(score, low))
    return result if high is None else _mapped(result, lambda score: min(score, high))


def worst_score(reward: RewardConfig, seen: Iterable[float]) -> float:
    """The worse bound of `clip`, or else the worst of 0 and the scores seen. Under a negative weight, high is bad."""
    low, high = reward.clip or (None, None)
    if reward.weight < 0:
        return max([0.0, low or 0.0, *seen]) if high is None else high
    return min([0.0, high or 0.0, *seen]) if low is None else low


def with_skipped(result: RewardResult, conditions: list[Score], reward: RewardConfig) -> RewardResult:
    """Put back the completions that did not pass. Being skipped is never better than being scored."""
    worst = worst_score(reward, _numbers(result))
    scores: list[Score] = [None if isinstance(condition, Failure) else worst for condition in conditions]
    extras: list[dict[str, str]] = [{} for _ in conditions]
    passed = [number for number, condition in enumerate(conditions) if passes(condition)]
    for number, score, extra in zip(passed, result.scores, result.extras, strict=True):
        scores[number], extras[number] = score, extra
    return replace(result, scores=scores, extras=extras, skipped=frozenset(range(len(conditions))).difference(passed))


def weighted(result: RewardResult, name: str, rule: Any, state: bytes | None, evaluation: bool) -> RewardResult:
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
