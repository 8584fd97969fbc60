"""The trained model against the one it started from: means over prompts, with their intervals."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from actors.scoring.config import RewardConfig
from actors.scoring.modifiers import worst_score
from pipeline.report.intervals import Estimate, difference, estimate
from pipeline.run_folder.evaluated_prompts import NOTHING_HELD_OUT

Record = dict[str, Any]  # a line of completions/


@dataclass(frozen=True)
class Passing:
    """A completion passes if this reward, unweighted, gives it at least so much."""

    reward: str
    at_least: float


def pass_at(k: int, samples: int, passed: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold a pass. Unbiased (Chen et al., 2021)."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def compare(
    base: Iterable[Record],
    trained: Iterable[Record],
    rewards: Sequence[RewardConfig],
    passing: Passing | None,
    ks: Sequence[int],
) -> dict[str, Any]:
    """By measure. Every prompt counts, but for those to which a reward does not apply."""
    sides = [_by_prompt(records) for records in _with_one_worst_score([list(base), list(trained)], rewards)]
    names = next(iter(sides[0].values()))[0]["rewards"]
    measures: dict[str, Callable[[list[Record]], float | None]] = {"reward": partial(_mean, "reward", None)}
    measures |= {f"rewards/{name}": partial(_mean, "rewards", name) for name in names}
    if passing:
        groups = [group for side in sides for group in side.values()]
        applies = {group[0]["position"] for group in groups if _values("rewards", passing.reward, group)}
        measures |= {f"pass@{k}": partial(_passes, passing, k, applies) for k in ks}
    measures["tokens"] = partial(_mean, "tokens", None)

    results = {}
    for name, measure in measures.items():
        pairs = [[measure(side[position]) for side in sides] for position in sides[0]]
        known = [(a, b) for a, b in pairs if a is not None and b is not None]
        before, after = [a for a, _ in known], [b for _, b in known]
        low, high = (0.0, 1.0) if name.startswith("pass@") else (-math.inf, math.inf)
        results[name] = {
            "prompts": len(known),
            "base": _plain(estimate(before), low, high) if known else None,
            "trained": _plain(estimate(after), low, high) if known else None,
            "difference": _plain(difference([after], [before]), -high, high) if known else None,
        }
    return results


def as_rows(result: dict[str, Any]) -> list[list[str]]:
    """Of a table, with its header."""
    rows = [["", "base", "trained", "difference", "prompts"]]
    for name, found in result["measures"].items():
        cells = [_shown(found["base"]), _shown(found["trained"]), _shown(found["difference"], "+")]
        rows.append([name, *cells, str(found["prompts"])])
    return rows


def caption(result: dict[str, Any]) -> str:
    samples, passing = result["samples"], result["pass"]
    how = f"{samples} sampled at temperature {result['temperature']:g}" if result["temperature"] else "one greedy"
    kind = "training" if result.get("on_training_prompts") else "held-out"
    sentences = [
        f"Step {result['step']} against the model that training started from, on {result['prompts']} {kind} prompts."
    ]
    if result.get("on_training_prompts"):
        sentences.append(NOTHING_HELD_OUT)
    if left_out := result.get("left_out"):
        sentences.append(f"Left out, because they are training rows too: {left_out}.")
    sentences.append(
        f"Completions a prompt: {how}. In brackets are 95% intervals over prompts; the difference is paired, and has "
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


def _with_one_worst_score(sides: list[list[Record]], rewards: Sequence[RewardConfig]) -> list[list[Record]]:
    """Each evaluation has filled in the worst score that it saw, which would favour the side that saw fewer."""
    records, worst = [record for side in sides for record in side], {}
    for reward in rewards:
        seen = _values("rewards", reward.name, [record for record in records if reward.name not in _unscored(record)])
        worst[reward.name] = worst_score(reward, seen)

    def counted(record: Record) -> Record:
        if not _unscored(record):
            return record
        scores = record["rewards"] | {name: worst[name] for name in _unscored(record)}
        total = sum(reward.weight * (scores[reward.name] or 0) for reward in rewards if not reward.eval_only)
        return record | {"rewards": scores, "reward": total}

    return [list(map(counted, side)) for side in sides]


def _unscored(record: Record) -> set[str]:
    """The rewards that failed on the completion, or that `only_if` kept from it."""
    return {*record["failures"], *record.get("skipped", ())}


def _by_prompt(records: Iterable[Record]) -> dict[int, list[Record]]:
    groups = defaultdict(list)
    for record in records:
        groups[record["position"]].append(record)
    return groups


def _values(key: str, name: str | None, group: list[Record]) -> list[float]:
    values = [record[key] if name is None else record[key][name] for record in group]
    return [value for value in values if value is not None]


def _mean(key: str, name: str | None, group: list[Record]) -> float | None:
    return statistics.fmean(values) if (values := _values(key, name, group)) else None


def _passes(passing: Passing, k: int, applies: set[int], group: list[Record]) -> float | None:
    """A completion without a score has not passed, if any completion for its prompt has one."""
    if group[0]["position"] not in applies:
        return None
    values = _values("rewards", passing.reward, [record for record in group if passing.reward not in _unscored(record)])
    return pass_at(k, len(group), sum(value >= passing.at_least for value in values))


def _plain(found: Estimate, low: float, high: float) -> dict[str, float | None]:
    """JSON has no infinity."""
    within = Estimate(found.mean, max(low, found.low), min(high, found.high))
    return {name: value if math.isfinite(value) else None for name, value in asdict(within).items()}


def _shown(found: dict[str, Any] | None, sign: str = "") -> str:
    if found is None:
        return "n/a"
    mean, low, high = found["mean"], found["low"], found["high"]
    if low is None or high is None:
        return f"{mean:{sign}.3f}"
    star = " *" if sign and Estimate(mean, low, high).excludes_zero else ""
    return f"{mean:{sign}.3f} [{low:{sign}.3f}, {high:{sign}.3f}]{star}"
