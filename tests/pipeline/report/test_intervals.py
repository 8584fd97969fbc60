import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from pipeline.report.intervals import difference, estimate, estimate_over_runs

VALUES = st.lists(st.floats(-100, 100), min_size=2, max_size=40)


@given(st.integers(1, 200), st.floats(0, 1))
def test_a_share_gets_wilsons_interval(count, share):
    hits = round(count * share)
    expected = stats.binomtest(hits, count).proportion_ci(method="wilson")
    found = estimate([1.0] * hits + [0.0] * (count - hits))
    assert (found.low, found.high) == pytest.approx((expected.low, expected.high), abs=1e-9)


@given(VALUES.filter(lambda values: np.std(values) > 1e-3 and not set(values) <= {0, 1}))
def test_other_values_get_students(values):
    expected, found = stats.ttest_1samp(values, 0).confidence_interval(), estimate(values)
    assert (found.low, found.high) == pytest.approx((expected.low, expected.high), abs=1e-6)


def test_one_prompt_or_three_wins_prove_nothing():
    assert estimate([0.5]).high == math.inf
    assert not difference([[1, 1, 1]], [[0, 0, 0]]).excludes_zero
    assert difference([[1] * 12], [[0] * 12]).excludes_zero


def test_pairing_finds_a_small_steady_gain_under_a_wide_spread():
    rng = np.random.default_rng(0)
    base = rng.normal(0, 10, 30)
    better = base + rng.normal(0.5, 0.1, 30)
    assert difference([better], [base]).low > 0.4
    assert estimate(better).low < estimate(base).mean


def test_intervals_over_seeds_hold_the_true_mean_and_equal_settings_are_seldom_told_apart():
    rng, held, told_apart = np.random.default_rng(0), 0, 0
    for _ in range(400):
        prompts = rng.normal(0, 1, 40)
        first, second = (prompts + rng.normal(0, 0.5, (3, 1)) + rng.normal(0, 0.3, (3, 40)) for _ in range(2))
        found = estimate_over_runs(first)
        held += found.low < 0 < found.high
        told_apart += difference(first, second).excludes_zero
    assert held > 0.9 * 400
    assert told_apart < 0.08 * 400
