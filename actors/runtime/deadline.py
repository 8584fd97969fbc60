"""Waiting for another process, but not for ever."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

T = TypeVar("T")

_TICK_S = 0.5


async def within(answer: Awaitable[T], seconds: float | Callable[[], float]) -> T:
    """Raises TimeoutError after so many seconds. A function lets the limit change meanwhile.

    It counts ticks, and not the clock, so that time in which this process was suspended is not held against another.
    """
    task, waited = asyncio.ensure_future(answer), 0.0
    try:
        while (left := (seconds() if callable(seconds) else seconds) - waited) > 0:
            tick = min(left, _TICK_S)
            if (await asyncio.wait([task], timeout=tick))[0]:
                return task.result()
            waited += tick
        raise TimeoutError
    finally:
        task.cancel()
