"""The `rewards` and `reward_pool` sections of the config."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, Self

from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from actors.config import Section
from actors.errors import suggest
from actors.runtime.placement import PlacementConfig
from actors.scoring.loading import traits, without_partials

DEFAULT_TIMEOUT_S = 60.0


class RewardConfig(Section):
    """One entry of `rewards`."""

    fn: Any
    name: str | None = Field(default=None, pattern=r"^[^/]+$")
    weight: float = 1.0
    args: dict[str, Any] = Field(default_factory=dict)
    timeout_s: PositiveFloat = DEFAULT_TIMEOUT_S
    groupwise: bool = False
    stateful: bool | None = None  # if None, the reward is tied to one worker once its attributes change
    only_if: str | None = None
    clip: tuple[float | None, float | None] | None = None
    eval_only: bool = False

    @field_validator("fn")
    @classmethod
    def _name_or_callable(cls, fn: Any) -> Any:
        if not callable(fn) and not (isinstance(fn, str) and fn):
            raise ValueError("should be a built-in's name, 'file.py:function', 'module:function' or a callable")
        return fn

    @field_validator("clip", mode="before")
    @classmethod
    def _two_bounds(cls, clip: Any) -> Any:
        if clip is not None and (not isinstance(clip, list | tuple) or len(clip) != 2 or bool in map(type, clip)):
            raise ValueError("should be [lowest, highest], with null for no bound")
        return clip

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        low, high = self.clip or (None, None)
        if low is not None and high is not None and low >= high:
            raise ValueError("clip should be [lowest, highest], with the lowest below the highest")
        if self.only_if and self.weight < 0 and high is None:
            raise ValueError("with a negative weight, a skipped completion gets the highest score. Give that in clip")
        if self.stateful and traits(self.fn).weighting:
            raise ValueError(f"{self.fn} keeps its own weight, and cannot wrap a stateful reward. Remove stateful")
        if self.eval_only and self.weight != 1:
            raise ValueError("an eval_only reward is in no total, so it has no weight. Remove the weight")
        if self.eval_only and (self.stateful or traits(self.fn).weighting):
            raise ValueError("evaluation never changes a reward's state, so an eval_only reward cannot have one")
        return self

    def with_paths(self, moved: Callable[[str], str]) -> Self:
        """Pass the reward's file and every text in its args through `moved`, which changes the paths it knows."""
        return self.model_copy(update={"fn": with_paths(self.fn, moved), "args": with_paths(self.args, moved)})

    @property
    def function_name(self) -> str:
        fn = without_partials(self.fn)
        return re.split("[:.]", fn)[-1] if isinstance(fn, str) else getattr(fn, "__name__", type(fn).__name__)


def with_paths(value: Any, moved: Callable[[str], str]) -> Any:
    if type(value) is dict:
        return {key: with_paths(item, moved) for key, item in value.items()}
    if type(value) is list:
        return [with_paths(item, moved) for item in value]
    if type(value) is not str:
        return value
    file, separator, function = value.rpartition(".py:")
    return f"{moved(file + '.py')}:{function}" if separator and function.isidentifier() else moved(value)


def with_names(rewards: Sequence[RewardConfig]) -> list[RewardConfig]:
    """Name each unnamed reward after its function, with a number from the second use of a name on."""
    taken = [reward.name for reward in rewards if reward.name]
    repeated = {name for name in taken if taken.count(name) > 1}
    if repeated:
        raise ValueError(f"two rewards have the name {repeated.pop()!r}; rename one")
    named = []
    for reward in rewards:
        if not reward.name:
            name, number = reward.function_name, 1
            while name in taken:
                number += 1
                name = f"{reward.function_name}_{number}"
            taken.append(name)
            reward = reward.model_copy(update={"name": name})
        named.append(reward)
    return named


def check_conditions(rewards: Sequence[RewardConfig]) -> None:
    """Check that every chain of `only_if` ends at a reward without one. The rewards must already be named."""
    by_name = {str(reward.name): reward for reward in rewards}
    for reward in rewards:
        chain = [reward]
        while (name := chain[-1].only_if) is not None:
            if name not in by_name:
                advice = suggest(name, by_name).rstrip(".")
                raise ValueError(f"only_if names {name!r}, which is no reward here. {advice}")
            if name in [link.name for link in chain]:
                raise ValueError(f"only_if makes {name!r} wait for itself. Remove one of the conditions")
            if by_name[name].eval_only and not chain[-1].eval_only:
                raise ValueError(f"{chain[-1].name!r} is trained on, so its only_if cannot be eval_only. Change one")
            if traits(by_name[name].fn).is_relative(by_name[name].args):
                raise ValueError(f"only_if names {name!r}, whose ranks are all above 0. Use verdict: yes_no for it")
            chain.append(by_name[name])


def trained_on(rewards: Sequence[RewardConfig]) -> set[str | None]:
    """The names of the rewards that affect training, through their weight or as the `only_if` of one that does."""
    conditions = {reward.name: reward.only_if for reward in rewards}
    names = {reward.name for reward in rewards if reward.weight and not reward.eval_only}
    while more := {conditions.get(name) for name in names} - names - {None}:
        names |= more
    return names


def worst_score(reward: RewardConfig, seen: Iterable[float]) -> float:
    """The worse bound of `clip`, or else the worst of 0 and the scores seen. Under a negative weight, high is bad."""
    low, high = reward.clip or (None, None)
    if reward.weight < 0:
        return max([0.0, low or 0.0, *seen]) if high is None else high
    return min([0.0, high or 0.0, *seen]) if low is None else low


class WorkerPoolConfig(PlacementConfig):
    """The keys of any pool of CPU workers that grows with its backlog."""

    usual_max_workers: ClassVar[int] = 16

    min_workers: PositiveInt | None = None
    max_workers: PositiveInt | None = None
    cpus_per_worker: float | None = Field(default=None, ge=0.001)
    max_memory_gb: PositiveFloat | None = None
    idle_timeout_s: PositiveFloat = 30.0
    start_timeout_s: PositiveFloat = 1800.0

    @field_validator("cpus_per_worker")
    @classmethod
    def _fraction_or_whole(cls, cpus: float | None) -> float | None:
        if cpus and cpus > 1 and cpus % 1:
            raise ValueError("should be a fraction of one CPU, or a whole number")
        return cpus

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.max_workers and self.size > self.max_workers:
            raise ValueError(f"min_workers is above max_workers; raise max_workers to {self.size} or more")
        return self

    @property
    def size(self) -> int:
        """The number of workers at the start, and whenever the pool is idle."""
        return self.min_workers or min(2, self.max_workers or 2)

    @property
    def largest_size(self) -> int:
        return self.max_workers or max(self.usual_max_workers, self.size)


class RewardPoolConfig(WorkerPoolConfig):
    """The `reward_pool` section."""

    max_async_calls: PositiveInt = 256
    timeout_s: PositiveFloat = 30.0
