"""What the coordinator tells the driver, in order. Only the driver writes the run folder."""

from collections.abc import Callable
from dataclasses import astuple, dataclass
from typing import Any

from actors.scoring.calls import Call
from actors.scoring.states import States
from actors.types import Metrics
from pipeline.inputs.schedule import Cursor, Turn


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
    is_interim: bool = False  # written only because of the time, and kept only until the next one


@dataclass(frozen=True)
class Evaluated:
    step: int
    metrics: Metrics
    records: list[dict[str, Any]]


@dataclass(frozen=True)
class Asking:
    """The coordinator waits for `Orders`."""


@dataclass(frozen=True)
class Scoring:
    """The coordinator waits for a reward that runs in the driver, and its answer has to bear this `number`."""

    number: int
    reward: str
    call: Call


@dataclass(frozen=True)
class Notice:
    level: int
    text: str


@dataclass(frozen=True)
class Ended:
    error: Exception | None


@dataclass(frozen=True)
class Orders:
    """What the driver wants done before the next batch."""

    evaluate: bool = False
    save: bool = False
    finish: bool = False  # save, and end well
    fail: str = ""  # save, and end with this error

    def __or__(self, other: "Orders") -> "Orders":
        return Orders(*(mine or theirs for mine, theirs in zip(astuple(self), astuple(other), strict=True)))


Event = Trained | Saved | Evaluated | Asking | Scoring | Notice | Ended
Watcher = Callable[[Event], Orders | None]  # in the driver, sees each Trained, Saved and Evaluated
