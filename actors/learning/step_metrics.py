"""The metrics of one optimiser step, from those of its micro-batches on all ranks."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from accelerate.utils import gather_object

from actors.types import Metrics

_CLIPPING = ("clip_ratio/low_mean", "clip_ratio/high_mean", "clip_ratio/region_mean", "cispo_clip_ratio")
_EXTREMES = {"min": min, "max": max}


class StepMetrics:
    def __init__(self, sequence_level: bool) -> None:
        self._sequence_level = sequence_level  # clipping is then a share of rows, not of tokens
        self._values: list[tuple[str, float, int]] = []  # with the number of things that each is a mean of

    def add(self, logged: Mapping[str, list[float]], gaps: torch.Tensor, rows: int) -> None:
        """One micro-batch: what TRL's loss logged, and each token's log-probability minus the sampler's."""
        tokens = len(gaps)
        if not tokens:
            return
        for name in ("kl", "entropy", "aux_loss", *_CLIPPING):
            if name in logged:
                count = rows if self._sequence_level and name in _CLIPPING else tokens
                self._values.append((name, logged[name][0], count))
        sampling = {
            "sampling_logp_difference/mean": gaps.abs().mean(),
            "sampling_logp_difference/max": gaps.abs().max(),
            "importance_sampling_ratio/min": gaps.exp().min(),
            "importance_sampling_ratio/mean": gaps.exp().mean(),
            "importance_sampling_ratio/max": gaps.exp().max(),
        }
        self._values += [(f"sampling/{name}", value.item(), tokens) for name, value in sampling.items()]

    def add_sampled_kl(self, gaps: torch.Tensor) -> None:
        """`gaps` are the reference's log-probabilities minus the sampler's. The estimator is that of TRL's loss."""
        if len(gaps):
            self._values.append(("sampled_kl", (gaps.exp() - gaps - 1).mean().item(), len(gaps)))

    def reduce(self) -> Metrics:
        """Every rank must call this, once per step."""
        if torch.cuda.is_initialized():
            self._values.append(("learner_memory_gb/max", torch.cuda.max_memory_allocated() / 1e9, 1))
            torch.cuda.reset_peak_memory_stats()
        by_name = defaultdict(list)
        for name, value, count in gather_object(self._values):
            by_name[name].append((value, count))
        metrics: Metrics = {}
        for name, pairs in by_name.items():
            if extreme := _EXTREMES.get(name.rpartition("/")[2]):
                metrics[name] = extreme(value for value, _ in pairs)
            else:
                metrics[name] = sum(value * count for value, count in pairs) / sum(count for _, count in pairs)
        return metrics
