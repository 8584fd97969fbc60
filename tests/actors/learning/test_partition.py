from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from actors.learning.forward import Forward
from actors.learning.partition import micro_batches, shares
from actors.types import Batch
from tests.learners import random_samples
from tests.tiny import make_model

SAMPLES = st.builds(random_samples, st.integers(0, 6), st.integers(1, 7), st.integers(0, 100))
FOOTPRINT = Forward(make_model().config).footprint


def size(sample):
    return len(sample.prompt_ids) + len(sample.completion.ids)


@given(SAMPLES, st.integers(1, 9))
def test_shares_hold_every_sample_once_and_are_balanced_whatever_divides(samples, learners):
    batch = Batch.of(samples)
    parts = shares(batch, learners)
    assert len(parts) == learners
    assert [sample for part in parts for sample in part.samples] == samples
    for part in parts:
        assert (part.rows, part.tokens) == (batch.rows, batch.tokens)
        assert sum(map(size, part.samples)) <= sum(map(size, samples)) / learners + max(map(size, samples), default=0)


@given(SAMPLES, st.integers(1, 300))
def test_micro_batches_hold_every_sample_once_within_the_budget(samples, budget):
    batches = micro_batches(samples, budget, FOOTPRINT)
    assert Counter(sample for batch in batches for sample in batch) == Counter(samples)
    assert all(len(batch) == 1 or FOOTPRINT(batch) <= budget for batch in batches)
