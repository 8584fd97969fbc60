"""Cutting a batch into micro-batches, and dealing them to the learners.

FSDP synchronises the learners on every pass, so the passes come in rounds of one for each learner, and a round lasts as
long as its costliest micro-batch. Every learner is given the whole batch and works out the same rounds.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from actors.types import Sample

_ATTENTION_DEPTH = 6  # this many times the hidden size into a sequence, attention costs as much as a layer's weights
_SAVING_WEIGHT = 16  # in choosing a row, a token that need not be computed again counts as this many tokens of length
_PROMPT_SHARE = 0.25  # a group is split only where its prompt takes at most this share of the room that is left
_TOLERANCE = 0.01  # of a round's cost


@dataclass(frozen=True)
class PassLimits:
    """What one forward pass may hold."""

    tokens: int  # positions that are computed, padding included. A longer row goes alone.
    is_tree: bool  # whether rows compute a shared prefix once. Otherwise they are padded to the longest.
    hidden_size: float  # sets the cost of attention
    keys: float = math.inf  # the sum of the lengths of a tree's rows


def deal(samples: Sequence[Sample], learners: int, limits: PassLimits) -> list[list[list[Sample]]]:
    """Rounds with one micro-batch for each learner. In the last round, some may be empty."""
    rows = _Rows(samples, limits)
    left = np.ones(len(samples), dtype=bool)
    rounds = []
    while left.any():
        parts = _next_round(rows, left, learners)
        left[[row for part in parts for row in part.rows]] = False
        rounds.append([[rows.samples[row] for row in sorted(part.rows)] for part in parts])
    return rounds


@dataclass(frozen=True)
class _Part:
    rows: list[int]
    cost: float


def _next_round(rows: "_Rows", left: NDArray[np.bool_], learners: int) -> list[_Part]:
    def filled(most: float) -> list[_Part]:
        free = left.copy()
        return [rows.take(free, most) for _ in range(learners)]

    def is_last(parts: list[_Part]) -> bool:
        return sum(len(part.rows) for part in parts) == left.sum()

    best = filled(math.inf)
    if learners == 1:
        return best
    costliest_row = rows.costs[left].max()
    if not is_last(best):  # what the others hold beyond the cheapest can wait for a later round
        return max(best, filled(max(costliest_row, min(part.cost for part in best))), key=_evenness)
    # Search for the lowest cost at which this round still holds every row.
    low = max(costliest_row, sum(part.cost for part in best) / learners) / (1 + _TOLERANCE)
    while (high := max(part.cost for part in best)) > low * (1 + 2 * _TOLERANCE):
        middle = math.sqrt(low * high)
        if is_last(parts := filled(middle)):
            best = parts
        else:
            low = middle
    return best


def _evenness(parts: list[_Part]) -> float:
    return sum(part.cost for part in parts) / max(part.cost for part in parts)


class _Rows:
    """The samples in the order of their tokens, in which each shares the most with its neighbours."""

    def __init__(self, samples: Sequence[Sample], limits: PassLimits) -> None:
        self._limits = limits
        tokens = [np.concatenate([each.prompt_ids, each.completion.ids], dtype=np.int32)[:-1] for each in samples]
        order = sorted(range(len(samples)), key=lambda index: tokens[index].tobytes())
        self.samples, tokens = [samples[index] for index in order], [tokens[index] for index in order]
        self._lengths = np.array([len(row) for row in tokens], dtype=int)
        self._with_next = np.array(list(map(_in_common, tokens, tokens[1:])), dtype=int)
        self._prompt_lengths = np.array([len(sample.prompt_ids) for sample in self.samples], dtype=int)
        numbers: dict[tuple[int, ...], int] = {}
        self._groups = np.array([numbers.setdefault(sample.prompt_ids, len(numbers)) for sample in self.samples], int)
        self.costs = self._cost(self._lengths)

    def take(self, free: NDArray[np.bool_], most: float) -> _Part:
        """Take the longest of the `free` rows, and then others while the tokens fit and the cost is within `most`."""
        if not free.any():
            return _Part([], 0.0)
        first = int(np.where(free, self._lengths, -1).argmax())
        part = (self._tree if self._limits.is_tree else self._padded)(first, free, most)
        free[part.rows] = False
        return part

    def _padded(self, first: int, free: NDArray[np.bool_], most: float) -> _Part:
        count = max(1, int(min(self._limits.tokens / self._lengths[first], most / self.costs[first])))
        rows = np.flatnonzero(free)
        rows = rows[np.argsort(-self._lengths[rows], kind="stable")[:count]]
        return _Part(rows.tolist(), len(rows) * self.costs[first])

    def _tree(self, row: int, free: NDArray[np.bool_], most: float) -> _Part:
        rows, room, keys, cost = [], self._limits.tokens, self._limits.keys, 0.0
        may_join = free.copy()
        shared = np.zeros_like(self._lengths)  # how much of each row the tree holds already
        group_tokens = np.bincount(self._groups, free * (self._lengths - self._prompt_lengths))[self._groups]
        while True:
            rows.append(row)
            may_join[row] = False
            room -= self._lengths[row] - shared[row]
            keys -= self._lengths[row]
            cost += self.costs[row] - self._cost(shared[row])
            shared = np.maximum(shared, self._shared_with(row))
            fits = may_join & (self._lengths - shared <= room) & (self._lengths <= keys)
            fits &= cost + self.costs - self._cost(shared) <= most
            # The rest of a split group computes its prompt a second time.
            new_prompt = self._prompt_lengths - shared
            usable = min(room, most - cost)
            fits &= (new_prompt <= _PROMPT_SHARE * usable) | (new_prompt + group_tokens <= usable)
            if not fits.any():
                return _Part(rows, cost)
            row = int(np.where(fits, self._lengths + _SAVING_WEIGHT * shared, -1).argmax())

    def _shared_with(self, row: int) -> NDArray[np.int_]:
        """The length of the prefix that each row has in common with this one."""
        before = np.minimum.accumulate(self._with_next[:row][::-1])[::-1]
        return np.concatenate([before, self._lengths[row : row + 1], np.minimum.accumulate(self._with_next[row:])])

    def _cost(self, length: NDArray[np.int_]) -> NDArray[np.float64]:
        """Of a sequence's first tokens, where 1 is the cost of a token that attends to nothing."""
        return length * (1 + length / (2 * _ATTENTION_DEPTH * self._limits.hidden_size))


def _in_common(first: NDArray[np.int32], second: NDArray[np.int32]) -> int:
    length = min(len(first), len(second))
    return int(np.append(first[:length] != second[:length], True).argmax())
