"""Where successive halving compares its trials, how many reach each of those rungs, and on how many prompts."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tune.definition.config import TuneConfig

# By default, about one trial in four goes on from a rung, and trains three times as far.
_REDUCTION = 4
_GROWTH = 3

# A held-out completion takes nearly as long as a trained one, so this keeps evaluation under a fifth of the time.
_TRAINED_PER_EVALUATED = 4
_FEWEST_PROMPTS = 16


@dataclass(frozen=True)
class Rung:
    at: int  # training completions
    places: int  # the number of trials that train this far


def default_rungs(
    trials: int, finalists: int, total: int, unit: int, warmup: int, earlier: Sequence[int]
) -> list[Rung]:
    """Returns the rungs up to the run's end. Each lies at a multiple of `unit` completions, and after the warm-up.

    `earlier` holds the rungs of the sweep before it grew. They are kept if they are enough, so that new trials are
    compared with old ones after the same amount of training.
    """
    if trials <= finalists:
        return [Rung(total, trials)]
    cuts = max(1, round(math.log(trials / finalists, _REDUCTION)))
    counts, previous = [], warmup
    for power in range(cuts, 0, -1):
        previous = max(round(total / _GROWTH**power / unit), previous // unit + 1) * unit
        counts.append(previous)
    counts = [at for at in counts if at < total]
    kept = [at for at in earlier if warmup < at < total and at % unit == 0]
    counts = [*(kept if len(kept) >= len(counts) else counts), total]
    ratio = (finalists / trials) ** (1 / max(1, len(counts) - 1))
    return [Rung(at, round(trials * ratio**number)) for number, at in enumerate(counts)]


def stated_rungs(tune: TuneConfig, trials: int, finalists: int, total: int, interval: int) -> list[Rung]:
    """Returns the rungs that `min_evaluations` and `reduction_factor` ask for. Each lies at an evaluation."""
    rungs, evaluations, places = [], tune.min_evaluations, trials
    while evaluations * interval < total and places > finalists:
        rungs.append(Rung(evaluations * interval, places))
        evaluations = math.ceil(evaluations * tune.reduction_factor)
        places = max(finalists, math.ceil(places / tune.reduction_factor))
    return [*rungs, Rung(total, places)]


def sampled_rows(
    rungs: Sequence[Rung], others: Sequence[int], rows: Sequence[int], per_prompt: int, seed: int
) -> dict[int, list[int]]:
    """Returns the held-out rows of each evaluation before the last, by the completions that it comes after.

    `others` are the evaluations that are no rung. Every sample is the start of one shuffled order, so any two results
    can be paired on the prompts of the smaller sample.
    """
    order = np.random.default_rng(seed).permutation(rows).tolist()
    *early, total = (rung.at for rung in rungs)
    samples = {}
    for counts in ([at for at in others if at < total], early):
        for before, at in itertools.pairwise([0, *counts]):
            size = max(_FEWEST_PROMPTS, (at - before) // (_TRAINED_PER_EVALUATED * per_prompt))
            samples[at] = sorted(order[:size])
    return samples
