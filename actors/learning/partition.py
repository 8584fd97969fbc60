"""Cutting a batch into a share for each learner, and a share into micro-batches."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from actors.types import Batch, Sample


def shares(batch: Batch, learners: int) -> list[Batch]:
    """Neighbouring samples with about equal numbers of tokens. Nothing has to divide, and a share may be empty."""
    sizes = [len(sample.prompt_ids) + len(sample.completion.ids) for sample in batch.samples]
    parts: list[list[Sample]] = [[] for _ in range(learners)]
    total, before = sum(sizes), 0
    for sample, size in zip(batch.samples, sizes, strict=True):
        parts[(2 * before + size) * learners // (2 * total)].append(sample)  # by where the sample's middle falls
        before += size
    return [replace(batch, samples=tuple(part)) for part in parts]


def micro_batches(
    samples: Sequence[Sample], budget: int, footprint: Callable[[Sequence[Sample]], int]
) -> list[list[Sample]]:
    """Runs of samples whose `footprint` is within the budget. A sample that is over it goes alone."""
    batches: list[list[Sample]] = []
    # This order keeps a prompt's samples together and similar lengths side by side.
    for sample in sorted(samples, key=lambda s: (len(s.prompt_ids), s.prompt_ids, len(s.completion.ids))):
        if batches and footprint([*batches[-1], sample]) <= budget:
            batches[-1].append(sample)
        else:
            batches.append([sample])
    return batches
