"""Processor time for the checks of one call."""

_MOST, _LEAST, _SPARE = 2.0, 0.2, 4.0  # seconds


class Budget:
    """Slow checks draw on spare time that the call shares, so a whole group of them cannot reach its deadline."""

    def __init__(self) -> None:
        self._spare = _SPARE

    @property
    def seconds(self) -> float:
        """What the next check may take."""
        return max(_LEAST, min(_MOST, self._spare / 2))

    def spend(self, seconds: float) -> None:
        if seconds > _LEAST:
            self._spare -= seconds
