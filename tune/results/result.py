"""A value of the sweep's metric, and how two values compare on the prompts that both were measured on."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from pipeline.report.intervals import Estimate, difference, estimate_over_runs

_ROUNDING = 1e-9


@dataclass(frozen=True)
class Result:
    estimate: Estimate
    runs: Sequence[dict[int, float]]  # each seed's metric by prompt, or empty if only the mean is known
    sign: int  # -1 if less is better

    @classmethod
    def of(cls, mean: float | None, runs: Sequence[dict[int, float]], sign: int) -> "Result | None":
        """`mean` stands in if no run has its values by prompt."""
        runs = [run for run in runs if run]
        if runs:
            return cls(estimate_over_runs(_values(runs, _common_prompts(runs))), runs, sign)
        return None if mean is None else cls(Estimate(mean, -math.inf, math.inf), [], sign)

    @property
    def merit(self) -> float:
        """The mean, signed so that more is better."""
        return self.sign * self.estimate.mean

    def lead_over(self, other: "Result") -> float:
        gaps = self._gaps(other)
        lead = statistics.fmean(gaps) if gaps else self.merit - other.merit
        return lead if abs(lead) > _ROUNDING else 0

    def is_clearly_below(self, other: "Result") -> bool:
        """Whether the gap exceeds one standard error. With two, 0 of 3 prompts would pass for 2 of 3."""
        gap = other.lead_over(self)
        if gap <= 0:
            return False
        gaps = self._gaps(other)
        return len(gaps) < 2 or gap > statistics.stdev(gaps) / math.sqrt(len(gaps)) + _ROUNDING

    def differs_from(self, other: "Result") -> bool:
        """Whether the 95% interval of their difference leaves out 0."""
        pair = self._paired(other)
        return pair is not None and difference(*pair).excludes_zero

    def _gaps(self, other: "Result") -> list[float]:
        """Returns the lead over `other` on each prompt."""
        pair = self._paired(other)
        if not pair:
            return []
        ours, theirs = (map(statistics.fmean, zip(*side, strict=True)) for side in pair)
        return [self.sign * (a - b) for a, b in zip(ours, theirs, strict=True)]

    def _paired(self, other: "Result") -> tuple[list[list[float]], list[list[float]]] | None:
        prompts = _common_prompts([*self.runs, *other.runs]) if self.runs and other.runs else []
        return (_values(self.runs, prompts), _values(other.runs, prompts)) if prompts else None


def _common_prompts(runs: Sequence[dict[int, float]]) -> list[int]:
    return sorted(set(runs[0]).intersection(*runs[1:]))


def _values(runs: Sequence[dict[int, float]], prompts: Sequence[int]) -> list[list[float]]:
    return [[run[prompt] for prompt in prompts] for run in runs]
