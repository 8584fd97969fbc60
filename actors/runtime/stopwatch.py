"""Where the time goes."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Stopwatch:
    """Wall time by activity. Time in which several tasks do the same thing counts once."""

    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self._busy: Counter[str] = Counter()
        self._since: dict[str, float] = {}

    @contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        self._since.setdefault(activity, time.monotonic())
        self._busy[activity] += 1
        try:
            yield
        finally:
            self._busy[activity] -= 1
            if not self._busy[activity]:
                self.seconds[activity] += time.monotonic() - self._since.pop(activity)


class BusyClock:
    """Time in which several calls are at work counts once."""

    def __init__(self, now: Callable[[], float] = time.monotonic) -> None:
        self._now, self._calls = now, 0
        self._since = self._seconds = 0.0

    @contextmanager
    def working(self) -> Iterator[None]:
        self._advance()
        self._calls += 1
        try:
            yield
        finally:
            self._advance()
            self._calls -= 1

    def take(self) -> float:
        """The busy seconds since the last call."""
        self._advance()
        seconds, self._seconds = self._seconds, 0.0
        return seconds

    def _advance(self) -> None:
        now = self._now()
        self._seconds += now - self._since if self._calls else 0
        self._since = now
