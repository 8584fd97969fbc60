"""A reward that stays in the script's own process, as in TRL."""

from collections.abc import Callable
from typing import Any


class InScript:
    """Stands for `function` in a config. Other processes get its name alone, so it need not be fit for pickling.

    `state_for` is given each call first, and returns the `trainer_state` for it.
    """

    def __init__(self, name: str, function: Any = None, state_for: Callable[[Any], Any] | None = None) -> None:
        self.__name__, self.function, self.state_for = name, function, state_for
        self.seconds = 0.0  # spent on batches for training

    def __reduce__(self) -> tuple[Any, ...]:
        return InScript, (self.__name__,)

    def __call__(self, **keywords: Any) -> Any:
        raise RuntimeError(f"{self.__name__} can only be called in the script's process")
