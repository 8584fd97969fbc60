"""How many workers a backlog is worth, and how much of a CPU each should reserve."""

import statistics
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

_START_UP_S = 1.0  # a worker is worth starting for about this much work
_SHARES = (0.05, 0.25, 0.5, 1.0)  # of a CPU
_ROUND_DOWN = 0.15  # a waiting worker is also caught computing now and then


@dataclass
class Pace:
    """What has lately been seen of one reward."""

    seconds: deque[float] = field(default_factory=lambda: deque(maxlen=15))
    computing: deque[bool] = field(default_factory=lambda: deque(maxlen=50))

    @property
    def usual_s(self) -> float:
        return statistics.median(self.seconds or [0.0])


@dataclass(frozen=True)
class Backlog:
    pace: Pace
    running: Sequence[float]  # seconds so far, of each call
    queued: int
    waited_s: float  # the longest of those

    @property
    def workers(self) -> int:
        seconds = max(self.pace.usual_s, min(self.running, default=0.0))
        is_held_up = self.queued > 0 and not self.running and self.waited_s > _START_UP_S / 2
        return len(self.running) + max(is_held_up, min(self.queued, int(self.queued * seconds / _START_UP_S)))


def cpus_each(backlogs: Sequence[Backlog]) -> float:
    """About the share of its time that a new worker would compute for."""
    seen = [backlog for backlog in backlogs if backlog.pace.computing and backlog.workers]
    if not seen:
        return _SHARES[0]
    busy = statistics.fmean([statistics.fmean(b.pace.computing) for b in seen], [b.workers for b in seen])
    return next(share for share in _SHARES if share >= busy - _ROUND_DOWN)
