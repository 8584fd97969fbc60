"""A worker that many async calls share."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any

import ray
from ray.exceptions import RayTaskError

from actors.scoring.actor import AsyncRewardWorker, Inconclusive, deadline_missed
from actors.scoring.calls import Call, Failure, Result
from actors.scoring.handle import DEATHS, EndedError, Lost, Patience, Worker
from actors.scoring.pins import Pins

log = logging.getLogger("grpo")

_GRACE_S = 2  # for the worker to report a missed deadline itself
_PING_EVERY_S = 1


class SharedWorker:
    """Started when first needed, and again after it has ended."""

    def __init__(
        self, setup: ray.ObjectRef, patience: Patience, pins: Pins, max_calls: int, cpus: float, **options: Any
    ) -> None:
        self._setup, self._patience, self.pins = setup, patience, pins
        self._max_calls, self._cpus, self._options = max_calls, cpus, options | {"max_concurrency": 100_000}
        self._admission: defaultdict[int, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(max_calls))
        self._clearing = asyncio.Lock()
        self._watch: asyncio.Task[None] | None = None
        self._is_closed = False
        self.worker: Worker | None = None
        self.calls = self._calls_ever = 0

    def start(self) -> Worker:
        if not self.worker or (self.worker.ended_because and not self._is_closed):
            self.worker = Worker(AsyncRewardWorker, self._setup, self._patience, self._cpus, **self._options)
        return self.worker

    async def call(
        self, index: int, call: Call, timeout_s: float | None, deadlines: int = 1, alone: bool = False
    ) -> Result | Failure | Inconclusive | Lost:
        """`alone` waits until no other call of that reward runs. Without `timeout_s`, the worker is pinged."""
        async with self._all_places(index) if alone else self._admission[index]:
            self.calls, self._calls_ever = self.calls + 1, self._calls_ever + 1
            before = (self.calls, self._calls_ever)
            if timeout_s is None and not self._watch:
                self._watch = asyncio.create_task(self._keep_watch())
            try:
                outcome = await self._call(await self._loaded_worker(), index, call, timeout_s, deadlines)
            except DEATHS:
                outcome = Lost("its worker died while it loaded the rewards")
            finally:
                self.calls -= 1
        # Beside other calls, it may have waited for them: for the loop, or for a limit of the reward's own.
        if isinstance(outcome, Inconclusive) and before == (1, self._calls_ever):
            return Failure(outcome.cause)
        return outcome

    def close(self) -> None:
        self._is_closed = True
        if self._watch:
            self._watch.cancel()
        if self.worker:
            self.worker.end()

    async def _loaded_worker(self) -> Worker:
        """One that found no node in time is asked for again, at no cost to the call."""
        while True:
            worker = self.start()
            try:
                await asyncio.shield(worker.loading)
            except DEATHS as error:
                worker.end()
                if worker.process or not isinstance(error, EndedError) or self._is_closed:
                    raise
                log.info("Waiting for the worker of the async rewards to start.")
            else:
                return worker

    async def _call(
        self, worker: Worker, index: int, call: Call, timeout_s: float | None, deadlines: int
    ) -> Result | Failure | Inconclusive | Lost:
        try:
            await worker.warm_up(index)
            timeout_s = timeout_s and deadlines * await worker.deadline(index, [call], timeout_s)
            scoring = worker.actor.score.remote(index, call, timeout_s)
            outcome, has_changed = await worker.answer(scoring, timeout_s and timeout_s + _GRACE_S)
        except RayTaskError as error:
            raise error.cause from None
        except TimeoutError:
            worker.end("an async reward blocked its worker")
            return Inconclusive(deadline_missed(timeout_s or 0))
        except DEATHS:
            return worker.end()
        if has_changed:
            self.pins.changed_in(index, worker)
        return outcome or Inconclusive(deadline_missed(timeout_s or 0))

    @asynccontextmanager
    async def _all_places(self, index: int) -> AsyncIterator[None]:
        async with self._clearing, AsyncExitStack() as places:
            for _ in range(self._max_calls):
                await places.enter_async_context(self._admission[index])
            yield

    async def _keep_watch(self) -> None:
        while True:
            await asyncio.sleep(_PING_EVERY_S)
            if self.calls and (worker := self.worker) and not worker.ended_because and not worker.is_warming:
                with suppress(*DEATHS):  # its calls find that out too
                    await worker.ping()
