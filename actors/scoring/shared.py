"""A worker that many async calls share."""

import asyncio
from collections import defaultdict
from typing import Any

import ray
from ray.exceptions import RayTaskError

from actors.scoring.actor import AsyncRewardWorker, Inconclusive, deadline_missed
from actors.scoring.calls import Call, Failure, Result
from actors.scoring.worker import DEATHS, Lost, Worker

_GRACE_S = 2  # for the worker to report a missed deadline itself


class SharedWorker:
    """Started when first needed, and again after it has ended."""

    def __init__(self, setup: ray.ObjectRef, max_calls: int, cpus: float, **options: Any) -> None:
        self._setup, self._cpus, self._options = setup, cpus, options | {"max_concurrency": 100_000}
        self._admission: defaultdict[int, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(max_calls))
        self.worker: Worker | None = None
        self.calls = self._calls_ever = 0

    def start(self) -> Worker:
        if not self.worker or self.worker.ended_because:
            self.worker = Worker(AsyncRewardWorker, self._setup, self._cpus, **self._options)
        return self.worker

    async def call(self, index: int, call: Call, timeout_s: float | None) -> Result | Failure | Inconclusive | Lost:
        async with self._admission[index]:
            self.calls, self._calls_ever = self.calls + 1, self._calls_ever + 1
            before = (self.calls, self._calls_ever)
            try:
                outcome = await self._call(self.start(), index, call, timeout_s)
            finally:
                self.calls -= 1
        # Beside other calls, it may have waited for them: for the loop, or for a limit of the reward's own.
        was_alone = before == (1, self._calls_ever)
        return outcome or (Failure if was_alone else Inconclusive)(deadline_missed(timeout_s or 0))

    @staticmethod
    async def _call(worker: Worker, index: int, call: Call, timeout_s: float | None) -> Result | Failure | Lost | None:
        try:
            await worker.warm_up(index)
            scoring = worker.actor.score.remote(index, call, timeout_s)
            return await asyncio.wait_for(scoring, timeout_s and timeout_s + _GRACE_S)
        except RayTaskError as error:
            raise error.cause from None
        except TimeoutError:
            worker.end("an async reward blocked its worker")
            return None
        except DEATHS:
            return worker.end()

    def close(self) -> None:
        if self.worker:
            self.worker.end()
