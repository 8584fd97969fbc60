"""Processor time for the checks of one completion."""

SECONDS = 3.0


class Budget:
    """Each completion has its own, so that its score does not depend on how slow the others were to check."""

    def __init__(self) -> None:
        self.seconds = SECONDS  # what is left

    def spend(self, seconds: float) -> None:
        self.seconds -= seconds


def seconds_needed(*_: object, **__: object) -> float:
    """For the reward pool, whose deadline has to hold a group in which every completion uses up its time."""
    return SECONDS
