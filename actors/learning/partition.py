"""Cutting a batch into a share for each learner."""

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
