"""The statistics of `grpo eval`: each model's means over prompts, and their paired difference, with intervals."""

import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from actors.scoring.config import RewardConfig, worst_score
from pipeline.report.intervals import Estimate, difference, estimate
from pipeline.run_folder.readers import NOTHING_HELD_OUT, CompletionRecord, groups_of

Records = list[CompletionRecord]


@dataclass(frozen=True)
class PassRule:
    """A completion passes if this reward, unweighted, gives it a score of `at_least` or more."""

    reward: str
    at_least: float


def pass_at(k: int, samples: int, passed: int) -> float:
    """Estimate pass@k without bias, as the chance that k of the samples include a pass (Chen et al., 2021)."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def mean_of_known(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else None


def compare(
    base: Records, trained: Records, rewards: Sequence[RewardConfig], passing: PassRule | None, ks: Sequence[int]
) -> dict[str, Any]:
    """Return the figures of each measure. Every prompt counts, except where a reward does not apply to it."""
    sides = [groups_of(records) for records in _with_one_worst_score([base, trained], rewards)]
    names = base[0]["rewards"]
    measures: dict[str, Callable[[Records], float | None]] = {"reward": partial(_mean, "reward")}
    measures |= {f"rewards/{name}": partial(_mean_score, name) for name in names}
    if passing:
        groups = [group for side in sides for group in side]
        applies = {group[0]["position"] for group in groups if _scores(passing.reward, group)}
        measures |= {f"pass@{k}": partial(_passes, passing, k, applies) for k in ks}
    measures["tokens"] = partial(_mean, "tokens")

    results = {}
    for name, measure in measures.items():
        pairs = [(measure(a), measure(b)) for a, b in zip(*sides, strict=True)]
        known = [(a, b) for a, b in pairs if a is not None and b is not None]
        before, after = [a for a, _ in known], [b for _, b in known]
        low, high = (0.0, 1.0) if name.startswith("pass@") else (-math.inf, math.inf)
        results[name] = {
            "prompts": len(known),
            "base": _as_json(estimate(before), low, high) if known else None,
            "trained": _as_json(estimate(after), low, high) if known else None,
            "difference": _as_json(difference([after], [before]), -high, high) if known else None,
        }
    return results


def as_rows(result: dict[str, Any]) -> list[list[str]]:
    """Return the result as the rows of a table, with the header first."""
    rows = [["", "base", "trained", "difference", "prompts"]]
    for name, found in result["measures"].items():
        models = [_format_estimate(found[model]) for model in ("base", "trained")]
        rows.append([name, *models, _format_estimate(found["difference"], "+"), str(found["prompts"])])
    return rows


def caption(result: dict[str, Any]) -> str:
    samples, passing = result["samples"], result["pass"]
    how = f"{samples} sampled at temperature {result['temperature']:g}" if result["temperature"] else "one greedy"
    kind = "training" if result.get("on_training_prompts") else "held-out"
    prompts = f"{result['prompts']} {kind} prompts"
    sentences = [f"Step {result['step']} against the model that training started from, on {prompts}."]
    if result.get("on_training_prompts"):
        sentences.append(NOTHING_HELD_OUT)
    if result.get("left_out"):
        sentences.append(f"Left out, because they are training rows too: {result['left_out']}.")
    sentences.append(
        f"Completions per prompt: {how}. In brackets are 95% intervals over prompts; the difference is paired, and has "
        "a star if its interval excludes 0."
    )
    if passing:
        sentences.append(f"A pass is {passing['reward']} of at least {passing['at_least']:g}.")
    for name, counts in result.get("failures", {}).items():
        sentences.append(
            f"{name} failed on {counts['base']} completions of the base and {counts['trained']} of the trained model, "
            "which get its worst score."
        )
    return " ".join(sentences)


def _with_one_worst_score(sides: list[Records], rewards: Sequence[RewardConfig]) -> list[Records]:
    """Give unscored completions the worst score of either model.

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


def _mean_score(name: str, group: Records) -> float | None:
    return mean_of_known(_scores(name, group))


def _passes(passing: PassRule, k: int, applies: set[int], group: Records) -> float | None:
    """Return one prompt's pass@k. An unscored completion fails, unless the reward applies to none of the prompt's."""
    if group[0]["position"] not in applies:
        return None
    values = _scores(passing.reward, [record for record in group if passing.reward not in _unscored(record)])
    return pass_at(k, len(group), sum(value >= passing.at_least for value in values))


def _as_json(found: Estimate, low: float, high: float) -> dict[str, float | None]:
    """Clip the interval to these bounds, and write infinity as None because JSON lacks it."""
    within = Estimate(found.mean, max(low, found.low), min(high, found.high))
    return {name: value if math.isfinite(value) else None for name, value in asdict(within).items()}


def _format_estimate(found: dict[str, Any] | None, sign: str = "") -> str:
    if found is None:
        return "n/a"
    mean, low, high = found["mean"], found["low"], found["high"]
    if low is None or high is None:
        return f"{mean:{sign}.3f}"
    star = " *" if sign and Estimate(mean, low, high).excludes_zero else ""
    return f"{mean:{sign}.3f} [{low:{sign}.3f}, {high:{sign}.3f}]{star}"
