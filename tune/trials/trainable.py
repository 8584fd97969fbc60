"""The trainable that Ray Tune runs for a job. The shared actors do the work, so it only passes on the job's results.

This module is pickled by value, because a user's own `tune.py` would hide it from a worker.
"""

import asyncio
from collections import defaultdict
from typing import Any

import ray
from ray.tune import Trainable


class Results:
    """An actor with a queue of results for each of Ray Tune's trials."""

    def __init__(self) -> None:
        self._queues: dict[str, asyncio.Queue[dict[str, Any]]] = defaultdict(asyncio.Queue)

    async def put(self, trial_id: str, result: dict[str, Any]) -> None:
        self._queues[trial_id].put_nowait(result)

    async def get(self, trial_id: str) -> dict[str, Any]:
        return await self._queues[trial_id].get()


class GrpoTrial(Trainable):
    results: Any

    def step(self) -> dict[str, Any]:
        return ray.get(self.results.get.remote(self.config["id"]))

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        return True
