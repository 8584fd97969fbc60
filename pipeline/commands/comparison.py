"""The statistics of `grpo eval`: each model's means over prompts, and their paired differences, with intervals."""

import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from actors.scoring.config import RewardConfig, worst_score
from pipeline.report.intervals import Estimate, difference, estimate
from pipeline.run_folder.evaluations import Interval, Measure, PassRule
from pipeline.run_folder.readers import CompletionRecord, groups_of

Records = list[CompletionRecord]


def pass_at(k: int, samples: int, passed: int) -> float:
    """Estimate pass@k without bias, as the chance that k of the samples include a pass (Chen et al., 2021)."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def mean_of_known(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else None


def compare(models: Sequence[Records], passing: PassRule | None, ks: Sequence[int]) -> dict[str, Measure]:
    """Return the figures of each measure. Every prompt counts, except where a reward does not apply to it.

    Each model's records have the same prompts at the same positions, and unscored ones have `with_one_worst_score`.
    """
    sides = [groups_of(records) for records in models]
    measures: dict[str, Callable[[Records], float | None]] = {"reward": partial(_mean, "reward")}
    measures |= {f"rewards/{name}": partial(_mean_score, name) for name in models[0][0]["rewards"]}
    if passing:
        groups = [group for side in sides for group in side]
        applies = {group[0]["position"] for group in groups if _scores(passing.reward, group)}
        measures |= {f"pass@{k}": partial(_passes, passing, k, applies) for k in ks}
    measures["tokens"] = partial(_mean, "tokens")
    if any("tool_calls" in record for records in models for record in records):
        measures |= {name: partial(_mean_count, name) for name in ("tool_calls", "tool_errors")}
        measures["failed_episodes"] = _share_failed

    results = {}
    for name, measure in measures.items():
        by_prompt = [[measure(group) for group in groups] for groups in zip(*sides, strict=True)]
        known: list[list[Any]] = [values for values in by_prompt if None not in values]
        if not known:
            results[name] = Measure(prompts=0, means=[None] * len(sides), differences=[None] * len(sides))
            continue
        first, *others = zip(*known, strict=True)
        low, high = (0.0, 1.0) if name.startswith("pass@") or name == "failed_episodes" else (-math.inf, math.inf)
        results[name] = Measure(
            prompts=len(known),
            means=[_clipped(estimate(values), low, high) for values in (first, *others)],
            differences=[None, *(_clipped(difference([values], [first]), -high, high) for values in others)],
        )
    return results


def with_one_worst_score(sides: list[Records], rewards: Sequence[RewardConfig]) -> list[Records]:
    """Give unscored completions the worst score of any model.

    Each evaluation filled in the worst score that it saw itself, which would favour the model with fewer bad scores.
    """
    records = [record for side in sides for record in side]
    worst = {}
    for reward in rewards:
        seen = _scores(reward.name, [record for record in records if reward.name not in _unscored(record)])
        worst[reward.name] = worst_score(reward, seen)

    def with_worst(record: CompletionRecord) -> CompletionRecord:
        if not _unscored(record):
            return record
        scores = record["rewards"] | {name: worst[name] for name in _unscored(record)}
        total = sum(reward.weight * (scores[reward.name] or 0) for reward in rewards if not reward.eval_only)
        return record | {"rewards": scores, "reward": total}

    return [list(map(with_worst, side)) for side in sides]


def _unscored(record: CompletionRecord) -> set[str]:
    """Return the rewards that failed on the completion, or that `only_if` kept from it."""
    return {*record["failures"], *record.get("skipped", ())}


def _scores(name: str | None, records: Records) -> list[float]:
    return [record["rewards"][name] for record in records if record["rewards"][name] is not None]


def _mean(field: str, group: Records) -> float | None:
    return mean_of_known(record[field] for record in group)


def _mean_count(field: str, group: Records) -> float:
    """A model without tools has no counts, and made no calls."""
    return statistics.fmean(record.get(field, 0) for record in group)


def _share_failed(group: Records) -> float:
    return statistics.fmean(record["finish_reason"] == "failed" for record in group)


def _mean_score(name: str, group: Records) -> float | None:
    return mean_of_known(_scores(name, group))


def _passes(passing: PassRule, k: int, applies: set[int], group: Records) -> float | None:
    """Return one prompt's pass@k. An unscored completion fails, unless the reward applies to none of the prompt's."""
    if group[0]["position"] not in applies:
        return None
    values = _scores(passing.reward, [record for record in group if passing.reward not in _unscored(record)])
    return pass_at(k, len(group), sum(value >= passing.at_least for value in values))


def _clipped(found: Estimate, low: float, high: float) -> Interval:
    """Clip the interval to these bounds, and write infinity as None because JSON lacks it."""
    bounds = [bound if math.isfinite(bound) else None for bound in (max(low, found.low), min(high, found.high))]
    return Interval(mean=found.mean, low=bounds[0], high=bounds[1])
