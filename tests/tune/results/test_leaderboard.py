import csv
import io
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tune.results.leaderboard import Leaderboard, leaderboard_cells, live_table, trials_csv
from tune.results.outcome import Outcome
from tune.results.sweep_file import TrialRecord


def trial(name, right, at=96, status="completed", values=None, base=6, of=64, **more):
    before, after = ({position: float(position < count) for position in range(of)} for count in (base, right))
    held_out = {0: base / of, at: right / of}
    outcome = Outcome(used=at, held_out=held_out, by_prompt={0: before, at: after}, kl=0.1, length=5.0)
    return TrialRecord(name, values or {"beta": 0}, status=status, **more), outcome


def board(*trials, mode="max"):
    return Leaderboard.of(trials, "eval/reward", 1 if mode == "max" else -1)


def names(found):
    return [row.record.name for row in found.rows]


def test_trials_rank_by_their_last_result_and_faults_are_not_ranked():
    early, diverged = trial("early", 20, at=32, status="stopped"), trial("nan", 64, status="diverged")
    found = board(diverged, early, trial("low", 10), (TrialRecord("later", {"beta": 0}), Outcome()), trial("high", 40))
    assert names(found) == ["high", "early", "low", "nan", "later"]
    assert [row.rank for row in found.rows] == [1, 2, 3, None, None]
    assert "leads every trial" in found.verdict()
    assert names(board(trial("low", 10), trial("high", 40), mode="min")) == ["low", "high"]


@pytest.mark.parametrize(("ended", "stopped", "of"), [(0, 45, 64), (0, 2, 3), (0, 1, 1)])
def test_a_trial_that_collapsed_loses_to_one_that_was_stopped(ended, stopped, of):
    found = board(trial("long", ended, base=0, of=of), trial("short", stopped, 32, "stopped", base=0, of=of))
    assert found.best.record.name == "short"
    assert "Its figure is from 32 completions" in found.verdict()


def test_the_trial_that_ran_on_wins_if_it_is_as_good_but_for_noise_and_beat_the_base():
    assert names(board(trial("short", 45, 32, "stopped"), trial("long", 44))) == ["long", "short"]
    assert names(board(trial("short", 45, 32, "stopped", base=44), trial("long", 44, base=44))) == ["short", "long"]


@pytest.mark.parametrize(("right", "mode", "has_winner"), [(10, "max", False), (30, "max", True), (50, "min", False)])
def test_the_verdict_says_if_nothing_beat_the_base_model(right, mode, has_winner):
    found = board(trial("a", right, base=30), mode=mode)
    assert found.verdict().startswith("No trial beat the base model, whose eval/reward is 0.469.")
    assert bool(found.best) == has_winner


@given(
    st.lists(st.tuples(st.integers(0, 64), st.sampled_from([32, 64, 96])), min_size=1, max_size=6), st.integers(0, 64)
)
def test_a_winner_is_never_more_than_one_prompt_below_another_trial_or_the_base(trials, base):
    found = board(*(trial(str(n), right, at, base=base) for n, (right, at) in enumerate(trials)))
    most = max(right for right, _ in trials)
    if most >= base:
        assert found.best
    if found.best:
        assert found.best.pooled.estimate.mean * 64 >= max(most, base) - 1


def test_a_trial_that_was_evaluated_on_easy_prompts_is_compared_on_those_alone():
    record, outcome = trial("sampled", 14, at=32, status="stopped")
    sampled = {position: value for position, value in outcome.by_prompt[32].items() if position < 16}
    found = board((record, replace(outcome, by_prompt=outcome.by_prompt | {32: sampled})), trial("long", 32))
    assert [(row.record.name, row.result.estimate.mean) for row in found.rows] == [("long", 0.5), ("sampled", 0.875)]
    assert [row["prompts"] for row in csv.DictReader(io.StringIO(trials_csv(found, [])))] == ["64", "16"]


def test_leaders_that_cannot_be_told_apart_are_named():
    found = board(trial("a", 50), trial("b", 48), trial("c", 10))
    assert [row.is_tied for row in found.rows] == [False, True, False]
    assert "a leads, but it cannot be told apart from b:" in found.verdict()


def test_other_seeds_can_overturn_a_lucky_leader():
    repeats = [trial("a2", 20, seed=1, repeats="a"), trial("b2", 46, seed=1, repeats="b")]
    found = board(trial("a", 60), trial("b", 44), *repeats)
    assert names(found) == ["b", "b2", "a", "a2"]
    assert (found.best.pooled.estimate.mean, found.best.own.estimate.mean) == (45 / 64, 44 / 64)
    assert found.rows[2].is_tied


def test_text_in_the_csv_stays_text():
    found = board(trial("a", 32, values={"x": '=cmd|"a,b"\n', "y": -1.5}, error="@SUM(1)"))
    (row,) = csv.DictReader(io.StringIO(trials_csv(found, ["x", "y"])))
    assert (row["x"], row["y"], row["error"]) == ('\'=cmd|"a,b"\n', "-1.5", "'@SUM(1)")
    assert float(row["ci_low"]) < float(row["metric"]) == 0.5 < float(row["ci_high"])


def test_the_csv_gives_the_judges_tokens_and_cost_as_plain_numbers():
    record, outcome = trial("a", 32)
    found = board((record, replace(outcome, judge_counts={"input_tokens": 33000.0, "cost": 0.1 + 0.2})))
    (row,) = csv.DictReader(io.StringIO(trials_csv(found, [])))
    assert (row["judge_input_tokens"], row["judge_cost"], row["judge_rejections"]) == ("33000", "0.3", "")


def test_a_narrow_live_table_gives_up_keys_before_the_metric():
    values = {"modules": ["q_proj", "k_proj", "v_proj", "o_proj"], "beta": 0.04}
    table = live_table(*leaderboard_cells(board(trial("a", 32, values=values)), list(values)), 50, 24)
    assert table.plain.splitlines()[1].split() == ["1", "a", "completed", "0.500"]


def test_the_verdict_says_what_the_best_figure_leaves_out():
    assert "gain over the base model's 0.094 is within" in board(trial("a", 7)).verdict()
    lost = trial("a2", 0, status="diverged", seed=1, repeats="a", error="not finite")
    assert "With seed 1 it diverged (a2)" in board(trial("a", 60), trial("b", 40), lost).verdict()


def test_a_sweep_without_a_result_says_why():
    trial_record, outcome = trial("a", 64)
    assert (
        "no value on any held-out prompt"
        in board((trial_record, replace(outcome, held_out={96: None}, by_prompt={}))).why_no_result()
    )
    assert "time_budget_s" in board((trial_record, Outcome())).why_no_result()
    assert "a bug" in board(trial("a", 1, status="failed", error="a bug")).why_no_result()


@pytest.mark.parametrize("width", [80, 100, 160])
def test_the_live_table_fits_the_terminal_with_whole_values_and_the_running_trial(width):
    values = {"beta": 0.04, "num_generations": 16, "learning_rate": 1.234e-05}
    trials = [trial(f"trial-{n:03d}", 60 - n, values=values) for n in range(40)]
    found = board(*trials, (TrialRecord("trial-040", values, status="running"), Outcome()))
    lines = live_table(*leaderboard_cells(found, list(values)), width, 24).plain.splitlines()
    assert max(map(len, lines)) <= width
    assert len(lines) < 24
    assert lines[1].split()[:8] == ["1", "trial-000", "0.04", "16", "1.234e-05", "completed", "96", "0.938"]
    assert ("running" in lines[-2], lines[-1]) == (True, "and 20 more")
    assert ("num_generations" in lines[0]) == (width == 160)
