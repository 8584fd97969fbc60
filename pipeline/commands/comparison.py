"""The trained model against the one it started from: means over prompts, with their intervals."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from pipeline.intervals import Estimate, difference, estimate

Record = dict[str, Any]  # a line of completions/


@dataclass(frozen=True)
class Passing:
    """A completion passes if this reward, unweighted, gives it at least so much."""

    reward: str
    at_least: float


def pass_at(k: int, samples: int, passed: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold a pass. Unbiased (Chen et al., 2021)."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def compare(base: Iterable[Record], trained: Iterable[Record], passing: Passing, ks: Sequence[int]) -> dict[str, Any]:
    """By measure. Each counts the prompts that have a value on both sides, so a failed reward is never a zero."""
    sides = [_by_prompt(base), _by_prompt(trained)]
    names = next(iter(sides[0].values()))[0]["rewards"]
    measures: dict[str, Callable[[list[Record]], float | None]] = {"reward": partial(_mean, "reward", None)}
    measures |= {f"rewards/{name}": partial(_mean, "rewards", name) for name in names}
    measures |= {f"pass@{k}": partial(_passes, passing, k) for k in ks}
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
    return (
        f"Step {result['step']} against the model that training started from, on {result['prompts']} held-out prompts. "
        f"Completions a prompt: {how}. In brackets are 95% intervals over prompts; the difference is paired, and has "
        f"a star if its interval excludes 0. A pass is {passing['reward']} of at least {passing['at_least']:g}."
    )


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


def _passes(passing: Passing, k: int, group: list[Record]) -> float | None:
    values = _values("rewards", passing.reward, group)
    return pass_at(k, len(values), sum(value >= passing.at_least for value in values)) if len(values) >= k else None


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
