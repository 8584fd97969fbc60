"""Where a coordinator runs: in an actor of its own, or on a laptop in the driver."""

import asyncio
import logging
import queue
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress

from ray import cloudpickle

from actors.errors import RunError, summary
from actors.supplies import Supplies
from pipeline.attempt import attempt
from pipeline.brief import Brief
from pipeline.events import Ended, Event, Notice

_POLL_S = 0.2
_SILENCE_S = 15


class Host:
    """Runs an attempt in a thread, so that Ctrl-C never lands in the middle of it and a notebook's loop is no bar."""

    def __init__(self) -> None:
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._loop = asyncio.new_event_loop()
        self._stop: asyncio.Future[None] = self._loop.create_future()
        self.polled = time.monotonic()
        self._task: asyncio.Task[None] | None = None
        self._thread = threading.Thread(target=self._run, daemon=True)

    def begin(self, brief: Brief) -> None:
        self._task = self._loop.create_task(attempt(brief, self._events.put, self._stop, lambda: _in_touch(self)))
        self._thread.start()

    def events(self) -> list[Event]:
        """Those since the last call. Waits a moment for the first."""
        self.polled = time.monotonic()
        found: list[Event] = []
        with suppress(queue.Empty):
            while True:
                found.append(self._events.get(timeout=0 if found else _POLL_S))
        return found

    def ask_to_stop(self) -> None:
        self._in_loop(lambda: None if self._stop.done() else self._stop.set_result(None))

    def end(self) -> None:
        if self._task:
            self._in_loop(self._task.cancel)
        while self._thread.is_alive():
            with suppress(KeyboardInterrupt):  # taking the actors down has its own time limits
                self._thread.join()

    def _in_loop(self, action: Callable[[], object]) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(action)

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:  # which also ends the tasks that are left
            assert self._task
            self._events.put(Ended(runner.run(_outcome(self._task))))


async def _in_touch(host: Host) -> None:
    """Not a method, or Ray would make the actor an async one."""
    while time.monotonic() - host.polled > _SILENCE_S:
        await asyncio.sleep(_POLL_S)


async def _outcome(task: asyncio.Task[None]) -> Exception | None:
    try:
        await task
    except BaseException as caught:
        error = caught
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, RunError):
            return error
        return RunError(f"the coordinator failed: {summary(error)}\n{''.join(traceback.format_exception(error))}")
    return None


class CoordinatorActor(Host):
    def unpack_and_begin(self, pickled_brief: bytes, supplies: Supplies, search_path: Sequence[str]) -> None:
        """A reward among the brief's may need the user's files to be unpickled."""
        sys.path += [supplies.folder_here(folder) for folder in search_path]
        log = logging.getLogger("grpo")
        log.addHandler(_Relay(self._events.put))
        log.setLevel(logging.INFO)
        log.propagate = False
        self.begin(cloudpickle.loads(pickled_brief))


class _Relay(logging.Handler):
    def __init__(self, tell: Callable[[Event], None]) -> None:
        super().__init__()
        self._tell = tell

    def emit(self, record: logging.LogRecord) -> None:
        self._tell(Notice(record.levelno, record.getMessage()))
