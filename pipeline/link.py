"""A coordinator's line to the driver."""

import asyncio
import itertools
import queue
import time

from actors.errors import RunError
from actors.scoring.calls import Call, Failure, Result
from pipeline.events import Asking, Event, Orders, Scoring

_SILENCE_S, _POLL_S = 15, 0.2


class Link:
    """`events` and `polled` are the driver's to use, from its own thread. The rest belongs to the loop."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self.polled = time.monotonic()
        self.stop: asyncio.Future[None] = loop.create_future()  # resolves when the run is asked to stop
        self.orders: asyncio.Queue[Orders] = asyncio.Queue()
        self._numbers = itertools.count()
        self._unanswered: dict[int, asyncio.Future[Result | Failure]] = {}

    def tell(self, event: Event) -> None:
        self.events.put(event)

    async def ask(self) -> Orders:
        self.tell(Asking())
        return await self.orders.get()

    async def score(self, reward: str, call: Call) -> Result | Failure:
        """Has the driver call one of the script's own rewards. There is no deadline, as in TRL."""
        number = next(self._numbers)
        outcome = self._unanswered[number] = asyncio.get_running_loop().create_future()
        self.tell(Scoring(number, reward, call))
        return await outcome

    def answer(self, number: int, answer: Result | Failure | RunError) -> None:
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
