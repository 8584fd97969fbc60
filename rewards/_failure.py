"""The two ways in which a built-in says that it has no score. Neither is a zero."""

import math
from typing import Self


class Failed(float):
    """The score of a completion that could not be scored. TRL sees NaN, and the reward pool also reports `cause`.

    `by_text` says that the text itself was refused. Without it, the pool tries the completion again to find out.
    """

    cause: str
    by_text: bool

    def __new__(cls, cause: str, by_text: bool = False) -> Self:
        failed = super().__new__(cls, math.nan)
        failed.cause, failed.by_text = cause, by_text
        return failed

    def __reduce__(self) -> tuple[type[Self], tuple[str, bool]]:
        return type(self), (self.cause, self.by_text)


class Unavailable(RuntimeError):
    """Nothing more can be scored until a person acts. A run stops at a checkpoint."""

    stops_the_run = True  # The pool checks this and not the type, as the package may be loaded under two names.
