"""The Ray side of learning: an actor that runs Ray Train and passes messages to and from its workers."""

import asyncio
from typing import Any, TypeAlias

import ray

from actors.errors import LostError, RunError, advice
from actors.learning.config import LearnerSpec
from actors.learning.worker import MEMORY_FIX, Assignment, BucketReady, Published, Working, work
from actors.runtime.placement import Placement
from actors.runtime.scratch import scratch_folder

_STOP_WAIT_S = 5

Message = Working | BucketReady | Published | RunError
Delivery: TypeAlias = ray.ObjectRef | Assignment  # the first is of a rank's share of a batch


class LearnerGroup:
    def __init__(self, ranks: int) -> None:
        self._inboxes: list[asyncio.Queue[Delivery]] = [asyncio.Queue() for _ in range(ranks)]
        self._outbox: asyncio.Queue[tuple[Message, asyncio.Event]] = asyncio.Queue()
        self._handled = asyncio.Event()
        self._workers: list[Any] = []
        self._placed, self._stopped = asyncio.Event(), asyncio.Event()

    # Called by the coordinator

    async def run(self, spec: LearnerSpec, placement: Placement) -> None:
        myself = ray.get_runtime_context().current_actor
        try:
            await asyncio.to_thread(_fit, lambda: work(myself), spec, placement)
        except Exception as error:  # a worker that could still speak has given its own cause first
            cause = "a learner's process or node died" if self._workers else f"the learners could not start: {error}"
            await self.send(LostError(f"{cause}.{advice(error, MEMORY_FIX)}".removesuffix(".")))
        finally:
            self._placed.set()
            self._stopped.set()

    async def placed(self) -> None:
        await self._placed.wait()

    async def deliver(self, shares: list[Delivery]) -> None:
        for inbox, share in zip(self._inboxes, shares, strict=True):
            inbox.put_nowait(share)

    async def receive(self) -> Message:
        """The next message. Asking for it acknowledges the one before."""
        self._handled.set()
        message, self._handled = await self._outbox.get()
        return message

    async def stop(self) -> None:
        """End the workers, and let Ray Train notice, so that it gives back their resources."""
        for worker in self._workers:
            ray.kill(worker)
        if self._workers:
            await asyncio.wait([asyncio.create_task(self._stopped.wait())], timeout=_STOP_WAIT_S)

    # Called by the workers

    async def register(self, worker: Any) -> None:
        self._workers.append(worker)
        self._placed.set()  # they are placed together or not at all

    async def next_for(self, rank: int) -> Delivery:
        return await self._inboxes[rank].get()

    async def send(self, message: Message) -> None:
        """For a bucket, returns when the coordinator has dealt with it."""
        handled = asyncio.Event()
        self._outbox.put_nowait((message, handled))
        if isinstance(message, BucketReady):
            await handled.wait()


def _fit(train: Any, spec: LearnerSpec, placement: Placement) -> None:
    from ray.train import FailureConfig, LoggingConfig, RunConfig, ScalingConfig

    from actors.learning.ray_train import NodeBoundTorchConfig, Trainer

    resources = {"CPU": placement.cpus} | ({"GPU": placement.gpus} if spec.on_gpu else {})
    with scratch_folder() as storage:  # only Ray Train's controller uses it, and that runs on this node
        Trainer(
            train,
            torch_config=NodeBoundTorchConfig("nccl" if spec.on_gpu else "gloo", timeout_s=spec.options.ddp_timeout),
            scaling_config=ScalingConfig(
                num_workers=placement.count, use_gpu=spec.on_gpu, resources_per_worker=resources, **placement.nodes()
            ),
            run_config=RunConfig(
                name=storage.name,
                storage_path=str(storage),
                failure_config=FailureConfig(max_failures=0, controller_failure_limit=0, max_preemption_failures=0),
                logging_config=LoggingConfig(log_level="CRITICAL"),  # errors reach the user through the coordinator
            ),
        ).fit()
