"""All the learners of a run, seen as one."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import ray

from actors.errors import RunError
from actors.learning.actor import LearnerGroup, Published
from actors.learning.config import LearnerSpec
from actors.learning.partition import shares
from actors.placement import Placement
from actors.types import Batch, Metrics

_STOP_WAIT_S = 10
_RAY_TRAIN_SETTINGS = {
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "RAY_WARN_BLOCKING_GET_INSIDE_ASYNC": "0",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "600",
}


class Learners:
    def __init__(self, spec: LearnerSpec, tokenizer: Any, placement: Placement) -> None:
        self._count = placement.count
        variables = _RAY_TRAIN_SETTINGS | placement.env_vars()  # the workers inherit them
        actor = ray.remote(LearnerGroup).options(num_cpus=0, runtime_env={"env_vars": variables})
        self._group = actor.remote(placement.count)
        self._group.run.remote(spec, ray.cloudpickle.dumps(tokenizer), placement)

    async def train(self, batch: Batch) -> None:
        """Hand each learner its share. `publication` follows."""
        await _answer(self._group.deliver.remote(shares(batch, self._count)))

    async def publication(self, take: Callable[[ray.ObjectRef], Awaitable[None]]) -> list[Metrics]:
        """Pass each bucket of the next weights to `take`, and return the metrics of the steps that made them."""
        while not isinstance(message := await _answer(self._group.receive.remote()), Published):
            if isinstance(message, RunError):
                raise message
            await take(message.reference)
        return message.steps

    async def save(self) -> None:
        """Write a checkpoint now, between two batches."""
        await self.train(Batch.of([], steps=0, save=True))
        await self.publication(lambda _: asyncio.sleep(0))

    def close(self) -> None:
        ray.wait([self._group.stop.remote()], timeout=_STOP_WAIT_S)
        ray.kill(self._group)


async def _answer(call: ray.ObjectRef) -> Any:
    try:
        return await call
    except ray.exceptions.RayError as error:
        raise RunError(f"the learners were lost: {error}") from None
