"""The pool's side of a worker that runs many calls to async rewards at once."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from ray.exceptions import RayTaskError

from actors.scoring.actor import deadline_missed
from actors.scoring.calls import Failure, Inconclusive, Outcome, RewardRequest
from actors.scoring.handle import WORKER_DEATHS, PinnedWorkers, WorkerEndedError, WorkerHandle

log = logging.getLogger("grpo")

_GRACE_S = 2  # extra time for the worker to report a missed deadline itself
_PING_EVERY_S = 1


class AsyncWorker:
    """Starts its worker when a call first needs it, and again whenever the worker has ended."""

    def __init__(self, start_worker: Callable[[], WorkerHandle], pins: PinnedWorkers, max_calls: int) -> None:
        self._start_worker, self.pins, self._max_calls = start_worker, pins, max_calls
        self._slots: defaultdict[int, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(max_calls))
        self._taking_all_slots = asyncio.Lock()
        self._pinger: asyncio.Task[None] | None = None
        self._is_closed = False
        self.worker: WorkerHandle | None = None
        self.running_calls = self._started_calls = 0

    def start(self) -> WorkerHandle:
        if not self.worker or (self.worker.ended_because and not self._is_closed):
            self.worker = self._start_worker()
        return self.worker

    async def call(
        self, index: int, call: RewardRequest, timeout_s: float | None, deadlines: int = 1, alone: bool = False
    ) -> Outcome:
        """With `alone`, wait until no other call to this reward runs. Without `timeout_s`, ping the worker instead."""
        async with self._all_slots(index) if alone else self._slots[index]:
            self.running_calls += 1
            self._started_calls += 1
            began_alone, number = self.running_calls == 1, self._started_calls
            if timeout_s is None and not self._pinger:
                self._pinger = asyncio.create_task(self._keep_pinging())
            try:
                outcome = await self._call(await self._loaded_worker(), index, call, timeout_s, deadlines)
            except WORKER_DEATHS:
                outcome = Inconclusive("its worker died while it loaded the rewards")
            finally:
                self.running_calls -= 1
        # A late call is only at fault if it ran alone. Other calls can hold up the loop, or fill the reward's limits.
        if isinstance(outcome, Inconclusive) and outcome.is_late and began_alone and number == self._started_calls:
            return Failure(outcome.cause)
        return outcome

    def close(self) -> None:
        self._is_closed = True
        if self._pinger:
            self._pinger.cancel()
        if self.worker:
            self.worker.end()

    async def _loaded_worker(self) -> WorkerHandle:
        """A worker that found no node in time is requested again, and the wait does not count against the call."""
        while True:
            worker = self.start()
            try:
                await asyncio.shield(worker.loading)
                return worker
            except WORKER_DEATHS as error:
                worker.end()
                if worker.process or not isinstance(error, WorkerEndedError) or self._is_closed:
                    raise
                log.info("Waiting for the worker of the async rewards to start.")

    async def _call(
        self, worker: WorkerHandle, index: int, call: RewardRequest, timeout_s: float | None, deadlines: int
    ) -> Outcome:
        try:
            await worker.warm_up(index)
            timeout_s = timeout_s and deadlines * await worker.deadline(index, [call], timeout_s)
            scoring = worker.actor.score.remote(index, call, timeout_s)
            outcome, has_changed = await worker.answer(scoring, timeout_s and timeout_s + _GRACE_S)
            if has_changed:
                self.pins.changed_in(index, worker)
        except RayTaskError as error:
            raise error.cause from None
        except TimeoutError:
            worker.end("an async reward blocked its worker")
            outcome = None
        except WORKER_DEATHS:
            return Inconclusive(worker.end())
        return outcome or Inconclusive(deadline_missed(timeout_s or 0), is_late=True)

    @asynccontextmanager
    async def _all_slots(self, index: int) -> AsyncIterator[None]:
        # Without the lock, two callers could each hold some of the slots and wait for the rest for ever.
        async with self._taking_all_slots, AsyncExitStack() as slots:
            for _ in range(self._max_calls):
                await slots.enter_async_context(self._slots[index])
            yield

    async def _keep_pinging(self) -> None:
        while True:
            await asyncio.sleep(_PING_EVERY_S)
            if self.running_calls and self.worker and not self.worker.ended_because and not self.worker.is_warming:
                with suppress(*WORKER_DEATHS):  # the running calls notice the death themselves
                    await self.worker.ping()
