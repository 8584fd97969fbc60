"""From rewards to advantages, as TRL computes them, except that a failure is not a zero."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]

_EPSILON = 1e-4  # TRL's
_LARGEST = 1e300  # of a weighted score, so that a batch's sums stay finite
_RESOLUTION = 1e-6  # a share of a total that is not lost in rounding


def totals(scores: Floats, failed: Mask, weights: Floats) -> Floats:
    """Each completion's weighted sum, or NaN where a reward failed or none applied.

    `scores` is (groups, completions, rewards) with NaN for no score; `failed` is (groups, completions).
    """
    with np.errstate(over="ignore"):
        weighted = bounded(scores * weights)
    return np.where(failed | np.isnan(scores).all(axis=-1), np.nan, np.nansum(weighted, axis=-1))


def bounded(values: Floats) -> Floats:
    return np.clip(values, -_LARGEST, _LARGEST)


def ranked_last(rewards: Floats, by_text: Mask, weights: Floats) -> Floats:
    """Puts each completion whose text made a reward fail below the rest of its group, so that failing never pays.

    It is as far below the lowest as the highest is above that, and at least by the largest weight.
    """
    lowest, highest = (extreme.reduce(rewards, axis=1, keepdims=True) for extreme in (np.fmin, np.fmax))
    least = np.fmax(np.abs(weights).max(initial=0), _RESOLUTION * np.abs(lowest))
    return np.where(by_text, lowest - np.fmax(highest - lowest, least), rewards)


def advantages(scores: Floats, failed: Mask, by_text: Mask, weights: Floats, scale: str, aggregation: str) -> Floats:
    """(groups, completions). A completion without a total is outside every baseline, and its advantage is 0."""
    if aggregation == "normalize_then_sum":
        usable = np.where(failed[..., None], np.nan, bounded(scores))
        normalised = centred(usable, axis=1) / (spread(usable, axis=1) + _EPSILON)
        summed = ranked_last(totals(normalised, failed, weights), by_text, weights)
        return np.nan_to_num(centred(summed, axis=None) / (spread(summed, axis=None) + _EPSILON))
    rewards = ranked_last(totals(scores, failed, weights), by_text, weights)
    divisor = 1.0 if scale == "none" else spread(rewards, axis=1 if scale == "group" else None) + _EPSILON
    return np.nan_to_num(centred(rewards, axis=1) / divisor)


def centred(values: Floats, axis: int | None) -> Floats:
    """Less their mean, NaN aside. Shifting by the largest first makes equal values exactly 0."""
    shifted = values - np.fmax.reduce(values, axis=axis, keepdims=True)
    return shifted - np.nansum(shifted, axis=axis, keepdims=True) / np.maximum(_count(values, axis), 1)


def spread(values: Floats, axis: int | None) -> Floats:
    """The sample standard deviation, NaN aside; 0 with fewer than two values."""
    deviations = np.nan_to_num(centred(values, axis))
    # Squares of large values would overflow. Dividing by a power of two first changes no digit.
    _, exponent = np.frexp(np.abs(deviations).max(axis=axis, keepdims=True))
    squares = np.sum(np.ldexp(deviations, -exponent) ** 2, axis=axis, keepdims=True)
    return np.ldexp(np.sqrt(squares / np.maximum(_count(values, axis) - 1, 1)), exponent)


def _count(values: Floats, axis: int | None) -> NDArray[np.int_]:
    return (~np.isnan(values)).sum(axis=axis, keepdims=True)
