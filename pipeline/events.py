"""What the coordinator tells the driver, in order. Only the driver writes the run folder."""

import asyncio
import itertools
import queue
import time
from collections.abc import Callable
from dataclasses import astuple, dataclass
from typing import Any

from actors.errors import RunError, TrainingError
from actors.scoring.calls import Failure, RewardRequest, RewardResult
from actors.scoring.states import States
from actors.types import Metrics
from pipeline.inputs.schedule import BatchPlan, TrainingPosition


@dataclass(frozen=True)
class Trained:
    plan: BatchPlan
    steps: list[Metrics]
    records: list[dict[str, Any]]


@dataclass(frozen=True)
class Saved:
    """The learner has written its part of a checkpoint."""

    cursor: TrainingPosition
    reward_states: States
    is_interim: bool = False  # written only because of the time, and kept only until the next one


@dataclass(frozen=True)
class Evaluated:
    step: int
    metrics: Metrics
    records: list[dict[str, Any]]


@dataclass(frozen=True)
class Asking:
    """The coordinator waits for `Control`."""


@dataclass(frozen=True)
class Scoring:
    """The coordinator waits for a reward that runs in the driver, and its answer has to bear this `number`."""

    number: int
    reward: str
    call: RewardRequest


@dataclass(frozen=True)
class Notice:
    level: int
    text: str


@dataclass(frozen=True)
class Ended:
    error: Exception | None


@dataclass(frozen=True)
class Control:
    """What the driver wants done before the next batch."""

    evaluate: bool = False
    save: bool = False
    finish: bool = False  # save, and end well
    fail: TrainingError | None = None  # save, and end with this error

    def __or__(self, other: "Control") -> "Control":
        return Control(*(mine or theirs for mine, theirs in zip(astuple(self), astuple(other), strict=True)))


Event = Trained | Saved | Evaluated | Asking | Scoring | Notice | Ended
Callback = Callable[[Event], Control | None]  # in the driver, sees each Trained, Saved and Evaluated


_SILENCE_S, _POLL_S = 15, 0.2


class DriverChannel:
    """`events` and `polled` are the driver's to use, from its own thread. The rest belongs to the loop."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self.polled = time.monotonic()
        self.stop: asyncio.Future[None] = loop.create_future()  # resolves when the run is asked to stop
        self.orders: asyncio.Queue[Control] = asyncio.Queue()
        self._numbers = itertools.count()
        self._unanswered: dict[int, asyncio.Future[RewardResult | Failure]] = {}

    def tell(self, event: Event) -> None:
        self.events.put(event)

    async def ask(self) -> Control:
        self.tell(Asking())
        return await self.orders.get()

    async def score(self, reward: str, call: RewardRequest) -> RewardResult | Failure:
        """Has the driver call one of the script's own rewards. There is no deadline, as in TRL."""
        number = next(self._numbers)
        outcome = self._unanswered[number] = asyncio.get_running_loop().create_future()
        self.tell(Scoring(number, reward, call))
        return await outcome

    def answer(self, number: int, answer: RewardResult | Failure | RunError) -> None:
        if (outcome := self._unanswered.pop(number)).cancelled():
            return
        if isinstance(answer, RunError):
            outcome.set_exception(answer)
        else:
            outcome.set_result(answer)

    async def in_touch(self) -> None:
        """Waits while the driver, which holds the lease, is silent."""
        while time.monotonic() - self.polled > _SILENCE_S:
            await asyncio.sleep(_POLL_S)
