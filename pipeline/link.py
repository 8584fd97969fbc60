"""A coordinator's line to the driver."""

import asyncio
import queue
import time

from pipeline.events import Asking, Event, Orders

_SILENCE_S, _POLL_S = 15, 0.2


class Link:
    """`events` and `polled` are the driver's to use, from its own thread. The rest belongs to the loop."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self.polled = time.monotonic()
        self.stop: asyncio.Future[None] = loop.create_future()  # resolves when the run is asked to stop
        self.orders: asyncio.Queue[Orders] = asyncio.Queue()

    def tell(self, event: Event) -> None:
        self.events.put(event)

    async def ask(self) -> Orders:
        self.tell(Asking())
        return await self.orders.get()

    async def in_touch(self) -> None:
        """Waits while the driver, which holds the lease, is silent."""
        while time.monotonic() - self.polled > _SILENCE_S:
            await asyncio.sleep(_POLL_S)
