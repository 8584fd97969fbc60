"""The `rewards` and `reward_pool` sections of the config."""

import functools
import re
from collections.abc import Sequence
from typing import Any, Self

from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from actors.section import Section


class RewardConfig(Section):
    fn: Any
    name: str | None = Field(default=None, pattern=r"^[^/]+$")
    weight: float = 1.0
    args: dict[str, Any] = Field(default_factory=dict)
    timeout_s: PositiveFloat = 60.0
    groupwise: bool = False

    @field_validator("fn")
    @classmethod
    def _name_or_callable(cls, fn: Any) -> Any:
        if not callable(fn) and not (isinstance(fn, str) and fn):
            raise ValueError("should be a built-in's name, 'file.py:function', 'module:function' or a callable")
        return fn

    @property
    def function_name(self) -> str:
        fn = self.fn
        while isinstance(fn, functools.partial):
            fn = fn.func
        return re.split("[:.]", fn)[-1] if isinstance(fn, str) else getattr(fn, "__name__", type(fn).__name__)


def with_names(rewards: Sequence[RewardConfig]) -> list[RewardConfig]:
    """Give every reward a metric name of its own: its function's, numbered from the second use on."""
    taken = [reward.name for reward in rewards if reward.name]
    if repeated := {name for name in taken if taken.count(name) > 1}:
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


class RewardPoolConfig(Section):
    min_workers: PositiveInt | None = None
    max_workers: PositiveInt | None = None

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.max_workers and self.size > self.max_workers:
            raise ValueError(f"min_workers is above max_workers; raise max_workers to {self.size} or more")
        return self

    @property
    def size(self) -> int:
        return self.min_workers or min(2, self.max_workers or 2)
