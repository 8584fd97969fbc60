import math
from array import array
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from actors.learning.forward import tokens_read
from actors.learning.micro_batches import PassLimits, deal
from actors.types import Completion, Prompt, Sample
from tests.learners import sample_of

TOKENS = st.lists(st.integers(0, 2), min_size=1, max_size=12).map(tuple)  # so few kinds that rows often begin alike
GROUPS = st.lists(st.tuples(TOKENS, st.lists(TOKENS, min_size=1, max_size=6)), max_size=6)
SAMPLES = GROUPS.map(lambda groups: [sample_of(prompt, ids) for prompt, completions in groups for ids in completions])
LIMITS = st.builds(
    PassLimits, st.integers(1, 150), st.booleans(), st.sampled_from([1, 4096]), st.sampled_from([60, math.inf])
)


def positions(part, limits):
    """As the forward pass lays them out."""
    rows = [tokens_read(sample) for sample in part]
    if limits.is_tree:
        return len({row[: end + 1] for row in rows for end in range(len(row))})
    return len(rows) * max(map(len, rows))


@given(SAMPLES, st.integers(1, 5), LIMITS)
def test_rounds_hold_every_sample_once_within_the_budget(samples, learners, limits):
    rounds = deal(samples, learners, limits)
    assert all(len(parts) == learners and parts[0] for parts in rounds)
    assert all(all(parts) for parts in rounds[:-1])
    parts = [part for parts in rounds for part in parts if part]
    assert Counter(sample for part in parts for sample in part) == Counter(samples)
    assert all(len(part) == 1 or positions(part, limits) <= limits.tokens for part in parts)
    assert not limits.is_tree or all(sum(len(tokens_read(sample)) for sample in part) <= limits.keys for part in parts)


@given(SAMPLES.filter(bool), st.booleans())
def test_one_learner_makes_one_pass_over_what_fits_easily(samples, is_tree):
    assert len(deal(samples, 1, PassLimits(1000, is_tree, 4096))) == 1


def lognormal_batch(seed, completions, prompt, median, longest):
    """Groups of 8, of which 30% were flat. A completion's length depends on its prompt, and on chance."""
    rng, samples = np.random.default_rng(seed), []
    for _ in range(rng.binomial(completions // 8, 0.7)):
        ids = (1, 2, 3, *rng.integers(4, 9999, int(prompt * rng.uniform(0.7, 1.3))).tolist())
        for length in (median * rng.lognormal(0, 0.6) * rng.lognormal(0, 0.5, 8)).clip(2, longest).astype(int):
            tokens = array("i", rng.integers(4, 9999, length, dtype=np.int32).tobytes())
            samples.append(Sample(Completion(Prompt(ids), tokens, (), (), "stop"), 1.0))
    return samples


def flops(part, is_tree=True):
    """Of Qwen3-8B's forward pass: its layers' weights, attention, and the head on completions."""

    def layers(length):
        return 2 * 6.95e9 * length + 4 * 36 * 4096 * length**2 / 2

    head = 2 * 0.62e9 * sum(len(sample.completion.ids) for sample in part)
    lengths = [(len(sample.prompt_ids), len(sample.completion.ids) - 1) for sample in part]
    if not is_tree:
        return head + len(part) * layers(max(map(sum, lengths), default=0))
    prompts = sum(layers(len(prompt)) for prompt in {sample.prompt_ids for sample in part})
    return head + prompts + sum(layers(prompt + completion) - layers(prompt) for prompt, completion in lengths)


@pytest.mark.parametrize(
    ("completions", "prompt", "median", "longest", "is_tree", "least"),
    [
        (256, 200, 1500, 4096, True, 0.97),
        (512, 200, 4000, 16_384, True, 0.97),
        (512, 200, 300, 1024, True, 0.97),
        (512, 4000, 200, 1024, True, 0.85),  # a group is hardly worth splitting, and each learner has only three
        (512, 200, 1500, 4096, False, 0.85),  # padded rows
    ],
)
def test_16_learners_that_wait_for_each_other_on_every_pass_are_kept_at_work(
    completions, prompt, median, longest, is_tree, least
):
    at_work, needed = [], []
    for seed in range(30):
        samples = lognormal_batch(seed, completions, prompt, median, longest)
        rounds = deal(samples, 16, PassLimits(16_384, is_tree, 4096))
        costs = np.array([[flops(part, is_tree) for part in parts] for parts in rounds])
        at_work.append(costs.sum() / (16 * costs.max(axis=1).sum()))
        needed.append(flops(samples) / costs.sum())
    print(f"at work: {np.mean(at_work):.1%}, at least {min(at_work):.1%}. Of that work, needed: {np.mean(needed):.1%}")
    assert np.mean(at_work) >= least
    assert np.mean(needed) >= 0.85, "the learners are busy with padding, or with prompts that others compute too"
