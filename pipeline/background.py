"""Running a coroutine from plain code."""

import asyncio
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")


def run_to_end(work: Coroutine[Any, Any, T]) -> T:
    """In a thread, so that it works where a loop is already running and Ctrl-C never lands in the middle of it."""
    loop = asyncio.new_event_loop()
    task = loop.create_task(work)

    async def outcome() -> T:
        return await task

    def run_loop() -> T:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:  # which also ends the tasks that are left
            return runner.run(outcome())

    running = ThreadPoolExecutor(1).submit(run_loop)
    try:
        return running.result()
    finally:
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(task.cancel)
        while not running.done():
            with suppress(KeyboardInterrupt):  # taking the actors down has its own time limits
                wait([running])
