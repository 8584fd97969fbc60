"""All the learners of a run, seen as one."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import ray

from actors.errors import LostError, RunError
from actors.learning.actor import LearnerGroup
from actors.learning.config import LearnerSpec
from actors.learning.partition import shares
from actors.learning.worker import Assignment, Checkpoints, Published
from actors.placement import Placement
from actors.supplies import on_node, this_node
from actors.types import Batch, Metrics

_STOP_WAIT_S = 10
_RAY_TRAIN_SETTINGS = {
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": str(30 * 86_400),  # the autoscaler or another job may take long
}
# oneDNN, and torch above it, keep a kernel for each shape of micro-batch. A thousand of those fragment the heap.
_FEW_KERNELS = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64", "LRU_CACHE_CAPACITY": "64"}


class Learners:
    def __init__(self, spec: LearnerSpec, placement: Placement) -> None:
        """`spec` only says how the ranks are connected."""
        self._count = placement.count
        variables = placement.env_vars(_RAY_TRAIN_SETTINGS | _FEW_KERNELS)  # the workers inherit them
        variables["RAY_ADDRESS"] = ray.get_runtime_context().gcs_address  # Ray Train's cleaner would otherwise guess
        actor = ray.remote(LearnerGroup).options(
            num_cpus=0, runtime_env={"env_vars": variables}, **on_node(this_node())
        )
        self._group = actor.remote(placement.count)
        self._group.run.remote(spec, placement)

    def assign(self, spec: LearnerSpec, tokenizer: Any, checkpoints: Checkpoints) -> None:
        """Begin a run: at first, or after a `publication` of the one before. Its first `publication` follows."""
        self._group.deliver.remote([Assignment(spec, ray.cloudpickle.dumps(tokenizer), checkpoints)] * self._count)

    async def placed(self) -> None:
        await _answer(self._group.placed.remote())

    async def train(self, batch: Batch) -> None:
        """Hand each learner its share. `publication` follows."""
        # By reference, so that the actor in between does not unpack and pack every sample.
        await _answer(self._group.deliver.remote([ray.put(share) for share in shares(batch, self._count)]))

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
        raise LostError(f"the learners' Ray Train run was lost ({type(error).__name__})") from None
