"""Decides which prompts and seeds make each batch. They follow from the seed and the position, never from timing."""

import copy
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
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
    """Where one batch starts and ends, and whether an evaluation or a checkpoint follows it."""

    start: TrainingPosition
    end: TrainingPosition
    evaluate: bool
    save: bool

    @property
    def steps(self) -> int:
        return self.end.step - self.start.step


@dataclass(frozen=True)
class StageSpan:
    """A stage's length in steps, and the size of its data."""

    steps: int | None
    prompts: int
    data: int = 0  # Stages with the same number share their data, and continue one order of prompts.
    shares: Sequence[tuple[int, Fraction]] = ()  # each set's size and share, if the data is mixed by weight
    is_stream: bool = False


class Schedule:
    """A run's batches, prompt order and seeds. A position counts the prompts that the run has used so far."""

    def __init__(self, trl: TrlConfig, prompts: int, batch_size: int, spans: Sequence[StageSpan] = ()) -> None:
        self._trl = trl
        self.samples: Mapping[int, Sequence[int]] = {}
        self.pause: int | None = None  # the number of batches after which a sweep will end this attempt
        self._spans = spans or [StageSpan(None, prompts)]
        self._groups_per_batch = groups = batch_size // trl.num_generations
        *earlier, last = self._spans
        self.is_streamed = last.is_stream
        self.stage_starts = [0, *itertools.accumulate(span.steps or 0 for span in earlier)]  # in steps
        self._start_positions = [step // trl.num_iterations * groups for step in self.stage_starts]
        last_steps = last.steps or math.ceil(trl.num_train_epochs * last.prompts / groups) * trl.num_iterations
        self.max_steps = trl.max_steps if trl.max_steps > 0 else self.stage_starts[-1] + last_steps
        self.epochs = math.ceil(self.epoch(math.ceil(self.max_steps / trl.num_iterations) * groups))

    def with_samples(self, samples: Mapping[int, Sequence[int]], pause: int | None = None) -> "Schedule":
        """Return a schedule that also saves after these numbers of batches, and evaluates only these rows there."""
        schedule = copy.copy(self)
        schedule.samples, schedule.pause = samples, pause
        return schedule

    def oldest_version(self, plan: BatchPlan, max_staleness: int) -> int:
        """Return the oldest weights that may sample a batch. None is sampled ahead of a pause, which would drop it."""
        oldest = plan.start.version - max_staleness
        return max(oldest, self.pause) if self.pause and plan.start.version >= self.pause else oldest

    def batches(self, start: TrainingPosition) -> list[BatchPlan]:
        trl = self._trl
        plans = []
        while start.step < self.max_steps:
            step = min(start.step + trl.num_iterations, self.max_steps)
            end = TrainingPosition(step, start.version + 1, start.position + self._groups_per_batch)
            save = step == self.max_steps or self._is_due(trl.save_strategy, trl.save_steps, start, end)
            plans.append(BatchPlan(start, end, self.evaluates_at(end), save or end.version in self.samples))
            start = end
        return plans

    def evaluates_at(self, end: TrainingPosition) -> bool:
        trl = self._trl
        if trl.eval_strategy == "no":
            return False
        if end.step == 0:
            return trl.eval_on_start
        start = TrainingPosition(end.step - trl.num_iterations, end.version - 1, end.position - self._groups_per_batch)
        elapsed = self.epoch(end.position) if trl.eval_strategy == "epoch" else end.step
        is_due = elapsed >= trl.eval_delay and self._is_due(trl.eval_strategy, trl.eval_steps, start, end)
        return is_due or end.step == self.max_steps or end.version in self.samples

    def stage(self, position: int) -> int:
        """Return the index of the stage at a position. The last stage lasts as long as the run does."""
        return sum(start <= position for start in self._start_positions[1:])

    def row(self, position: int) -> int:
        """Return the index, in its stage's data, of the prompt at a position. Each epoch of a set is shuffled anew."""
        if self.is_streamed:
            return position
        rows, taken = self._set_at(position)
        epoch, offset = divmod(taken, len(rows))
        seed = self._trl.seed if self._trl.data_seed is None else self._trl.data_seed
        return rows[_permutation(seed, epoch, rows)[offset] if self._trl.shuffle_dataset else offset]

    def redraw(self, position: int, number: int) -> tuple[int, int]:
        """Return the row and seed of a group's `number`th replacement, which is of its set and uses up no position."""
        random = np.random.default_rng([self._trl.seed, _RESAMPLING, position, number])
        read = (position // self._groups_per_batch + 1) * self._groups_per_batch
        rows = range(read) if self.is_streamed else self._set_at(position)[0]
        return rows[random.integers(len(rows))], int(random.integers(2**62))

    def seed(self, position: int, evaluation: bool = False) -> int:
        """Return a group's seed. It has 62 bits, because vLLM seeds a group's completions with consecutive numbers."""
        stream = _EVALUATION if evaluation else _TRAINING
        return int(np.random.default_rng([self._trl.seed, stream, position]).integers(2**62))

    def epoch(self, position: int) -> float:
        return float(sum(Fraction(count, span.prompts) for span, count in self._prompts_per_stage(position)))

    def interval(self, steps: float) -> int:
        """Return an interval in whole steps. As in TRL, a number below 1 is a share of the run."""
        return math.ceil(steps * self.max_steps) if steps < 1 else int(steps)

    def _set_at(self, position: int) -> tuple[range, int]:
        """Return the rows of the set whose turn it is at a position, and how many prompts that set gave before.

        Each set in turn takes its share of the positions that the earlier sets leave, evenly spread. So every batch
        has nearly the exact shares, which random draws would not give.
        """
        span = self._spans[self.stage(position)]
        index = sum(count for each, count in self._prompts_per_stage(position) if each.data == span.data)
        first, left = 0, Fraction(1)
        for size, share in span.shares:
            taken, next_taken = (math.floor(n * share / left + Fraction(1, 2)) for n in (index, index + 1))
            if next_taken > taken:
                return range(first, first + size), taken
            index, first, left = index - taken, first + size, left - share
        return range(span.prompts), index

    def _prompts_per_stage(self, position: int) -> list[tuple[StageSpan, int]]:
        """Count the prompts that each stage has used before this position."""
        ends = [*self._start_positions[1:], position]
        bounds = zip(self._spans, self._start_positions, ends, strict=True)
        return [(span, max(0, min(end, position) - start)) for span, start, end in bounds]

    def _is_due(self, strategy: str, steps: float | None, start: TrainingPosition, end: TrainingPosition) -> bool:
        if strategy == "epoch":
            return int(self.epoch(end.position)) > int(self.epoch(start.position))
        if strategy != "steps" or steps is None:
            return False
        return end.step // self.interval(steps) > start.step // self.interval(steps)


@functools.lru_cache(maxsize=32)  # enough for the sets of a mix
def _permutation(seed: int, epoch: int, rows: range) -> np.ndarray:
    of_set = [rows.start] if rows.start else []  # so that sets of one size have different orders
    return np.random.default_rng([seed, _ORDER, epoch, *of_set]).permutation(len(rows))
