"""All the learners of a run, seen as one."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

import ray

from actors.errors import LostError, RunError
from actors.learning.actor import LearnerGroup
from actors.learning.config import LearnerSpec
from actors.learning.worker import Assignment, Checkpoints, Published, Working
from actors.runtime.deadline import within
from actors.runtime.driver_files import on_node, this_node
from actors.runtime.placement import Placement
from actors.types import Batch, Metrics, Sample

_STOP_WAIT_S = 10
_HURRIED_S, _HURRIED_FACTOR = 30, 10  # the second multiplies the longest pass so far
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
        """`spec` only says how the ranks are connected, and how long they may take."""
        self._count, self._timeout_s, self._start_timeout_s = placement.count, spec.timeout_s, spec.start_timeout_s
        self._is_loading_or_saving = True
        self._longest_wait_s = 0.0
        variables = placement.env_vars(_RAY_TRAIN_SETTINGS | _FEW_KERNELS)  # the workers inherit them
        variables["RAY_ADDRESS"] = ray.get_runtime_context().gcs_address  # Ray Train's cleaner would otherwise guess
        actor = ray.remote(LearnerGroup).options(
            num_cpus=0, runtime_env={"env_vars": variables}, **on_node(this_node())
        )
        self._group = actor.remote(placement.count)
        self._group.run.remote(spec, placement)

    def assign(self, spec: LearnerSpec, tokenizer: Any, checkpoints: Checkpoints) -> None:
        """Begin a run: at first, or after a `publication` of the one before. Its first `publication` follows."""
        self._is_loading_or_saving = True
        self._group.deliver.remote([Assignment(spec, ray.cloudpickle.dumps(tokenizer), checkpoints)] * self._count)

    async def placed(self) -> None:
        await _answer(self._group.placed.remote())

    async def train(self, batch: Batch) -> None:
        """Hand each learner its share. `publication` follows."""
        # By reference, so that the actor in between does not unpack and pack every sample.
        await self._in_time(self._group.deliver.remote([ray.put(share) for share in shares(batch, self._count)]))

    async def publication(self, take: Callable[[ray.ObjectRef], Awaitable[None]]) -> list[Metrics]:
        """Pass each bucket of the next weights to `take`, and return the metrics of the steps that made them."""
        while not isinstance(message := await self._in_time(self._group.receive.remote()), Published):
            if isinstance(message, RunError):
                raise message
            self._is_loading_or_saving = isinstance(message, Working) and message.is_saving
            if not isinstance(message, Working):
                await take(message.reference)
        return message.steps

    async def save(self) -> None:
        """Write a checkpoint now, between two batches."""
        await self.train(Batch.of([], steps=0, save=True))
        await self.publication(lambda _: asyncio.sleep(0))

    def hurry(self) -> None:
        """Somebody waits for the run to stop, so a learner that hangs gets little more time than it ever needed."""
        self._timeout_s = min(self._timeout_s, max(_HURRIED_S, _HURRIED_FACTOR * self._longest_wait_s))

    def close(self) -> None:
        ray.wait([self._group.stop.remote()], timeout=_STOP_WAIT_S)
        ray.kill(self._group)

    async def _in_time(self, call: ray.ObjectRef) -> Any:
        began, is_slow = time.monotonic(), self._is_loading_or_saving
        try:
            answer = await within(_answer(call), lambda: self._start_timeout_s if is_slow else self._timeout_s)
        except TimeoutError:
            key, seconds = ("start_timeout_s", self._start_timeout_s) if is_slow else ("timeout_s", self._timeout_s)
            raise LostError(f"the learners made no progress for {seconds:g} s (learners.{key})") from None
        if not is_slow:
            self._longest_wait_s = max(self._longest_wait_s, time.monotonic() - began)
        return answer


async def _answer(call: ray.ObjectRef) -> Any:
    try:
        return await call
    except ray.exceptions.RayError as error:
        raise LostError(f"the learners' Ray Train run was lost ({type(error).__name__})") from None


def shares(batch: Batch, learners: int) -> list[Batch]:
    """Neighbouring samples with about equal numbers of tokens. Nothing has to divide, and a share may be empty."""
    sizes = [len(sample.prompt_ids) + len(sample.completion.ids) for sample in batch.samples]
    parts: list[list[Sample]] = [[] for _ in range(learners)]
    total, before = sum(sizes), 0
    for sample, size in zip(batch.samples, sizes, strict=True):
        parts[(2 * before + size) * learners // (2 * total)].append(sample)  # by where the sample's middle falls
        before += size
    return [replace(batch, samples=tuple(part)) for part in parts]
