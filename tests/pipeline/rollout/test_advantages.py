import math
import re
import statistics
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from actors.errors import FailingRewardError
from actors.scoring.calls import Failure
from actors.scoring.config import RewardConfig
from actors.types import Batch
from pipeline.config.schema import TrlConfig
from pipeline.monitor.health import Health, unavailable
from pipeline.rollout.batch import ScoredBatch, is_flat
from tests.learners import random_samples
from tests.scored import scored_batch

FAILED, REFUSED = Failure("no judge"), Failure("a filter refuses it", by_text=True)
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
    assert ["at step 6:" in message for message in caplog.messages] == [True]


def test_masking_every_completion_draws_a_warning(caplog):
    cut_off = [replace(s, completion=replace(s.completion, finish_reason="length")) for s in random_samples(1, 2)]
    Health(batches=10).check(scored_batch([[[0, 1]]], cut_off, mask_truncated_completions=True), step=1)
    assert "Raise trl.max_completion_length" in caplog.text


def test_failures_stop_the_run_only_when_they_persist():
    health, failing, patchy = Health(batches=10), scored_batch([[[FAILED] * 2]]), scored_batch([[[FAILED, 1]]])
    for step, batch in enumerate([failing, failing, patchy, failing, failing], 1):
        assert not health.check(batch, step).fail
    assert re.search(r"'r0' keeps failing.*no judge", str(health.check(failing, 6).fail))
    assert isinstance(Health(batches=1).check(failing, 1).fail, FailingRewardError)


@given(st.lists(NUMBERS, min_size=2, max_size=16))
def test_advantages_are_standard_scores(rewards):
    expected = [(r - statistics.mean(rewards)) / (statistics.stdev(rewards) + 1e-4) for r in rewards]
    assert advantages(scored_batch([[rewards]])) == pytest.approx(expected, abs=1e-6)


@given(NUMBERS, st.integers(2, 16), OPTIONS)
def test_equal_rewards_give_exactly_zero(reward, size, options):
    assert advantages(scored_batch([[[reward] * size]], **options)) == [0] * size


@given(tables(NUMBERS | st.none() | st.sampled_from([FAILED, REFUSED])), OPTIONS)
def test_advantages_are_finite_and_balanced_whatever_fails(table, options):
    batch = scored_batch(table, **options)
    assert sum(advantages(batch)) == pytest.approx(0, abs=1e-6)
    assert all(value is None or math.isfinite(value) for value in batch.metrics().values())


@given(tables(NUMBERS), NUMBERS, OPTIONS)
def test_a_failed_completion_changes_nothing_for_the_others(table, other_score, options):
    with_failures = [[[*first, FAILED], [*second, other_score]] for first, second in table]
    expected, actual = ([s.advantage for s in scored_batch(t, **options).samples()] for t in (table, with_failures))
    assert actual == pytest.approx(expected, abs=1e-6)


@given(tables(NUMBERS), NUMBERS | st.just(FAILED), st.sampled_from([[1, 1], [-2, 0.1], [0.01, 5]]), OPTIONS)
def test_a_completion_that_makes_a_reward_fail_ranks_last_and_is_trained_on(table, other_score, weights, options):
    with_failures = [[[*first, REFUSED], [*second, other_score]] for first, second in table]
    batch = scored_batch(with_failures, weights=weights, **options)
    records, samples = list(batch.records()), batch.samples()
    assert len(samples) == 5 * len(table)
    for start in range(0, len(samples), 5):
        *scored, refused = (sample.advantage for sample in samples[start : start + 5])
        assert refused < min(0, *scored)
        assert records[start + 4]["reward"] < min(record["reward"] for record in records[start : start + 4])


def test_a_failure_is_as_far_below_the_lowest_as_the_highest_is_above_and_at_least_the_largest_weight():
    batch = scored_batch([[[1, 4, REFUSED, FAILED]], [[1, 1, 1, REFUSED]]], weights=[2], scale_rewards="none")
    assert [record["reward"] for record in batch.records()] == [2, 8, -4, None, 2, 2, 2, 0]
    assert [sample.advantage for sample in batch.samples()] == [0, 6, -6, 0.5, 0.5, 0.5, -1.5]


@given(tables(NUMBERS | st.none() | st.sampled_from([FAILED, REFUSED])), OPTIONS)
def test_a_reward_of_weight_0_has_no_effect_on_training(table, options):
    watched = scored_batch(table, weights=[1, 0], **options)
    alone = scored_batch([[first] for first, _ in table], **options)
    assert watched.samples() == alone.samples()
    assert watched.metrics()["reward"] == alone.metrics()["reward"]
    flat = [[is_flat(group, batch.rewards, TrlConfig()) for group in batch.groups] for batch in (watched, alone)]
    assert flat[0] == flat[1]


def test_a_reward_of_weight_0_stops_no_run_and_is_still_reported(caplog):
    spent = Failure("its budget is spent", stops_the_run=True)
    batch = scored_batch([[[0, 1], [spent, spent]]], weights=[1, 0])
    assert (Health(batches=1).check(batch, 1).fail, unavailable(batch)) == (None, None)
    assert "'r1' keeps failing" in caplog.text
    assert batch.metrics()["reward_failures/r1"] == 2
    assert "budget is spent" in unavailable(batch, in_training=False)


@pytest.mark.parametrize("huge", [1e40, 1e200, -1e200, 1.7e308])
@pytest.mark.parametrize(
    "options", [{}, {"scale_rewards": "batch"}, {"multi_objective_aggregation": "normalize_then_sum"}]
)
def test_a_huge_score_gives_standard_scores_too(huge, options):
    batch = scored_batch([[[huge, 0, 0, 0]]], weights=[3], **options)
    assert advantages(batch) == pytest.approx([math.copysign(1, huge) * a for a in (1.5, -0.5, -0.5, -0.5)], abs=1e-3)
    assert all(math.isfinite(value) for value in batch.metrics().values())


def test_huge_scores_neither_overflow_the_learner_nor_hide_a_failure():
    unscaled = scored_batch([[[1e200, 0, 0, 0]]], scale_rewards="none")
    assert [sample.advantage for sample in unscaled.samples()] == pytest.approx([1e9, -1e9 / 3, -1e9 / 3, -1e9 / 3])
    assert advantages(scored_batch([[[1e200, 1e200, 1e200, REFUSED]]])) == pytest.approx([0.5, 0.5, 0.5, -1.5])


def test_an_evaluation_counts_every_prompt():
    batch = scored_batch([[[1]]] * 2 + [[[FAILED]]] * 8, evaluation=True)
    assert [batch.metrics()[name] for name in ("reward", "rewards/r0", "reward_failures/r0")] == [0.2, 0.2, 8]
    last = list(batch.records())[-1]
    assert (last["reward"], last["rewards"], last["failures"]) == (0, {"r0": 0}, {"r0": "no judge"})


@pytest.mark.parametrize(
    ("keys", "worst"),
    [({}, -2), ({"clip": (-5, None)}, -5), ({"weight": -1}, 3), ({"weight": -1, "clip": (None, 4)}, 4)],
)
def test_a_failure_in_an_evaluation_gets_the_rewards_worst_score(keys, worst):
    groups = scored_batch([[[3]], [[-2]], [[None]], [[FAILED]]], evaluation=True).groups
    batch = ScoredBatch(groups, [RewardConfig(fn="length", name="r0", **keys)], TrlConfig())
    assert [record["rewards"]["r0"] for record in batch.records()] == [3, -2, None, worst]
