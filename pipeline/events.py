"""What the coordinator tells the driver, and what the driver answers.

Both are in one process. The coordinator runs on an event loop in its own thread. The driver is the thread that started
the run: it alone writes the run folder and calls a script's callbacks, rewards, tools and stream.
"""

import asyncio
import queue
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from actors.environments.calls import Call, Outcome
from actors.errors import TrainingError
from actors.scoring.calls import Failure, RewardRequest, RewardResult
from actors.scoring.states import States
from actors.types import Metrics
from pipeline.inputs.schedule import BatchPlan, TrainingPosition

_MOST_LAG_S = 15


@dataclass(frozen=True)
class Trained:
    plan: BatchPlan
    steps: list[Metrics]
    records: list[dict[str, Any]]  # the lines for `completions/`
    tokens: int = 0  # of the completions, each with its prompt


@dataclass(frozen=True)
class Saved:
    """The learners have written their part of a checkpoint. It counts once the driver has committed it.

    Later steps may have been reported while they wrote, but no later evaluation or checkpoint.
    An interim checkpoint is announced a second time if it becomes an ordinary one.
    """

    cursor: TrainingPosition
    reward_states: States
    is_interim: bool = False  # nobody asked for it, and it is kept only until the next one


@dataclass(frozen=True)
class Evaluated:
    step: int
    metrics: Metrics
    records: list[dict[str, Any]]


@dataclass(frozen=True)
class Control:
    """What the driver wants done before the next batch."""

    evaluate: bool = False
    save: bool = False
    finish: bool = False  # save, and end the run successfully
    fail: TrainingError | None = None  # save, and end the run with this error

    def __or__(self, other: "Control") -> "Control":
        return Control(**{name: value or getattr(other, name) for name, value in vars(self).items()})


Event = Trained | Saved | Evaluated
Callback = Callable[[Event], Control | None]


@dataclass(frozen=True)
class ControlRequest:
    """Asks what the callbacks have wanted since the last request."""

    answer: Future[Control] = field(default_factory=Future)


@dataclass(frozen=True)
class ScriptRewardCall:
    """Asks the driver to call a reward that runs in the script's own process."""

    reward: str
    request: RewardRequest
    answer: Future[RewardResult | Failure] = field(default_factory=Future)


@dataclass(frozen=True)
class ScriptToolCall:
    """Asks the driver to begin a call of a tool or an environment in the script's own process."""

    call: Call
    answer: Future[Future[Outcome]] = field(default_factory=Future)


@dataclass(frozen=True)
class StreamRead:
    """Asks the driver to read the training stream up to a number of prompts, once the callbacks have had their say."""

    count: int
    answer: Future[None] = field(default_factory=Future)


Message = Event | ControlRequest | ScriptRewardCall | ScriptToolCall | StreamRead


class DriverChannel:
    """The coordinator puts messages in, and the driver takes them out in the same order."""

    def __init__(self, loop: asyncio.AbstractEventLoop, has_callbacks: bool = False) -> None:
        self.stop: asyncio.Future[None] = loop.create_future()  # resolves when the run is asked to stop
        self.has_callbacks = has_callbacks
        self._messages: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self._caught_up_at = time.monotonic()

    def emit(self, event: Event) -> None:
        self._messages.put(event)

    async def control(self) -> Control:
        """Waits for the driver only if a callback may answer, or if the driver lags and events would pile up."""
        if not self.has_callbacks and time.monotonic() - self._caught_up_at < _MOST_LAG_S:
            return Control()
        message = ControlRequest()
        self._messages.put(message)
        return await asyncio.wrap_future(message.answer)

    async def call_script_reward(self, reward: str, request: RewardRequest) -> RewardResult | Failure:
        """There is no deadline, as in TRL."""
        message = ScriptRewardCall(reward, request)
        self._messages.put(message)
        return await asyncio.wrap_future(message.answer)

    async def call_script_tool(self, call: Call) -> Awaitable[Outcome]:
        message = ScriptToolCall(call)
        self._messages.put(message)
        return asyncio.wrap_future(await asyncio.wrap_future(message.answer))

    async def read_stream(self, count: int) -> None:
        message = StreamRead(count)
        self._messages.put(message)
        await asyncio.wrap_future(message.answer)

    def close(self) -> None:
        self._messages.put(None)

    def receive(self, timeout_s: float) -> Message | None:
        """For the driver's thread. Returns None after `close`, and raises `queue.Empty` if nothing comes in time."""
        if self._messages.empty():
            self._caught_up_at = time.monotonic()
        return self._messages.get(timeout=timeout_s)
