"""Measuring where the time goes."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Stopwatch:
    """Wall time by activity. Time in which several tasks do the same thing counts once."""

    def __init__(self, now: Callable[[], float] = time.monotonic) -> None:
        self._now = now
        self._counted_until = now()
        self._running: Counter[str] = Counter()
        self._seconds: defaultdict[str, float] = defaultdict(float)

    @contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        self._advance()
        self._running[activity] += 1
        try:
            yield
        finally:
            self._advance()
            self._running[activity] -= 1

    def take(self) -> defaultdict[str, float]:
        """The seconds of each activity since the last call."""
        self._advance()
        seconds, self._seconds = self._seconds, defaultdict(float)
        return seconds

    def _advance(self) -> None:
        now = self._now()
        for activity, tasks in self._running.items():
            if tasks:
                self._seconds[activity] += now - self._counted_until
        self._counted_until = now
