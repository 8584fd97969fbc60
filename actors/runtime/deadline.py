"""Waiting for another process, but not for ever."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

T = TypeVar("T")

_TICK_S = 0.5


async def within(answer: Awaitable[T], seconds: float | Callable[[], float]) -> T:
    """Await `answer`, or raise TimeoutError. If `seconds` is a function, the limit can change during the wait.

    This counts ticks instead of reading the clock, so that time in which this process was suspended does not count.
    """
    task = asyncio.ensure_future(answer)
    waited = 0.0
    try:
        while (left := (seconds() if callable(seconds) else seconds) - waited) > 0:
            tick = min(left, _TICK_S)
            await asyncio.wait([task], timeout=tick)
            if task.done():
                return task.result()
            waited += tick
        raise TimeoutError
    finally:
        task.cancel()
