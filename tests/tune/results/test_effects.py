import itertools
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.stats import f_oneway

from tests.tune.results.test_leaderboard import board, trial
from tune.definition.space import Space
from tune.results.effects import edges, effects_of, key_effects, summary_of
from tune.results.leaderboard import Leaderboard
from tune.results.outcome import Outcome
from tune.results.sweep_file import TrialRecord

GRID = list(itertools.product("abcd", "xy", "pq"))
LEVELS = {key: [point[n] for point in GRID] for n, key in enumerate(["rate", "beta", "group"])}


@pytest.mark.parametrize("seed", range(5))
def test_one_key_gets_the_p_value_of_a_one_way_analysis(seed):
    merits = np.random.default_rng(seed).normal(size=16)
    (effect,) = effects_of({"rate": LEVELS["rate"]}, merits)
    assert effect.p_value == pytest.approx(f_oneway(*merits.reshape(4, 4)).pvalue)


def test_a_strong_key_does_not_hide_a_weak_one():
    noise = np.random.default_rng(0).normal(0, 0.001, 16)
    merits = [{"a": 0, "b": 0.2, "c": 0.9, "d": 0.1}[rate] + 0.05 * (beta == "y") for rate, beta, _ in GRID] + noise
    effects = effects_of(LEVELS, merits)
    assert [(each.key, each.best) for each in effects[:2]] == [("rate", "c"), ("beta", "y")]
    assert sum(each.share for each in effects) == pytest.approx(1, abs=1e-3)
    assert summary_of(effects).startswith("rate and beta mattered.")


def test_noise_seldom_makes_a_key_matter():
    random = np.random.default_rng(0)
    alarms = sum(any(each.is_clear for each in effects_of(LEVELS, random.normal(size=16))) for _ in range(400))
    assert alarms < 0.08 * 400


def test_a_value_gains_nothing_from_trials_that_were_first_evaluated_later():
    curves = [(0, {5: 0.9}), (0, {5: 0.9}), (0, {2: 0.1}), (1, {2: 0.3}), (1, {2: 0.3})]
    trials = [(TrialRecord(str(n), {"beta": beta}), Outcome(held_out=each)) for n, (beta, each) in enumerate(curves)]
    sweep = SimpleNamespace(space=Space.parse({"beta": [0, 1]}), metric=SimpleNamespace(sign=1))
    at, (effect,) = key_effects(sweep, Leaderboard.of(trials, "eval/reward", 1))
    assert (at, effect.best) == (2, "1")


def test_too_few_trials_or_equal_results_prove_nothing():
    (effect,) = effects_of({"rate": ["a", "b"]}, [0, 1])
    assert (effect.p_value, effect.is_clear) == (None, False)
    assert effects_of(LEVELS, [0.3] * 16) == []


@pytest.mark.parametrize(
    ("key", "written", "value", "side"),
    [
        ("learning_rate", [1e-5, 1e-3, 1e-4], 1e-3, "upper"),
        ("learning_rate", [1e-5, 1e-3, 1e-4], 1e-4, None),
        ("learning_rate", {"loguniform": [1e-5, 1e-3]}, 1.2e-5, "lower"),
        ("learning_rate", {"loguniform": [1e-5, 1e-3]}, 5e-5, None),
        ("num_iterations", {"randint": [1, 4]}, 3, "upper"),
        ("beta", [0, 0.1], 0, None),
        ("num_generations", [2, 4], 2, None),
        ("loss_type", ["dapo", "grpo"], "grpo", None),
        ("learning_rate", [1e-3], 1e-3, None),
    ],
)
def test_a_best_value_at_an_edge_is_named_if_there_is_room_beyond(key, written, value, side):
    said = list(edges(Space.parse({key: written}), board(trial("a", 50, values={key: value}))))
    assert [f"at the {side} edge" in sentence for sentence in said] == ([True] if side else [])
