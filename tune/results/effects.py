"""What the trials say about the space: which keys mattered, and whether the best value lies at an edge."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import fdtrc

from tune.definition.space import Choice, Dimension, Space
from tune.results.leaderboard import Leaderboard, as_text
from tune.results.sweep_file import SweepSummary

_SIGNIFICANCE = 0.05  # for all keys together
_PARTS = 3  # A range is cut into this many parts, so that a best value in its middle shows too.
_EDGE = 0.1  # of a range's width
_LOWEST = {"num_generations": 2, "num_iterations": 1, "r": 1}  # For other keys, it is 0.


@dataclass(frozen=True)
class Effect:
    key: str
    share: float  # of the variance between the trials
    p_value: float | None  # None if there are too few trials for a test
    best: str  # the value, or the part of the range, with the best mean
    is_clear: bool


def key_effects(sweep: SweepSummary, board: Leaderboard) -> tuple[int, list[Effect]]:
    """Compares the trials at the last evaluation that the most of them have, and returns its completions too.

    Later results would show only the values that early stopping kept. A trial that failed counts as the worst.
    """
    ranked = [row for row in board.rows if row.rank]
    trials_at = Counter(used for row in ranked for used in row.outcome.held_out if used)
    at = max(trials_at, key=lambda used: (trials_at[used], used), default=0)
    results = [(row, row.outcome.result(at, sweep.metric.sign)) for row in ranked]
    scored = [(row.record, result.merit) for row, result in results if result]
    if len(scored) < 2:
        return at, []
    worst = min(merit for _, merit in scored)
    scored += [(row.record, worst) for row in board.rows if row.record.has_failed and not row.record.repeats]
    levels = {
        key: [_level(dimension, record.masked_values[key]) for record, _ in scored]
        for key, dimension in sweep.space.dimensions.items()
    }
    return at, effects_of(levels, [merit for _, merit in scored])


def effects_of(levels: dict[str, list[str]], merits: Sequence[float]) -> list[Effect]:
    """An analysis of variance. Keys join the model strongest first, and each is tested against what is left then."""
    scores = np.array(merits) - np.mean(merits)  # (trials,)
    total = float(scores @ scores)
    columns = {
        key: np.equal.outer(np.array(each, dtype=object), sorted(set(each))).astype(float)  # (trials, levels)
        for key, each in levels.items()
        if len(set(each)) > 1
    }
    tests, model, effects = len(columns), np.ones((len(scores), 1)), []
    while columns and total > 1e-18:
        tested = {key: _f_test(model, added, scores) for key, added in columns.items()}
        key = min(tested, key=lambda key: (1 if tested[key][1] is None else tested[key][1], -tested[key][0]))
        (gain, p_value), added = tested[key], columns.pop(key)
        means = _fit(model, scores)[0] @ added / added.sum(axis=0)  # (levels,)
        best = sorted(set(levels[key]))[int(means.argmax())]
        is_clear = p_value is not None and p_value < _SIGNIFICANCE / tests
        effects.append(Effect(key, gain / total, p_value, best, is_clear))
        if is_clear:
            model = np.hstack([model, added])
    return effects


def summary_of(effects: Sequence[Effect]) -> str:
    clear = [each.key for each in effects if each.is_clear]
    unclear = [each.key for each in effects if not each.is_clear]
    mattered = f"{' and '.join(clear)} mattered." if clear else "No key clearly mattered."
    return (
        f"{mattered} The trials cannot tell the effect of {' or '.join(unclear)} from noise." if unclear else mattered
    )


def edges(space: Space, board: Leaderboard) -> Iterator[str]:
    """Yields a sentence for each key whose winning value has no room on one side."""
    best = board.best
    if not best or not best.beats_base:
        return
    for key, dimension in space.dimensions.items():
        value = best.record.masked_values[key]
        place = _place(dimension, value)
        margin = 0 if isinstance(dimension, Choice) else _EDGE
        is_lowest_possible = value == _LOWEST.get(key.rpartition(".")[2], 0)
        if place is not None and (place >= 1 - margin or (place <= margin and not is_lowest_possible)):
            side = "upper" if place > margin else "lower"
            yield f"The best {key}, {as_text(value)}, is at the {side} edge of its range, so try values beyond it."


def _fit(model: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, int]:
    """Returns the residuals of a least-squares fit, and the model's degrees of freedom."""
    weights, _, rank, _ = np.linalg.lstsq(model, scores)
    return scores - model @ weights, int(rank)


def _f_test(model: np.ndarray, added: np.ndarray, scores: np.ndarray) -> tuple[float, float | None]:
    """Returns the sum of squares that the added columns explain, and its p-value."""
    (before, used_before), (after, used) = _fit(model, scores), _fit(np.hstack([model, added]), scores)
    left = float(after @ after)
    gain = max(0.0, float(before @ before) - left)
    freedom = (used - used_before, len(scores) - used)
    if min(freedom) < 1:
        return gain, None
    noise = max(left / freedom[1], 1e-12 * float(scores @ scores))  # A perfect fit leaves only rounding errors.
    return gain, float(fdtrc(*freedom, gain / freedom[0] / noise))


def _level(dimension: Dimension, value: Any) -> str:
    place = _place(dimension, value)
    if isinstance(dimension, Choice) or dimension.size <= _PARTS or place is None:
        return as_text(value)
    part = min(_PARTS - 1, max(0, int(place * _PARTS)))
    spaced = np.geomspace if dimension.kind == "loguniform" else np.linspace
    ends = spaced(dimension.low, dimension.high, _PARTS + 1)
    return f"{ends[part]:.3g} to {ends[part + 1]:.3g}"


def _place(dimension: Dimension, value: Any) -> float | None:
    """Returns where a number lies between the lowest value, at 0, and the highest, at 1."""
    values = dimension.probes()
    if not all(type(each) in (int, float) for each in (value, *values)) or len(values) < 2:
        return None
    low, high = min(values), max(values)
    if not isinstance(dimension, Choice) and dimension.kind == "loguniform" and value > 0:
        return math.log(value / low) / math.log(high / low)
    return (value - low) / (high - low)
