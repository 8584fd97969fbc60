"""Running coroutines from plain code."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, wait
from contextlib import closing, suppress
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class LoopThread:
    """An event loop in a thread of its own. It works in a notebook, which has a loop, and Ctrl-C never lands in it."""

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self._closing = asyncio.Event()
        self._closed: Future[None] = Future()
        threading.Thread(target=self._run, daemon=True).start()

    def call(self, action: Callable[[], object]) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self.loop.call_soon_threadsafe(action)

    def close(self) -> None:
        self.call(self._closing.set)
        _wait_through_ctrl_c(self._closed)

    def _run(self) -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: self.loop) as runner:  # which also ends the tasks that are left
                runner.run(self._closing.wait())
        finally:
            self._closed.set_result(None)


class Background(Generic[T]):
    """A coroutine under way in a `LoopThread`. It sees the context variables of the thread that began it."""

    def __init__(self, thread: LoopThread, work: Coroutine[Any, Any, T]) -> None:
        self.outcome: Future[T] = Future()
        self._thread = thread
        thread.call(lambda: self._begin(work))

    def end(self) -> None:
        """Cancel the coroutine, and wait until it has cleaned up after itself."""
        self._thread.call(lambda: self._task.cancel())
        _wait_through_ctrl_c(self.outcome)

    def _begin(self, work: Coroutine[Any, Any, T]) -> None:
        self._task = asyncio.create_task(work)
        self._task.add_done_callback(self._settle)

    def _settle(self, task: asyncio.Task[T]) -> None:
        try:
            self.outcome.set_result(task.result())
        except BaseException as error:
            self.outcome.set_exception(error)


def run_to_end(work: Coroutine[Any, Any, T]) -> T:
    with closing(LoopThread()) as thread:
        running = Background(thread, work)
        try:
            return running.outcome.result()
        finally:
            running.end()


def _wait_through_ctrl_c(future: Future[Any]) -> None:
    while not future.done():
        with suppress(KeyboardInterrupt):  # taking the actors down has its own time limits
            wait([future])
