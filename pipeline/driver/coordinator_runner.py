"""Where a coordinator runs: in an actor of its own, or on a laptop in the driver."""

import queue
import time
import traceback
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

from actors.errors import RunError, summary
from pipeline.driver.attempt import attempt
from pipeline.driver.event_loop import Background, LoopThread
from pipeline.driver.script_rewards import Answer
from pipeline.events import Control, DriverChannel, Ended, Event
from pipeline.rollout.spec import RunSpec

_POLL_S = 0.2
_OBJECTS_A_COLLECTION = 100_000  # at the default of 700, a large batch is searched for cycles again and again

Attempt = Callable[[RunSpec, DriverChannel], Coroutine[Any, Any, None]]


class LocalCoordinator:
    """Runs one attempt in the background: in a thread of its own, unless it is given one to share."""

    def __init__(self, thread: LoopThread | None = None, attempt: Attempt = attempt) -> None:
        self._thread, self._owns_thread, self._attempt = thread or LoopThread(), not thread, attempt
        self._link = DriverChannel(self._thread.loop)
        self._running: Background[None] | None = None

    def begin(self, spec: RunSpec) -> None:
        self._running = Background(self._thread, self._attempt(spec, self._link))
        self._running.outcome.add_done_callback(lambda done: self._link.tell(Ended(explained(done.exception()))))

    def events(self) -> list[Event]:
        """Those since the last call. Waits a moment for the first."""
        self._link.polled = time.monotonic()
        found: list[Event] = []
        with suppress(queue.Empty):
            while True:
                found.append(self._link.events.get(timeout=0 if found else _POLL_S))
        return found

    def order(self, orders: Control) -> None:
        self._thread.call(lambda: self._link.orders.put_nowait(orders))

    def answer(self, number: int, answer: Answer) -> None:
        self._thread.call(lambda: self._link.answer(number, answer))

    def ask_to_stop(self) -> None:
        self._thread.call(lambda: None if self._link.stop.done() else self._link.stop.set_result(None))

    def end(self) -> None:
        if self._running:
            self._running.end()
        if self._owns_thread:
            self._thread.close()


def explained(error: BaseException | None) -> RunError | None:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if error is None or isinstance(error, RunError):
        return error
    return RunError(f"the coordinator failed: {summary(error)}\n{''.join(traceback.format_exception(error))}")
