"""The Ray side of learning: an actor that runs Ray Train and passes messages to and from its workers."""

import asyncio
import pickle
from collections import deque
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray

from actors.errors import RunError
from actors.learning.config import LearnerSpec
from actors.model import quieten_libraries
from actors.placement import Placement
from actors.types import Batch, Bucket, Metrics

_BUCKETS_IN_FLIGHT = 2
_STOP_WAIT_S = 5


@dataclass(frozen=True)
class BucketReady:
    reference: ray.ObjectRef  # inside a dataclass, so that Ray passes it on without fetching it


@dataclass(frozen=True)
class Published:
    """Follows the last bucket of a policy."""

    steps: list[Metrics]


class LearnerGroup:
    def __init__(self, ranks: int) -> None:
        self._inboxes: list[asyncio.Queue[Batch]] = [asyncio.Queue() for _ in range(ranks)]
        self._outbox: asyncio.Queue[tuple[BucketReady | Published | RunError, asyncio.Event]] = asyncio.Queue()
        self._handled = asyncio.Event()
        self._workers: list[Any] = []
        self._stopped = asyncio.Event()

    # Called by the coordinator

    async def run(self, spec: LearnerSpec, tokenizer: bytes, placement: Placement) -> None:
        myself = ray.get_runtime_context().current_actor
        try:
            await asyncio.to_thread(_fit, myself, spec, tokenizer, placement)
        except Exception as error:
            self._outbox.put_nowait((RunError(f"a learner failed: {error}"), asyncio.Event()))
        finally:
            self._stopped.set()

    async def deliver(self, shares: list[Batch]) -> None:
        for inbox, share in zip(self._inboxes, shares, strict=True):
            inbox.put_nowait(share)

    async def receive(self) -> BucketReady | Published | RunError:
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

    async def next_batch(self, rank: int) -> Batch:
        return await self._inboxes[rank].get()

    async def send(self, message: BucketReady | Published) -> None:
        """For a bucket, returns when every generator has it."""
        handled = asyncio.Event()
        self._outbox.put_nowait((message, handled))
        if isinstance(message, BucketReady):
            await handled.wait()


def _fit(group: Any, spec: LearnerSpec, tokenizer: bytes, placement: Placement) -> None:
    from ray.train import FailureConfig, LoggingConfig, RunConfig, ScalingConfig

    from actors.learning.backend import NodeBoundTorchConfig, Trainer

    resources = {"CPU": placement.cpus} | ({"GPU": placement.gpus} if spec.on_gpu else {})
    Trainer(
        lambda: _train(group, spec, tokenizer),
        torch_config=NodeBoundTorchConfig("nccl" if spec.on_gpu else "gloo", timeout_s=spec.options.ddp_timeout),
        scaling_config=ScalingConfig(num_workers=placement.count, use_gpu=spec.on_gpu, resources_per_worker=resources),
        run_config=RunConfig(
            name="ray-train",
            storage_path=str(spec.output_dir),
            failure_config=FailureConfig(max_failures=0, controller_failure_limit=0),  # by default it retries forever
            logging_config=LoggingConfig(log_level="CRITICAL"),  # errors reach the user through the coordinator
        ),
    ).fit()


def _train(group: Any, spec: LearnerSpec, tokenizer: bytes) -> None:
    ray.get(group.register.remote(ray.get_runtime_context().current_actor))
    from actors.learning.trainer import Learner

    quieten_libraries()
    rank = ray.train.get_context().get_world_rank()

    def publish(folder: Path, steps: list[Metrics]) -> None:
        in_flight: deque[ray.ObjectRef] = deque()
        for file in sorted(folder.iterdir()):
            if len(in_flight) == _BUCKETS_IN_FLIGHT:
                ray.get(in_flight.popleft())
            in_flight.append(group.send.remote(BucketReady(ray.put(Bucket(file.name, file.read_bytes())))))
        ray.get(list(in_flight))
        ray.get(group.send.remote(Published(steps)))

    Learner(spec, pickle.loads(tokenizer), lambda: ray.get(group.next_batch.remote(rank)), publish).run()
