"""A worker that many async calls share."""

import asyncio
from typing import Any

import ray
from ray.exceptions import RayTaskError

from actors.scoring.actor import AsyncRewardWorker, Inconclusive, deadline_missed
from actors.scoring.calls import Call, Failure, Result
from actors.scoring.worker import DEATHS, Lost, Worker

_GRACE_S = 2  # for the worker to report a missed deadline itself


class SharedWorker:
    """Started when first needed, and again after it has ended."""

    def __init__(self, setup: ray.ObjectRef, cpus: float, **options: Any) -> None:
        self._setup, self._cpus, self._options = setup, cpus, options
        self.worker: Worker | None = None
        self.calls = 0

    def start(self) -> Worker:
        if not self.worker or self.worker.ended_because:
            self.worker = Worker(AsyncRewardWorker, self._setup, self._cpus, max_concurrency=10_000, **self._options)
        return self.worker

    async def call(self, index: int, call: Call, timeout_s: float | None) -> Result | Failure | Inconclusive | Lost:
        worker = self.start()
        self.calls += 1
        try:
            await worker.warm_up(index)
            scoring = worker.actor.score.remote(index, call, timeout_s)
            return await asyncio.wait_for(scoring, timeout_s and timeout_s + _GRACE_S)
        except RayTaskError as error:
            raise error.cause from None
        except TimeoutError:
            worker.end("an async reward blocked its worker")
            return Inconclusive(deadline_missed(timeout_s or 0))
        except DEATHS:
            return worker.end()
        finally:
            self.calls -= 1

    def close(self) -> None:
        if self.worker:
            self.worker.end()
