"""Which prompts, with which seeds, make each batch. It follows from the seed and the position, never from timing."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from pipeline.config import TrlConfig

_ORDER, _TRAINING, _EVALUATION = range(3)  # separate random streams


@dataclass(frozen=True)
class Cursor:
    """How far a run has come."""

    step: int = 0  # optimiser updates
    version: int = 0  # batches
    position: int = 0  # prompts


@dataclass(frozen=True)
class Turn:
    """One batch, and what follows it."""

    start: Cursor
    end: Cursor
    evaluate: bool
    save: bool


class Schedule:
    def __init__(self, trl: TrlConfig, prompts: int, completions_per_step: int) -> None:
        self._trl, self._prompts = trl, prompts
        self._groups = completions_per_step // trl.num_generations
        batches = math.ceil(trl.num_train_epochs * prompts / self._groups)
        self.max_steps = trl.max_steps if trl.max_steps > 0 else batches * trl.num_iterations
        self.epochs = math.ceil(math.ceil(self.max_steps / trl.num_iterations) * self._groups / prompts)

    def turns(self, start: Cursor) -> list[Turn]:
        turns, trl = [], self._trl
        while start.step < self.max_steps:
            step = min(start.step + trl.num_iterations, self.max_steps)
            end, last = Cursor(step, start.version + 1, start.position + self._groups), step == self.max_steps
            save = last or self._due(trl.save_strategy, trl.save_steps, start, end)
            turns.append(Turn(start, end, self.evaluates_at(end), save))
            start = end
        return turns

    def evaluates_at(self, end: Cursor) -> bool:
        trl = self._trl
        if trl.eval_strategy == "no":
            return False
        if end.step == 0:
            return trl.eval_on_start
        start = Cursor(end.step - trl.num_iterations, end.version - 1, end.position - self._groups)
        return end.step == self.max_steps or self._due(trl.eval_strategy, trl.eval_steps, start, end)

    def row(self, position: int) -> int:
        """The index of the prompt at a position. Each epoch is shuffled anew, and a batch may span two."""
        epoch, offset = divmod(position, self._prompts)
        seed = self._trl.seed if self._trl.data_seed is None else self._trl.data_seed
        return int(_permutation(seed, epoch, self._prompts)[offset]) if self._trl.shuffle_dataset else offset

    def seed(self, position: int, evaluation: bool = False) -> int:
        """Spread over 62 bits, because vLLM seeds a group's completions with consecutive numbers."""
        stream = _EVALUATION if evaluation else _TRAINING
        return int(np.random.default_rng([self._trl.seed, stream, position]).integers(2**62))

    def epoch(self, position: int) -> float:
        return position / self._prompts

    def interval(self, steps: float) -> int:
        """As in TRL, a number below 1 is a share of the run."""
        return math.ceil(steps * self.max_steps) if steps < 1 else int(steps)

    def _due(self, strategy: str, steps: float | None, start: Cursor, end: Cursor) -> bool:
        if strategy == "epoch":
            return end.position // self._prompts > start.position // self._prompts
        if strategy == "no" or steps is None:
            return False
        return end.step // self.interval(steps) > start.step // self.interval(steps)


@functools.lru_cache(maxsize=2)
def _permutation(seed: int, epoch: int, size: int) -> np.ndarray:
    return np.random.default_rng([seed, _ORDER, epoch]).permutation(size)
