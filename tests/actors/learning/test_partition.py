from collections import Counter
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from actors.learning.forward import padded_batches, tokens_read, tree_batches
from actors.learning.learners import shares
from actors.types import Batch
from tests.learners import random_samples

SAMPLES = st.builds(random_samples, st.integers(0, 6), st.integers(1, 7), st.integers(0, 100))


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


def distinct_beginnings(batch):
    return len({tokens[: end + 1] for tokens in map(tokens_read, batch) for end in range(len(tokens))})


def with_padding(batch):
    return len(batch) * max(len(tokens_read(sample)) for sample in batch)


@pytest.mark.parametrize(("cut", "positions"), [(tree_batches, distinct_beginnings), (padded_batches, with_padding)])
@given(samples=SAMPLES, budget=st.integers(1, 300))
def test_micro_batches_hold_every_sample_once_and_fill_the_budget(cut, positions, samples, budget):
    batches = cut(samples, budget)
    assert Counter(sample for batch in batches for sample in batch) == Counter(samples)
    assert all(len(batch) == 1 or positions(batch) <= budget for batch in batches)
    assert all(positions([*batch, after[0]]) > budget for batch, after in pairwise(batches))
