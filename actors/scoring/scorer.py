"""Calling reward functions as TRL does. Runs without Ray; a reward worker is this class as an actor."""

import asyncio
import copy
import inspect
import math
import sys
import traceback
from collections import defaultdict
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from numbers import Real
from typing import Any

from ray import cloudpickle

from actors.errors import RunError, summary
from actors.scoring.config import RewardConfig
from actors.scoring.loading import is_built_in, load

KEYWORDS = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")


@dataclass(frozen=True)
class TrainerState:
    """The fields of transformers' `TrainerState` that describe progress. The real one would import torch."""

    global_step: int = 0
    max_steps: int = 0
    epoch: float = 0.0
    num_train_epochs: int = 0


@dataclass(frozen=True)
class Call:
    """One group, as reward functions see it."""

    where: str  # the data row, for messages
    prompt: Any
    columns: dict[str, Any]
    completions: list[Any]
    completion_ids: list[list[int]]
    state: TrainerState = field(default_factory=TrainerState)

    def only(self, index: int) -> "Call":
        return replace(self, completions=[self.completions[index]], completion_ids=[self.completion_ids[index]])


@dataclass(frozen=True)
class Failure:
    """A score that could not be had. It is not a zero."""

    cause: str


Score = float | Failure | None  # None: the reward does not apply


@dataclass(frozen=True)
class Result:
    """What one reward made of one call."""

    scores: list[Score]
    metrics: list[tuple[str, float]] = field(default_factory=list)  # from log_metric
    extras: list[dict[str, str]] = field(default_factory=list)  # from log_extra, a mapping a completion


class Reward:
    """A loaded reward function with its `args`."""

    def __init__(self, config: RewardConfig) -> None:
        self.name = config.name or config.function_name
        self.function, self.args = load(config.fn), config.args
        if inspect.isclass(self.function):
            self.function, self.args = self.function(**config.args), {}
        is_module = hasattr(self.function, "forward") and hasattr(self.function, "state_dict")
        self.parameters = inspect.signature(self.function.forward if is_module else self.function).parameters
        self.takes_any_keyword = any(p.kind is p.VAR_KEYWORD for p in self.parameters.values())
        # A column that happens to be named like a built-in's option must not become its value.
        options = self.parameters.values() if is_built_in(config.fn) else ()
        self._defaults = {p.name: p.default for p in options if p.kind is p.KEYWORD_ONLY}

    def __call__(self, offered: dict[str, Any]) -> Any:
        accepted = {key: value for key, value in offered.items() if self.takes_any_keyword or key in self.parameters}
        return self.function(**(accepted | self._defaults | self.args))


class Scorer:
    def __init__(self) -> None:
        self._rewards: list[Reward] = []
        self._loop = asyncio.Runner()  # one loop for good: async clients are tied to the loop they first ran on

    def load(self, pickled_configs: bytes, search_path: Sequence[str]) -> None:
        """The configs come pickled because a callable among them may need `search_path` to be unpickled."""
        sys.path[:] = dict.fromkeys([*search_path, *sys.path])
        self._rewards = [Reward(config) for config in cloudpickle.loads(pickled_configs)]

    def score(self, index: int, call: Call) -> Result | Failure:
        """A Failure if the function raises. A result of the wrong length or type is an error, and ends the run."""
        reward, count = self._rewards[index], len(call.completions)
        metrics: list[tuple[str, float]] = []
        extras: dict[str, list[Any]] = defaultdict(list)
        row = call.columns | {"prompts": call.prompt}
        offered = {key: [copy.deepcopy(value) for _ in range(count)] for key, value in row.items()} | {
            "completions": call.completions,
            "completion_ids": call.completion_ids,
            "trainer_state": call.state,
            "log_metric": lambda name, value: metrics.append((str(name), float(value))),
            "log_extra": lambda column, values: extras[str(column)].extend(values),
        }
        try:
            returned = reward(offered)
            if inspect.isawaitable(returned):
                returned = self._loop.run(_wait_for(returned))
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            return Failure(f"{summary(error)} ({frame.filename}, line {frame.lineno})")
        for column, values in extras.items():
            _expect(count, values, f"reward {reward.name!r} gave log_extra({column!r})")
        by_completion = [{column: str(values[i]) for column, values in extras.items()} for i in range(count)]
        return Result(_read_scores(reward.name, returned, count), metrics, by_completion)


async def _wait_for(awaitable: Awaitable[Any]) -> Any:
    return await awaitable


def _read_scores(name: str, returned: Any, count: int) -> list[Score]:
    values = _plain(returned)
    if not isinstance(values, list | tuple):
        raise RunError(f"reward {name!r} returned a {type(values).__name__}. Return a list, a number a completion.")
    _expect(count, values, f"reward {name!r} returned")
    scores: list[Score] = []
    for value in map(_plain, values):
        if value is not None and not isinstance(value, Real | Decimal):
            raise RunError(f"reward {name!r} returned {value!r:.80} as a score. Return numbers, or None to skip one.")
        score = None if value is None else float(value)
        scores.append(score if score is None or math.isfinite(score) else Failure(f"it returned {score}"))
    return scores


def _plain(value: Any) -> Any:
    """Arrays, tensors and their scalars as Python's own types."""
    return value.tolist() if hasattr(value, "tolist") else value


def _expect(count: int, values: Sequence[Any], who: str) -> None:
    if len(values) != count:
        raise RunError(f"{who} {len(values)} values for {count} completions. Give one for each completion.")
