"""The metrics of one optimiser step, from those of its micro-batches on all ranks."""

from collections.abc import Mapping, Sequence

import torch
from accelerate.utils import gather_object

from actors.types import Metrics

_CLIPPING = ("clip_ratio/low_mean", "clip_ratio/high_mean", "clip_ratio/region_mean", "cispo_clip_ratio")


def loss_metrics(
    logged: Mapping[str, list[float]], tokens: Sequence[int], rows: Sequence[int], sequence_level: bool
) -> Metrics:
    """Weight TRL's means for each micro-batch, which already span the ranks, by what each is a mean of."""
    weights = dict.fromkeys(("kl", "entropy", "aux_loss"), tokens)
    weights |= dict.fromkeys(_CLIPPING, rows if sequence_level else tokens)
    return {
        name: sum(value * n for value, n in zip(logged[name], counts, strict=True)) / sum(counts)
        if any(tokens)
        else None
        for name, counts in weights.items()
        if name in logged
    }


def sampling_metrics(gaps: torch.Tensor) -> Metrics:
    """How far the sampler was from the learner. `gaps` is the learner's log-probability less the sampler's."""
    mine = []
    if len(gaps):
        sizes, ratios = gaps.abs(), gaps.exp()
        mine = [
            [len(gaps), *torch.stack([sizes.sum(), ratios.sum(), sizes.max(), ratios.min(), ratios.max()]).tolist()]
        ]
    ranks = gather_object(mine)
    if not ranks:
        return {}
    count, gap_sum, ratio_sum, gap_max, ratio_min, ratio_max = zip(*ranks, strict=True)
    return {
        "sampling/sampling_logp_difference/mean": sum(gap_sum) / sum(count),
        "sampling/sampling_logp_difference/max": max(gap_max),
        "sampling/importance_sampling_ratio/min": min(ratio_min),
        "sampling/importance_sampling_ratio/mean": sum(ratio_sum) / sum(count),
        "sampling/importance_sampling_ratio/max": max(ratio_max),
    }
