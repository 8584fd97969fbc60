"""From rewards to advantages, as TRL computes them, except that a failure is not a zero."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_EPSILON = 1e-4  # TRL's


def totals(scores: Floats, failed: NDArray[np.bool_], weights: Floats) -> Floats:
    """Each completion's weighted sum, or NaN where a reward failed or none applied.

    `scores` is (groups, completions, rewards) with NaN for no score; `failed` is (groups, completions).
    """
    return np.where(failed | np.isnan(scores).all(axis=-1), np.nan, np.nansum(scores * weights, axis=-1))


def advantages(scores: Floats, failed: NDArray[np.bool_], weights: Floats, scale: str, aggregation: str) -> Floats:
    """(groups, completions). A completion without a total is outside every baseline, and its advantage is 0."""
    rewards = totals(scores, failed, weights)
    if aggregation == "normalize_then_sum":
        usable = np.where(failed[..., None], np.nan, scores)
        normalised = centred(usable, axis=1) / (spread(usable, axis=1) + _EPSILON)
        summed = np.where(np.isnan(rewards), np.nan, np.nansum(normalised * weights, axis=-1))
        return np.nan_to_num(centred(summed, axis=None) / (spread(summed, axis=None) + _EPSILON))
    divisor = 1.0 if scale == "none" else spread(rewards, axis=1 if scale == "group" else None) + _EPSILON
    return np.nan_to_num(centred(rewards, axis=1) / divisor)


def centred(values: Floats, axis: int | None) -> Floats:
    """Less their mean, NaN aside. Shifting by the largest first makes equal values exactly 0."""
    shifted = values - np.fmax.reduce(values, axis=axis, keepdims=True)
    return shifted - np.nansum(shifted, axis=axis, keepdims=True) / np.maximum(_count(values, axis), 1)


def spread(values: Floats, axis: int | None) -> Floats:
    """The sample standard deviation, NaN aside; 0 with fewer than two values."""
    squares = np.nansum(centred(values, axis) ** 2, axis=axis, keepdims=True)
    return np.sqrt(squares / np.maximum(_count(values, axis) - 1, 1))


def _count(values: Floats, axis: int | None) -> NDArray[np.int_]:
    return (~np.isnan(values)).sum(axis=axis, keepdims=True)
