"""A reward that reports what an environment's `get_reward()` returned."""

from collections.abc import Mapping, Sequence
from typing import Any

from ._failure import Failed
from ._text import Completion
from ._traits import Traits


@Traits(not_swept=("environment",))
def environment_reward(
    completions: Sequence[Completion],
    environment_rewards: Sequence[Mapping[str, float | str | None]] | None = None,
    *,
    environment: str | None = None,
    **_: Any,
) -> list[float | None]:
    """What `get_reward()` returned at the end of the episode. None unless its class is named `environment`, if given.

    `environment_rewards` has, for each completion, the value under its environment's class name, or nothing. A text in
    the value's place says why `get_reward()` failed.
    """
    if environment_rewards is None:
        return [None] * len(completions)
    if not isinstance(environment, str | None):
        raise ValueError(
            "the data's column `environment` took the place of the option of that name; "
            "name the reward as `fn: environment_reward`, and give the class in its args"
        )

    def score(by_class: Mapping[str, float | str | None]) -> float | None:
        value = next(iter(by_class.values()), None) if environment is None else by_class.get(environment)
        return Failed(value) if isinstance(value, str) else value

    return list(map(score, environment_rewards))
