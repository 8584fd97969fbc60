"""Successive halving on made-up learning curves."""

import itertools
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tune.definition.config import TuneConfig
from tune.definition.rungs import Rung, default_rungs, sampled_rows, stated_rungs
from tune.results.leaderboard import Leaderboard
from tune.results.outcome import Outcome
from tune.results.sweep_file import TrialRecord
from tune.trials.halving import due_trials

THREE = [Rung(1, 4), Rung(2, 2), Rung(4, 1)]


def evaluate(outcome, at, right, scattered=0):
    """`right` of 64 prompts are right. Trials that differ in `scattered` get other prompts right."""
    by_prompt = {position: float((position + scattered) % 64 < right) for position in range(64)}
    outcome.held_out[at], outcome.by_prompt[at] = right / 64, by_prompt


def halve(curves, rungs=THREE, sign=1, scatters=False, pick=lambda due: due, training=None):
    """Returns how far each trial got, and the trials. A curve has a result for each rung, or None to diverge there."""
    trials = {name: (TrialRecord(name, {}), Outcome(training=(training or {}).get(name, {}))) for name in curves}
    for _, outcome in trials.values():
        evaluate(outcome, 0, 0)
    while (due := due_trials(list(trials.values()), rungs, sign))[0]:
        records, until = due
        for record in pick(records):
            right = curves[record.name][[rung.at for rung in rungs].index(until)]
            if right is None:
                record.status = "diverged"
            else:
                evaluate(trials[record.name][1], until, right, 16 * list(curves).index(record.name) * scatters)
    return {name: outcome.evaluated_at for name, (_, outcome) in trials.items()}, list(trials.values())


def cost(rungs):
    """In whole runs."""
    spans = itertools.pairwise([Rung(0, 0), *rungs])
    return sum((rung.at - before.at) * rung.places for before, rung in spans) / rungs[-1].at


def test_the_best_go_on_even_if_they_come_last():
    curves = {"a": [0, 0, 0], "b": [10, 12, 14], "c": [20, 30, 40], "d": [30, 50, 60]}
    assert halve(curves)[0] == {"a": 1, "b": 1, "c": 2, "d": 4}
    assert halve({name: [64 - n for n in each] for name, each in curves.items()}, sign=-1)[0]["d"] == 4


@pytest.mark.parametrize(("rising", "winner"), [(38, "rising"), (20, "level")])
def test_a_rising_trial_is_preferred_only_within_the_noise(rising, winner):
    curves = {"level": [40, 40, 40], "rising": [10, rising, 60], "c": [0, 0, 0], "d": [0, 0, 0]}
    assert halve(curves, scatters=True)[0][winner] == 4


def test_the_training_reward_decides_between_equal_results():
    training = {"a": {1: 0.1, 2: 0.1}, "b": {1: 0.1, 2: 0.4}}
    assert halve({"a": [0, 9], "b": [0, 9]}, [Rung(2, 2), Rung(6, 1)], training=training)[0] == {"a": 2, "b": 6}


@pytest.mark.parametrize("key", ["learning_rate", "trl.learning_rate"])
def test_before_the_metric_moves_the_held_out_reward_decides_and_then_the_learning_rate(key):
    trials = []
    for name, rate, reward in [
        ("slow", 1e-6, 0.07),
        ("rising", 1e-5, 0.08),
        ("middle", 1e-4, 0.07),
        ("fast", 1e-3, 0.07),
    ]:
        training = {1: 0.2, 2: 0.1} if name == "rising" else {}
        outcome = Outcome(training=training, held_out_reward={0: 0.1, 2: reward})
        evaluate(outcome, 0, 0)
        evaluate(outcome, 2, 0)
        trials.append((TrialRecord(name, {key: rate}), outcome))
    due, _ = due_trials(trials, [Rung(2, 4), Rung(5, 2), Rung(16, 1)], 1)
    assert [record.name for record in due] == ["rising", "fast"]


