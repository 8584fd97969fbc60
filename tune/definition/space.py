"""The search space: each key's range, and the points to try."""

import difflib
import itertools
import json
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from actors.errors import InputError, suggest
from pipeline.config.schema import Config

Point = dict[str, Any]  # a value for each key, as the user named it

RANGES = ("uniform", "loguniform", "randint")

_LISTS_ELSEWHERE = ("choice", "grid_search", "values")  # in Ray Tune and wandb
_FEW_INTEGERS = 64
_MOST_PROBES = 2000


@dataclass(frozen=True)
class Choice:
    values: list[Any]

    @property
    def size(self) -> float:
        return len(self.values)

    def draw(self, rng: np.random.Generator) -> Any:
        return self.values[rng.integers(len(self.values))]

    def probes(self) -> list[Any]:
        return self.values


@dataclass(frozen=True)
class Range:
    kind: Literal["uniform", "loguniform", "randint"]
    low: float
    high: float  # as in Ray Tune, randint stays below it

    @property
    def size(self) -> float:
        return self.high - self.low if self.kind == "randint" else math.inf

    def draw(self, rng: np.random.Generator) -> Any:
        if self.kind == "randint":
            return int(rng.integers(int(self.low), int(self.high)))
        if self.kind == "uniform":
            return self.tidy(rng.uniform(self.low, self.high))
        return self.tidy(math.exp(rng.uniform(math.log(self.low), math.log(self.high))))

    def tidy(self, value: float) -> float:
        """With few enough digits to be read, and typed again."""
        if self.kind == "randint":
            return int(value)
        digits = 4 + max(0, math.floor(math.log10(max(abs(self.low), abs(self.high)) / (self.high - self.low))))
        return min(self.high, max(self.low, float(f"{value:.{digits}g}")))

    def probes(self) -> list[Any]:
        """Values that stand for all: the ends, and one between that is not whole."""
        if self.kind != "randint":
            return [self.low, self.high, self.low + (self.high - self.low) / math.e]
        integers = range(int(self.low), int(self.high))
        return list(integers) if len(integers) <= _FEW_INTEGERS else [*integers[:2], *integers[-2:]]


Dimension = Choice | Range


@dataclass(frozen=True)
class Space:
    dimensions: dict[str, Dimension]

    @classmethod
    def parse(cls, written: Mapping[str, Any]) -> "Space":
        if not written:
            raise InputError("tune.space is empty. List some keys, or remove it to sweep the usual three.")
        dimensions: dict[str, Dimension] = {}
        for key, value in _flat(written):
            if key in dimensions:
                raise InputError(f"tune.space.{key} is given twice. Remove one.")
            try:
                dimensions[key] = _dimension(value)
            except ValueError as error:
                raise InputError(f"tune.space.{key}: {error}") from None
        return cls(dimensions)

    @property
    def size(self) -> float:
        return math.prod(dimension.size for dimension in self.dimensions.values())

    @property
    def is_lists(self) -> bool:
        return all(isinstance(dimension, Choice) for dimension in self.dimensions.values())

    def grid(self) -> Iterator[Point]:
        values = [dimension.probes() for dimension in self.dimensions.values()]
        return (dict(zip(self.dimensions, each, strict=True)) for each in itertools.product(*values))

    def draws(self, seed: int) -> Iterator[Point]:
        """Random points, none twice. A longer sweep begins with a shorter one's."""
        rng, seen, misses = np.random.default_rng(seed), set[str](), 0
        while len(seen) < self.size and misses < 1000 + 100 * len(seen):  # rounding leaves a range finite too
            point = {key: dimension.draw(rng) for key, dimension in self.dimensions.items()}
            misses = misses + 1 if identity(point) in seen else 0
            if not misses:
                seen.add(identity(point))
                yield point

    def probes(self) -> list[Point]:
        """Every combination of the keys' probes. If there are too many, every pair of them, up to a limit."""
        if len(points := list(itertools.islice(self.grid(), _MOST_PROBES + 1))) <= _MOST_PROBES:
            return points
        single = [{key: value} for key, dimension in self.dimensions.items() for value in dimension.probes()]
        pairs = (a | b for a, b in itertools.combinations(single, 2) if a.keys() != b.keys())
        return [points[0] | change for change in (*single, *itertools.islice(pairs, _MOST_PROBES))]

    def plain(self) -> dict[str, Any]:
        return {k: d.values if isinstance(d, Choice) else {d.kind: [d.low, d.high]} for k, d in self.dimensions.items()}


def identity(value: Any) -> str:
    """Equal for equal values, and tells `true` from 1."""
    return json.dumps(json.loads(json.dumps(value, default=str), parse_int=float), sort_keys=True)


def _flat(written: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """`lora: {r: [8, 16]}` is `lora.r`."""
    for key, value in written.items():
        is_section = prefix or str(key).partition(".")[0] in Config.model_fields or str(key).endswith("_kwargs")
        if is_section and isinstance(value, dict) and value and not any(map(_is_meant_as_a_kind, value)):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _is_meant_as_a_kind(key: Any) -> bool:
    """A reward's args take any mapping, so a misspelt range would otherwise be swept as one."""
    return key in _LISTS_ELSEWHERE or bool(difflib.get_close_matches(str(key), RANGES, cutoff=0.8))


def _number(written: Any) -> Any:
    """Other keys take `"1e-5"` too, which is what PyYAML makes of 1e-5."""
    for kind in (int, float) if isinstance(written, str) else ():
        with suppress(ValueError):
            return kind(written)
    return written


def _dimension(written: Any) -> Dimension:
    if isinstance(written, list):
        if not written:
            raise ValueError("the list is empty. Give it values, or remove the key.")
        if len(set(map(identity, written))) < len(written):
            raise ValueError("the list holds a value twice. Remove one; tune.seeds repeats trials.")
        return Choice(written)
    if not isinstance(written, dict) or len(written) != 1:
        raise ValueError(f"should be a list, or a range such as {{loguniform: [1e-5, 1e-3]}}, not {written!r:.80}.")
    ((kind, ends),) = written.items()
    if kind in _LISTS_ELSEWHERE:
        raise ValueError(f"write the values as a plain list, without {kind!r}.")
    if kind not in RANGES:
        raise ValueError(f"{kind!r} is no kind of range. {suggest(str(kind), RANGES)}")
    ends = list(map(_number, ends)) if isinstance(ends, list) else ends
    kinds = (int,) if kind == "randint" else (int, float)
    if not (isinstance(ends, list) and len(ends) == 2 and all(type(e) in kinds and abs(e) < 2**53 for e in ends)):
        raise ValueError(f"{kind} takes [low, high], two {'whole ' * (kind == 'randint')}numbers, not {ends!r:.80}.")
    if ends[0] >= ends[1]:
        raise ValueError(f"{kind} takes [low, high], and {ends[0]} is not below {ends[1]}.")
    if kind == "loguniform" and ends[0] <= 0:
        raise ValueError("loguniform takes numbers above 0. Use uniform or a list to include 0.")
    return Range(kind, *ends)
