import itertools
import json
import math
import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st

from actors.scoring.calls import Failure
from actors.scoring.config import RewardConfig
from pipeline.commands.comparison import compare, pass_at, with_one_worst_score
from pipeline.report.results import as_rows
from pipeline.run_folder.evaluations import EvaluatedModel, PassRule, Result
from tests.scored import scored_batch

FAILED = Failure("it raised")


def result_of(*sides, ks=(1,), at_least=1.0, weight=1.0):
    batches = [scored_batch([[scores] for scores in side], weights=[weight], evaluation=True) for side in sides]
    rewards = [RewardConfig(fn="length", name="r0", weight=weight)]
    records = with_one_worst_score([list(batch.records()) for batch in batches], rewards)
    measures = compare(records, PassRule(reward="r0", at_least=at_least), ks)
    models = [EvaluatedModel(name=f"m{number}") for number in range(len(sides))]
    return Result(prompts=len(sides[0]), samples=1, temperature=0, models=models, measures=measures)


def compared(base, trained, **options):
    return result_of(base, trained, **options).printed()["measures"]


def means(found):
    return [found[side]["mean"] for side in ("base", "trained")]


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
    assert as_rows(result_of(base, [[n + 0.1 + n / 1000] for (n,) in base]))[2][3].endswith("*")


def test_every_prompt_counts_when_a_reward_fails():
    found = compared([[1.0]] * 6 + [[0.0]] * 4, [[1.0]] * 2 + [[FAILED]] * 8)
    for name in ("reward", "rewards/r0", "pass@1"):
        assert (means(found[name]), found[name]["prompts"]) == (pytest.approx([0.6, 0.2]), 10)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_failure_gets_the_worst_score_of_either_model(sign):
    found = compared([[-1.0 * sign], [-5.0 * sign]], [[-1.0 * sign], [FAILED]], weight=2.0 * sign)
    assert (means(found["rewards/r0"]), means(found["reward"])) == ([-3 * sign] * 2, [-6, -6])


def test_a_completion_without_a_score_never_passes_unless_its_prompt_has_no_check():
    base, trained = [[0.0, 0.0], [0.0, 0.0], [None, None]], [[0.0, FAILED], [None, None], [None, None]]
    found = compared(base, trained, ks=(1, 2), at_least=0)
    assert (means(found["pass@1"]), means(found["pass@2"]), found["pass@2"]["prompts"]) == ([1, 0.25], [1, 0.5], 2)


def test_the_passing_score_counts_and_shares_stay_between_0_and_1():
    found = compared([[0.4, 0.5], [0.0, 0.0]], [[2.0, 0.5], [0.5, 0.0]], at_least=0.5)["pass@1"]
    assert found["base"] == {"mean": 0.25, "low": 0.0, "high": 1.0}
    assert found["trained"]["mean"] == 0.75


def test_one_prompt_or_none_gives_no_interval_and_valid_json():
    one, none = result_of([[0.3]], [[0.5]]), result_of([[None]], [[None]])
    json.dumps([one.printed(), none.printed()], allow_nan=False)
    assert as_rows(one)[2] == ["rewards/r0", "0.300", "0.500", "+0.200", "1"]
    assert as_rows(none)[2] == ["rewards/r0", "n/a", "n/a", "n/a", "0"]


@given(st.lists(st.tuples(*[st.none() | st.integers(-3, 3).map(float)] * 3), min_size=1, max_size=8))
def test_each_of_several_models_differs_from_the_first_as_it_would_alone_on_the_prompts_of_all(scores):
    found = result_of(*([[each] for each in side] for side in zip(*scores, strict=True))).measures["rewards/r0"]
    known = [row for row in scores if None not in row]
    assert found.prompts == len(known)
    for other in (1, 2) if known else ():
        alone = result_of([[row[0]] for row in known], [[row[other]] for row in known]).measures["rewards/r0"]
        assert (found.means[other], found.differences[other]) == (alone.means[1], alone.differences[1])