@pytest.mark.parametrize("end", [None, 0, 31])
def test_a_trial_that_collapses_gives_its_place_to_the_next_best(end):
    reached, trials = halve({"a": [5, 6, 7], "b": [10, 12, 14], "c": [20, 30, 40], "d": [30, 50, end]})
    assert (reached["c"], reached["b"], reached["a"]) == (4, 2, 1)
    assert Leaderboard.of(trials, "eval/reward", 1).best.record.name == "c"


def test_if_all_the_fast_trials_collapse_a_slow_one_gets_its_turn():
    assert halve({"a": [1, 2, 3], "b": [5, 20, 50], "c": [20, 30, 0], "d": [30, 50, 0]})[0]["b"] == 4


def test_trials_from_before_a_new_first_rung_do_not_take_its_places_with_their_later_results():
    trials = [(TrialRecord(name, {}), Outcome()) for name in ("old", "older", "best", "second", "third")]
    for (_, outcome), at, right in zip(trials, (2, 2, 1, 1, 1), (30, 28, 20, 10, 0), strict=True):
        evaluate(outcome, at, right)
    due, until = due_trials(trials, THREE, 1)
    assert ([record.name for record in due], until) == (["best", "second"], 2)


curve = st.lists(st.integers(0, 64) | st.integers(0, 64) | st.none(), min_size=3, max_size=3)


@given(st.lists(curve, min_size=1, max_size=7), st.randoms())
def test_the_end_does_not_depend_on_the_order_of_results_and_a_sound_trial_gets_there(curves, random):
    named = {str(number): each for number, each in enumerate(curves)}
    in_turn, at_random = (halve(named, pick=pick)[0] for pick in (list, lambda due: [random.choice(due)]))
    finished = {name for name, reached in in_turn.items() if reached == 4}
    assert finished == {name for name, reached in at_random.items() if reached == 4}
    assert finished or all(None in each for each in curves)


def test_sixteen_trials_of_sixteen_steps_cost_under_four_runs():
    rungs = default_rungs(16, 1, 512, 32, 0, ())
    assert rungs == [Rung(64, 16), Rung(160, 4), Rung(512, 1)]
    assert cost(rungs) < 3.5


@given(st.integers(1, 500), st.integers(1, 4), st.integers(1, 300), st.sampled_from([8, 48]), st.floats(0, 1))
def test_rungs_lie_between_batches_after_the_warm_up_and_narrow_to_the_finalists(trials, finalists, units, unit, share):
    warmup = int(share * units * unit)
    rungs = default_rungs(trials, finalists, units * unit, unit, warmup, ())
    assert (rungs[0].places, rungs[-1].at) == (trials, units * unit)
    assert all(rung.at % unit == 0 and rung.at > warmup for rung in rungs[:-1])
    assert all(a.at < b.at and a.places >= b.places for a, b in itertools.pairwise(rungs))
    assert len(rungs) == 1 or rungs[-1].places == finalists
    assert default_rungs(trials, finalists, units * unit, unit, warmup, [rung.at for rung in rungs]) == rungs


def test_a_sweep_that_grows_keeps_its_rungs_unless_it_needs_more():
    assert [rung.at for rung in default_rungs(20, 1, 32, 1, 0, [2, 5, 16])] == [2, 5, 16, 32]
    assert [rung.at for rung in default_rungs(16, 1, 16, 1, 0, [5, 16])] == [2, 5, 16]


def test_stated_rungs_follow_the_two_keys():
    tune = TuneConfig(reduction_factor=3, min_evaluations=2)
    assert stated_rungs(tune, 16, 1, 160, 10) == [Rung(20, 16), Rung(60, 6), Rung(160, 2)]
    assert math.isclose(cost(stated_rungs(TuneConfig(), 16, 1, 16, 1)), 3)


def test_samples_are_nested_spread_over_the_file_and_sized_by_the_training_before_them():
    rows = sampled_rows([Rung(32, 16), Rung(832, 4), Rung(9000, 2), Rung(9999, 1)], [], range(1000), 2, seed=0)
    assert {at: len(each) for at, each in rows.items()} == {32: 16, 832: 100, 9000: 1000}
    assert set(rows[32]) < set(rows[832])
    assert max(rows[832]) > 500
