"""The search space: the config keys that a sweep may change, each key's range, and the points to try."""

import difflib
import itertools
import json
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from actors.errors import InputError, errors_under, suggest
from actors.learning.config import LoraSection
from pipeline.config.schema import Config, RolloutConfig

Point = dict[str, Any]  # a value for each key of the space, under the name that the user wrote

RANGES = ("uniform", "loguniform", "randint")

_FOREIGN_LIST_KINDS = ("choice", "grid_search", "values")  # what Ray Tune and wandb call a list
_FEW_INTEGERS = 64
_MOST_PROBES = 2000

_SHARED = "the trials share the model, the data and the resources. Sweep training, LoRA or reward keys"
_BUDGET = "trials are compared at equal numbers of sampled completions"
_RECORDING = "every trial is evaluated and recorded alike"
_FIXED_OPTIONS = {
    **dict.fromkeys(("max_steps", "num_train_epochs"), _BUDGET),
    **dict.fromkeys(("model_init_kwargs", "trust_remote_code", "chat_template_kwargs", "max_prompt_length"), _SHARED),
    **dict.fromkeys(("vllm_dtype", "vllm_gpu_memory_utilization", "vllm_tensor_parallel_size"), _SHARED),
    **dict.fromkeys(("vllm_max_model_len", "vllm_max_model_length", "ddp_timeout", "bf16", "fp16"), _SHARED),
    **dict.fromkeys(("eval_strategy", "evaluation_strategy", "eval_steps", "eval_delay", "eval_on_start"), _RECORDING),
    **dict.fromkeys(("num_generations_eval", "save_strategy", "save_steps", "save_total_limit"), _RECORDING),
    **dict.fromkeys(("load_best_model_at_end", "metric_for_best_model", "greater_is_better"), _RECORDING),
    **dict.fromkeys(("logging_dir", "trackio_space_id", "trackio_bucket_id"), _RECORDING),
    **dict.fromkeys(("logging_steps", "log_completions", "report_to", "run_name", "project", "output_dir"), _RECORDING),
}
_SECTIONS = ("model", "data", "generators", "judge_generators", "learners", "reward_pool", "coordinator")
_REWARD_KEYS = ("weight", "args", "clip", "only_if")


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

    def index(self, value: Any) -> int:
        return [identity(each) for each in self.values].index(identity(value))

    def __contains__(self, value: Any) -> bool:
        return identity(value) in map(identity, self.values)

    def covers(self, other: "Dimension") -> bool:
        return other.size <= self.size and all(value in self for value in other.probes())


@dataclass(frozen=True)
class Range:
    kind: Literal["uniform", "loguniform", "randint"]
    low: float
    high: float  # As in Ray Tune, randint excludes this end.

    @property
    def size(self) -> float:
        return self.high - self.low if self.kind == "randint" else math.inf

    def draw(self, rng: np.random.Generator) -> Any:
        if self.kind == "randint":
            return int(rng.integers(int(self.low), int(self.high)))
        if self.kind == "uniform":
            return self.rounded(rng.uniform(self.low, self.high))
        return self.rounded(math.exp(rng.uniform(math.log(self.low), math.log(self.high))))

    def __contains__(self, value: Any) -> bool:
        if self.kind == "randint":
            return type(value) is int and self.low <= value < self.high
        return type(value) in (int, float) and self.low <= value <= self.high

    def covers(self, other: "Dimension") -> bool:
        return all(value in self for value in other.probes())

    def rounded(self, value: float) -> float:
        """Rounds a drawn value to few enough digits that a user can read it and type it again."""
        if self.kind == "randint":
            return int(value)
        digits = 4 + max(0, math.floor(math.log10(max(abs(self.low), abs(self.high)) / (self.high - self.low))))
        return min(self.high, max(self.low, float(f"{value:.{digits}g}")))

    def probes(self) -> list[Any]:
        """Returns the values to validate in place of the whole range: its ends and a fraction between them."""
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
        for key, value in _flattened(written):
            if key in dimensions:
                raise InputError(f"tune.space.{key} is given twice. Remove one.")
            with errors_under(f"tune.space.{key}", ValueError):
                dimensions[key] = _dimension(value)
        return cls(dimensions)

    @classmethod
    def of_plain(cls, plain: Mapping[str, Any]) -> "Space":
        """Reads what `plain` wrote. Masking may have made the values of a list equal."""
        return cls({key: Choice(each) if isinstance(each, list) else _dimension(each) for key, each in plain.items()})

    def __contains__(self, point: Point) -> bool:
        return all(point[key] in dimension for key, dimension in self.dimensions.items())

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
        """Yields distinct random points. A longer sweep begins with the points of a shorter one."""
        rng = np.random.default_rng(seed)
        seen: set[str] = set()
        misses = 0
        while len(seen) < self.size and misses < 1000 + 100 * len(seen):  # Rounding makes a range finite too.
            point = {key: dimension.draw(rng) for key, dimension in self.dimensions.items()}
            if identity(point) in seen:
                misses += 1
            else:
                misses = 0
                seen.add(identity(point))
                yield point

    def probes(self) -> list[Point]:
        """Returns the points to validate: all combinations of probes or, if those are too many, values and pairs."""
        points = list(itertools.islice(self.grid(), _MOST_PROBES + 1))
        if len(points) <= _MOST_PROBES:
            return points
        single = [{key: value} for key, dimension in self.dimensions.items() for value in dimension.probes()]
        pairs = (a | b for a, b in itertools.combinations(single, 2) if a.keys() != b.keys())
        return [points[0] | change for change in (*single, *itertools.islice(pairs, _MOST_PROBES))]

    def plain(self) -> dict[str, Any]:
        return {k: d.values if isinstance(d, Choice) else {d.kind: [d.low, d.high]} for k, d in self.dimensions.items()}


