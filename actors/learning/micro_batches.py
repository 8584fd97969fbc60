"""Cutting a learner's samples into passes that each compute at most a budget of positions.

A sample that is over the budget goes alone.
"""

from collections.abc import Sequence

from actors.kernels.prefix_tree import in_common
from actors.types import Sample


def tokens_read(sample: Sample) -> tuple[int, ...]:
    """What the model is run on. The last token predicts nothing."""
    return (*sample.prompt_ids, *sample.completion.ids[:-1])


def tree_batches(samples: Sequence[Sample], budget: int) -> list[list[Sample]]:
    """For passes that compute a shared beginning once."""
    batches: list[list[Sample]] = []
    before: tuple[int, ...] = ()
    size = 0
    for sample in sorted(samples, key=tokens_read):  # so each shares the most with the one before it
        tokens = tokens_read(sample)
        size += len(tokens) - in_common(before, tokens)
        if not batches or size > budget:
            batches.append([])
            size = len(tokens)
        batches[-1].append(sample)
        before = tokens
    return batches


def padded_batches(samples: Sequence[Sample], budget: int) -> list[list[Sample]]:
    """For passes that pad each sample to the longest."""
    batches: list[list[Sample]] = []
    for sample in sorted(samples, key=lambda sample: len(tokens_read(sample))):
        if not batches or (len(batches[-1]) + 1) * len(tokens_read(sample)) > budget:
            batches.append([])
        batches[-1].append(sample)
    return batches
