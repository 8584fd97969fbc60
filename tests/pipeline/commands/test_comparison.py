import itertools
import json
import math
import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st

from actors.scoring.calls import Failure
from pipeline.commands.comparison import Passing, as_rows, compare, pass_at
from tests.scored import scored_batch


def compared(base, trained, ks=(1,), at_least=1.0):
    sides = [scored_batch([[scores] for scores in side]).records() for side in (base, trained)]
    return compare(*sides, Passing("r0", at_least), ks)


@given(st.lists(st.booleans(), min_size=1, max_size=9), st.data())
def test_pass_at_k_is_the_share_of_subsets_with_a_pass(passes, data):
    k = data.draw(st.integers(1, len(passes)))
    expected = statistics.fmean(map(any, itertools.combinations(passes, k)))
    assert pass_at(k, len(passes), sum(passes)) == pytest.approx(expected)


@given(st.integers(1, 12), st.floats(0, 1), st.data())
def test_pass_at_k_is_unbiased(n, chance, data):
    k = data.draw(st.integers(1, n))
    mean = sum(math.comb(n, c) * chance**c * (1 - chance) ** (n - c) * pass_at(k, n, c) for c in range(n + 1))
    assert mean == pytest.approx(1 - (1 - chance) ** k, abs=1e-9)


def test_a_small_gain_on_every_prompt_shows_because_the_prompts_are_paired():
    base = [[float(n)] for n in range(10)]
    found = compared(base, [[n + 0.1 + n / 1000] for (n,) in base])
    reward = found["rewards/r0"]
    assert reward["trained"]["low"] < reward["base"]["mean"]
    assert 0.1 < reward["difference"]["low"] < reward["difference"]["high"] < 0.11
    assert as_rows({"measures": found})[2][3].endswith("*")


def test_failures_are_left_out_on_both_sides_and_are_no_zeros():
    failed = Failure("it raised")
    found = compared([[0.0, 0.0], [1.0, 1.0], [0.0, 1.0]], [[1.0, failed], [failed, None], [1.0, 1.0]], ks=(1, 2))
    assert [found["rewards/r0"][side]["mean"] for side in ("base", "trained")] == [0.25, 1.0]
    assert [found[name]["prompts"] for name in ("rewards/r0", "pass@1", "pass@2")] == [2, 2, 1]


def test_the_passing_score_counts_and_shares_stay_between_0_and_1():
    found = compared([[0.4, 0.5], [0.0, 0.0]], [[2.0, 0.5], [0.5, 0.0]], at_least=0.5)["pass@1"]
    assert found["base"] == {"mean": 0.25, "low": 0.0, "high": 1.0}
    assert found["trained"]["mean"] == 0.75


def test_one_prompt_or_none_gives_no_interval_and_valid_json():
    found = compared([[0.3]], [[0.5]]) | {"never": compared([[None]], [[None]])["rewards/r0"]}
    json.dumps(found, allow_nan=False)
    rows = as_rows({"measures": found})
    assert rows[2] == ["rewards/r0", "0.300", "0.500", "+0.200", "1"]
    assert rows[-1] == ["never", "n/a", "n/a", "n/a", "0"]