def identity(value: Any) -> str:
    """Returns a string that is the same for equal values. 1 equals 1.0, but differs from `true`."""
    return json.dumps(json.loads(json.dumps(value, default=str), parse_int=float), sort_keys=True)


def _flattened(written: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Turns nested sections into dotted keys, so `lora: {r: [8, 16]}` becomes `lora.r`."""
    for key, value in written.items():
        is_section = prefix or str(key).partition(".")[0] in Config.model_fields or str(key).endswith("_kwargs")
        if is_section and isinstance(value, dict) and value and not any(map(_looks_like_a_range, value)):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _looks_like_a_range(key: Any) -> bool:
    """Catches a misspelt range, which would otherwise pass as a mapping in a reward's args."""
    return key in _FOREIGN_LIST_KINDS or bool(difflib.get_close_matches(str(key), RANGES, cutoff=0.8))


def _number(written: Any) -> Any:
    """Accepts a quoted number such as `"1e-5"`, as the other config keys do."""
    if isinstance(written, str):
        for kind in (int, float):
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
    if kind in _FOREIGN_LIST_KINDS:
        raise ValueError(f"write the values as a plain list, without {kind!r}.")
    if kind not in RANGES:
        raise ValueError(f"{kind!r} is not a kind of range. {suggest(str(kind), RANGES)}")
    ends = list(map(_number, ends)) if isinstance(ends, list) else ends
    kinds = (int,) if kind == "randint" else (int, float)
    if not (isinstance(ends, list) and len(ends) == 2 and all(type(e) in kinds and abs(e) < 2**53 for e in ends)):
        numbers = "whole numbers" if kind == "randint" else "numbers"
        raise ValueError(f"{kind} takes [low, high], two {numbers}, not {ends!r:.80}.")
    if ends[0] >= ends[1]:
        raise ValueError(f"{kind} takes [low, high], and {ends[0]} is not below {ends[1]}.")
    if kind == "loguniform" and ends[0] <= 0:
        raise ValueError("loguniform takes numbers above 0. Use uniform or a list to include 0.")
    return Range(kind, *ends)


def config_keys(keys: Iterable[str], rewards: Sequence[tuple[str, Collection[str]]]) -> dict[str, str]:
    """Maps each key of the space to a `section.key`. `rewards` pairs each name with its fixed options."""
    found: dict[str, str] = {}
    for key in keys:
        with errors_under(f"tune.space.{key}", ValueError):
            full = _config_key(key, rewards)
        for other, taken in found.items():
            if f"{full}.".startswith(f"{taken}.") or taken.startswith(f"{full}."):
                raise InputError(f"tune.space: {other} and {key} set the same key. Remove one.")
        found[key] = full
    return found


def _config_key(key: str, rewards: Sequence[tuple[str, Collection[str]]]) -> str:
    section, _, rest = key.partition(".")
    if not all(key.split(".")):
        raise ValueError("is not a config key. Write one as beta, lora.r or rewards.NAME.weight.")
    if section in _SECTIONS:
        raise ValueError(f"cannot be swept: {_SHARED}.")
    if section in ("tune", "health", "stages") or (section in ("trl", "lora", "rewards", "rollout") and not rest):
        raise ValueError("cannot be swept. Name one training, LoRA or reward key, such as beta or lora.r.")
    if section in LoraSection.model_fields:
        raise ValueError(f"is an option of peft. Write it as lora.{key}.")
    if section in ("lora_r", "lora_rank"):
        raise ValueError("is not a config key. Write it as lora.r.")
    if section in RolloutConfig.model_fields:
        raise ValueError(f"is not an option of TRL. Write it as rollout.{key}.")
    if section == "rewards":
        return _reward_key(rest, rewards)
    if section in ("lora", "rollout", "freeze"):
        return key
    option = rest if section == "trl" else key
    if reason := _FIXED_OPTIONS.get(option.partition(".")[0]):
        raise ValueError(f"cannot be swept: {reason}.")
    return f"trl.{option}"


def _reward_key(key: str, rewards: Sequence[tuple[str, Collection[str]]]) -> str:
    """Replaces the reward's name with its index. A name may hold dots, so the longest match wins."""
    names = [name for name, _ in rewards]
    labels = {str(index): index for index in range(len(names))} | {name: index for index, name in enumerate(names)}
    label = max((label for label in labels if f"{key}.".startswith(f"{label}.")), key=len, default=None)
    if label is None:
        raise ValueError(f"there is no such reward. {suggest(key.partition('.')[0], names)}")
    rest = key.removeprefix(label).removeprefix(".")
    first, *options = rest.split(".")
    if first not in _REWARD_KEYS or rest in ("args", "args.args"):
        raise ValueError("cannot be swept. For a reward, sweep weight, clip, only_if or args.OPTION.")
    if set(rewards[labels[label]][1]) & set(options):
        raise ValueError("cannot be swept: the trials share a reward's models, files, limits and budget.")
    return f"rewards.{labels[label]}.{rest}"
