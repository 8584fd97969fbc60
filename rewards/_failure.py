"""The two ways in which a built-in says that it has no score. Neither is a zero."""

import math
from typing import Self


class Failed(float):
    """One completion could not be scored. It is NaN to TRL, and the reward pool also reports its cause."""

    cause: str

    def __new__(cls, cause: str) -> Self:
        failed = super().__new__(cls, math.nan)
        failed.cause = cause
        return failed

    def __reduce__(self) -> tuple[type[Self], tuple[str]]:
        return type(self), (self.cause,)


class Unavailable(RuntimeError):
    """Nothing more can be scored until a person acts. A run stops at a checkpoint."""

    stops_the_run = True  # the pool looks for this, because the package can be loaded twice under two names
