"""Which prompts, with which seeds, make each batch. It follows from the seed and the position, never from timing."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from pipeline.config.schema import TrlConfig

_ORDER, _TRAINING, _EVALUATION, _RESAMPLING = range(4)  # separate random streams


@dataclass(frozen=True)
class TrainingPosition:
    """How far a run has come."""

    step: int = 0  # optimiser updates
    version: int = 0  # batches
    position: int = 0  # prompts


@dataclass(frozen=True)
class BatchPlan:
    """One batch, and what follows it."""

    start: TrainingPosition
    end: TrainingPosition
    evaluate: bool
    save: bool


@dataclass(frozen=True)
class Span:
    """A stage's length and data."""

    steps: int | None
    prompts: int
    data: int = 0  # stages with the same number go on through the same order of prompts


class Schedule:
    def __init__(self, trl: TrlConfig, prompts: int, completions_per_step: int, spans: Sequence[Span] = ()) -> None:
        self._trl, self._spans = trl, spans or [Span(None, prompts)]
        self._groups = completions_per_step // trl.num_generations
        *earlier, last = self._spans
        self.stage_starts = [0, *itertools.accumulate(span.steps or 0 for span in earlier)]  # in steps
        self._starts = [step // trl.num_iterations * self._groups for step in self.stage_starts]  # in positions
        last_steps = last.steps or math.ceil(trl.num_train_epochs * last.prompts / self._groups) * trl.num_iterations
        self.max_steps = trl.max_steps if trl.max_steps > 0 else self.stage_starts[-1] + last_steps
        self.epochs = math.ceil(self._passes(math.ceil(self.max_steps / trl.num_iterations) * self._groups))

    def batches(self, start: TrainingPosition) -> list[BatchPlan]:
        turns, trl = [], self._trl
        while start.step < self.max_steps:
            step = min(start.step + trl.num_iterations, self.max_steps)
            end, last = TrainingPosition(step, start.version + 1, start.position + self._groups), step == self.max_steps
            save = last or self._due(trl.save_strategy, trl.save_steps, start, end)
            turns.append(BatchPlan(start, end, self.evaluates_at(end), save))
            start = end
        return turns

    def evaluates_at(self, end: TrainingPosition) -> bool:
        trl = self._trl
        if trl.eval_strategy == "no":
            return False
        if end.step == 0:
            return trl.eval_on_start
        start = TrainingPosition(end.step - trl.num_iterations, end.version - 1, end.position - self._groups)
        return end.step == self.max_steps or self._due(trl.eval_strategy, trl.eval_steps, start, end)

    def stage(self, position: int) -> int:
        """Counted from 0. The last stage lasts as long as the run does."""
        return sum(start <= position for start in self._starts[1:])

    def row(self, position: int) -> int:
        """The index, in its stage's data, of the prompt at a position. Each epoch is shuffled anew."""
        span = self._spans[self.stage(position)]
        before = sum(count for each, count in self._drawn(position) if each.data == span.data)
        epoch, offset = divmod(before, span.prompts)
        seed = self._trl.seed if self._trl.data_seed is None else self._trl.data_seed
        return int(_permutation(seed, epoch, span.prompts)[offset]) if self._trl.shuffle_dataset else offset

    def redraw(self, position: int, number: int) -> tuple[int, int]:
        """The row and the seed of a group's `number`th replacement. They take no place in the order of prompts."""
        random = np.random.default_rng([self._trl.seed, _RESAMPLING, position, number])
        return int(random.integers(self._spans[self.stage(position)].prompts)), int(random.integers(2**62))

    def seed(self, position: int, evaluation: bool = False) -> int:
        """Spread over 62 bits, because vLLM seeds a group's completions with consecutive numbers."""
        stream = _EVALUATION if evaluation else _TRAINING
        return int(np.random.default_rng([self._trl.seed, stream, position]).integers(2**62))

    def epoch(self, position: int) -> float:
        return float(self._passes(position))

    def interval(self, steps: float) -> int:
        """As in TRL, a number below 1 is a share of the run."""
        return math.ceil(steps * self.max_steps) if steps < 1 else int(steps)

    def _drawn(self, position: int) -> list[tuple[Span, int]]:
        """How many of the positions before this one each stage had."""
        ends = [*self._starts[1:], position]
        bounds = zip(self._spans, self._starts, ends, strict=True)
        return [(span, max(0, min(end, position) - start)) for span, start, end in bounds]

    def _passes(self, position: int) -> Fraction:
        return sum((Fraction(count, span.prompts) for span, count in self._drawn(position)), Fraction())

    def _due(self, strategy: str, steps: float | None, start: TrainingPosition, end: TrainingPosition) -> bool:
        if strategy == "epoch":
            return int(self._passes(end.position)) > int(self._passes(start.position))
        if strategy == "no" or steps is None:
            return False
        return end.step // self.interval(steps) > start.step // self.interval(steps)


@functools.lru_cache(maxsize=2)
def _permutation(seed: int, epoch: int, size: int) -> np.ndarray:
    return np.random.default_rng([seed, _ORDER, epoch]).permutation(size)
