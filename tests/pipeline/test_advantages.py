import math
import statistics
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from actors.errors import RunError
from actors.scoring.scorer import Failure
from actors.types import Batch
from pipeline.health import Health
from tests.learners import random_samples
from tests.scored import scored_batch

FAILED = Failure("no judge")
NUMBERS = st.floats(-100, 100)
OPTIONS = st.sampled_from(
    [{"scale_rewards": scale} for scale in ("group", "batch", "none")]
    + [{"multi_objective_aggregation": "normalize_then_sum"}]
)


def tables(scores):
    return st.lists(st.lists(st.lists(scores, min_size=4, max_size=4), min_size=2, max_size=2), min_size=1, max_size=3)


def advantages(batch):
    return [record["advantage"] for record in batch.records()]


def test_a_failure_is_not_a_zero():
    batch = scored_batch([[[FAILED, 2, 2, 2], [1, 1, 1, 1]]])
    assert advantages(batch) == [0, 0, 0, 0]
    assert all(math.isfinite(value) for value in batch.metrics().values())
    expected = {"reward": 3, "reward_std": 0, "rewards/r0": 2, "rewards/r1": 1, "reward_failures/r0": 1}
    assert {name: batch.metrics()[name] for name in expected} == expected
    for_learner = Batch.of(batch.samples())
    assert (for_learner.rows, for_learner.tokens) == (3, 6)


def test_none_means_that_a_reward_does_not_apply():
    batch = scored_batch([[[None, 2, None], [1, 1, None]]], weights=[1, 2], scale_rewards="none")
    assert [record["reward"] for record in batch.records()] == [2, 4, None]
    assert [sample.advantage for sample in batch.samples()] == [-1, 1, 0]


def test_uniform_groups_have_no_spread_and_draw_a_warning(caplog):
    batch = scored_batch([[[0, 0, 0, 0]], [[1, 1, 1, 1]]])
    assert (batch.metrics()["reward"], batch.metrics()["reward_std"]) == (0.5, 0)
    Health(batches=10).check(batch, step=1)
    assert "Nothing is learned at step 1: reward_std is 0" in caplog.text


def test_one_uniform_batch_in_a_healthy_run_is_no_warning_but_three_are(caplog):
    health, varied, uniform = Health(batches=10), scored_batch([[[0, 1]]]), scored_batch([[[1, 1]]])
    for step, batch in enumerate([varied, uniform, varied, uniform, uniform, uniform, uniform], 1):
        health.check(batch, step)
    assert [record.args[0] for record in caplog.records] == [6]


def test_masking_every_completion_draws_a_warning(caplog):
    cut_off = [replace(s, completion=replace(s.completion, finish_reason="length")) for s in random_samples(1, 2)]
    Health(batches=10).check(scored_batch([[[0, 1]]], cut_off, mask_truncated_completions=True), step=1)
    assert "Raise trl.max_completion_length" in caplog.text


def test_failures_stop_the_run_only_when_they_persist():
    health, failing, patchy = Health(batches=10), scored_batch([[[FAILED] * 2]]), scored_batch([[[FAILED, 1]]])
    for step, batch in enumerate([failing, failing, patchy, failing, failing], 1):
        health.check(batch, step)
    with pytest.raises(RunError, match=r"'r0' keeps failing.*no judge"):
        health.check(failing, 6)
    with pytest.raises(RunError):
        Health(batches=1).check(failing, 1)


@given(st.lists(NUMBERS, min_size=2, max_size=16))
def test_advantages_are_standard_scores(rewards):
    expected = [(r - statistics.mean(rewards)) / (statistics.stdev(rewards) + 1e-4) for r in rewards]
    assert advantages(scored_batch([[rewards]])) == pytest.approx(expected, abs=1e-6)


@given(NUMBERS, st.integers(2, 16), OPTIONS)
def test_equal_rewards_give_exactly_zero(reward, size, options):
    assert advantages(scored_batch([[[reward] * size]], **options)) == [0] * size


@given(tables(NUMBERS | st.none() | st.just(FAILED)), OPTIONS)
def test_advantages_are_finite_and_balanced_whatever_fails(table, options):
    batch = scored_batch(table, **options)
    assert sum(advantages(batch)) == pytest.approx(0, abs=1e-6)
    assert all(value is None or math.isfinite(value) for value in batch.metrics().values())


@given(tables(NUMBERS), NUMBERS, OPTIONS)
def test_a_failed_completion_changes_nothing_for_the_others(table, other_score, options):
    with_failures = [[[*first, FAILED], [*second, other_score]] for first, second in table]
    expected, actual = ([s.advantage for s in scored_batch(t, **options).samples()] for t in (table, with_failures))
    assert actual == pytest.approx(expected, abs=1e-6)
