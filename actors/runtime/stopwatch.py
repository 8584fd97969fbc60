"""Where the time goes."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator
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
