"""A weight that follows how well the policy does on another reward."""

import functools
import importlib
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

from pydantic import Field, PositiveFloat, model_validator

from ._options import Options
from ._traits import Traits


class _Options(Options):
    reward: Any
    args: dict[str, Any] = Field(default_factory=dict)
    threshold: float = 0.5
    target: float = Field(default=0.5, gt=0, lt=1)
    rate: float = Field(default=0.05, gt=0, le=10)
    min_weight: PositiveFloat = 0.25
    max_weight: PositiveFloat = 4.0

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not callable(self.reward) and not (isinstance(self.reward, str) and self.reward):
            raise ValueError("name the reward to wrap in args.reward")
        if self.reward == "adaptive" or isinstance(self.reward, adaptive):
            raise ValueError("it cannot wrap another adaptive reward; wrap the inner one directly")
        if self.min_weight > self.max_weight:
            raise ValueError("min_weight is above max_weight; swap them")
        return self


class Weighting:
    """The update rule alone, for the reward pool, which stores the weight and calls the wrapped reward itself."""

    def __init__(self, options: dict[str, Any]) -> None:
        self.options = _Options.read({"reward": None} | options)
        self.initial = self._bounded(1.0)

    def after(self, weight: float, scores: Sequence[float | None]) -> float:
        """Return the weight for the next call. A missing score counts as neither a success nor a failure."""
        known = [score for score in scores if score is not None and math.isfinite(score)]
        if not known:
            return weight
        success = sum(score >= self.options.threshold for score in known) / len(known)
        return self._bounded(weight * math.exp(self.options.rate * (self.options.target - success)))

    def _bounded(self, weight: float) -> float:
        return min(max(weight, self.options.min_weight), self.options.max_weight)


@Traits(weighting=Weighting, not_swept=("reward",))
class adaptive:
    """Another reward times a weight that rises while success is below `target`, and falls while it is above.

    A success is a score of `threshold` or more. After each call the weight is multiplied by
    exp(`rate` * (`target` - success)), within `min_weight` and `max_weight`.
    """

    def __new__(cls, reward: Any = None, **options: Any) -> "adaptive":
        # TRL awaits a reward only if its class says that it is async.
        is_async = reward is not None and _is_async(_build_reward(reward, options.get("args", {})))
        kind: type[adaptive] = _AsyncAdaptive if is_async else cls
        return object.__new__(kind)

    def __init__(self, reward: Any, **options: Any) -> None:
        self.given = {"reward": reward, **options}
        self._rule = Weighting(self.given)
        self._reward = _build_reward(reward, self._rule.options.args)
        self.weight = self._rule.initial
        self.__name__ = "adaptive"

    def __call__(self, **keywords: Any) -> Any:
        return self._weigh(self._reward(**keywords))

    def _weigh(self, scores: Sequence[float | None]) -> list[float | None]:
        weight = self.weight
        self.weight = self._rule.after(weight, scores)
        return [None if score is None else weight * score for score in scores]


class _AsyncAdaptive(adaptive):
    async def __call__(self, **keywords: Any) -> Any:
        return self._weigh(await self._reward(**keywords))


def _build_reward(reward: Any, args: dict[str, Any]) -> Callable[..., Any]:
    if isinstance(reward, str):
        built_ins = importlib.import_module(str(__package__))
        if reward not in built_ins.__all__:
            raise ValueError(f"there is no built-in reward {reward!r}; pass the function itself")
        reward = getattr(built_ins, reward)
    built: Any = reward(**args) if inspect.isclass(reward) else functools.partial(reward, **args)
    return built


def _is_async(reward: Any) -> bool:
    while isinstance(reward, functools.partial):
        reward = reward.func
    return inspect.iscoroutinefunction(reward) or inspect.iscoroutinefunction(reward.__call__)
