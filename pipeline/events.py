"""What the coordinator tells the driver, in order. Only the driver writes the run folder."""

from dataclasses import dataclass
from typing import Any

from actors.scoring.states import States
from actors.types import Metrics
from pipeline.schedule import Cursor, Turn


@dataclass(frozen=True)
class Trained:
    turn: Turn
    steps: list[Metrics]
    records: list[dict[str, Any]]


@dataclass(frozen=True)
class Saved:
    """The learner has written its part of a checkpoint."""

    cursor: Cursor
    reward_states: States


@dataclass(frozen=True)
class Evaluated:
    step: int
    metrics: Metrics
    records: list[dict[str, Any]]


@dataclass(frozen=True)
class Notice:
    level: int
    text: str


@dataclass(frozen=True)
class Ended:
    error: Exception | None


Event = Trained | Saved | Evaluated | Notice | Ended
