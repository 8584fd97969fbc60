"""What each of Ray Train's workers runs: a learner, with its files brought to it and taken away."""

import gc
import os
import pickle
import shutil
import tempfile
import traceback
from collections import deque
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ray

from actors.errors import LostError, RunError, advice, kind_of, summary
from actors.learning.config import LearnerSpec
from actors.model.loading import quieten_libraries
from actors.runtime.scratch import scratch_folder
from actors.runtime.storage import RemotePath, StoragePath, copy_files
from actors.types import Batch, Metrics, WeightShard

_BUCKETS_IN_FLIGHT = 2
_LOST_A_PEER = ("gloo", "NCCL", "Connection closed", "Connection reset")
MEMORY_FIX = "Lower learners.micro_batch_tokens, or use lora, trl.gradient_checkpointing or learners.strategy=fsdp"


@dataclass(frozen=True)
class BucketReady:
    reference: ray.ObjectRef  # inside a dataclass, so that Ray passes it on without fetching it


@dataclass(frozen=True)
class Working:
    """The ranks are making progress."""

    is_saving: bool


@dataclass(frozen=True)
class Published:
    """Follows the last bucket of a policy, and any checkpoint."""

    steps: list[Metrics]


@dataclass(frozen=True)
class Checkpoints:
    destination: StoragePath  # `checkpoint-N` is written in it
    resume_from: StoragePath | None = None


@dataclass(frozen=True)
class Assignment:
    """A run to learn. It ends any earlier one, and spares the start of new processes."""

    spec: LearnerSpec
    tokenizer: bytes
    checkpoints: Checkpoints


class _ReassignedError(Exception):
    pass


def work(group: Any) -> None:
    """Until it fails or is killed."""
    ray.get(group.register.remote(ray.get_runtime_context().current_actor))
    rank = ray.train.get_context().get_world_rank()
    try:
        with scratch_folder() as scratch:
            tempfile.tempdir = str(scratch)  # so that a kill leaves no weights behind for good
            assignment = ray.get(group.next_for.remote(rank))
            while True:
                try:
                    _learn(group, assignment, rank, scratch)
                    assignment = ray.get(group.next_for.remote(rank))
                except _ReassignedError as news:
                    (assignment,) = news.args
                gc.collect()  # a trainer refers to itself, and holds its model
    except Exception as error:
        ray.get(group.send.remote(_explained(error)))
        raise


def _learn(group: Any, assignment: Assignment, rank: int, scratch: Path) -> None:
    spec, checkpoints = assignment.spec, assignment.checkpoints
    source = spec.source.on_this_node()
    import torch

    from actors.learning.trainer import Learner

    quieten_libraries()
    destination, resume_from = checkpoints.destination, checkpoints.resume_from
    if spec.on_gpu and not torch.cuda.is_available():
        print("warning: Ray gave this learner a GPU that torch cannot use, so it computes on the CPU.")
        os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    for place in (destination if rank == 0 else None, resume_from):
        if isinstance(place, Path) and not place.is_dir():
            raise RunError(
                f"a learner's node cannot see {place}. Put output_dir on storage that every node mounts, or give an "
                "s3:// or gs:// URI."
            )
    if isinstance(destination, RemotePath) and rank == 0:
        _try_writing(destination)
    if isinstance(resume_from, RemotePath):
        copy_files(resume_from, resume_from := scratch / "resumed" / resume_from.name)
    output_dir = destination if isinstance(destination, Path) and rank == 0 else scratch / "checkpoints"

    def next_batch() -> Batch:
        for done_with in ("resumed", "checkpoints"):  # other ranks leave their random state in the second
            shutil.rmtree(scratch / done_with, ignore_errors=True)
        if isinstance(given := ray.get(group.next_for.remote(rank)), Assignment):
            raise _ReassignedError(given)
        share = ray.get(given)
        return replace(share, samples=tuple(replace(s, completion=s.completion.unpacked()) for s in share.samples))

    def publish(folder: Path, steps: list[Metrics]) -> None:
        for written in output_dir.glob("checkpoint-*") if output_dir != destination else ():
            copy_files(written, destination / written.name, outlast_outage=True)
            shutil.rmtree(written)
        send_weights(group, folder, steps)

    def progress(is_saving: bool) -> None:
        if rank == 0:  # which soon waits for any other rank that hangs
            group.send.remote(Working(is_saving))

    on_gpu = spec.on_gpu and torch.cuda.is_available()
    here = replace(spec, source=source, output_dir=output_dir, resume_from=resume_from, on_gpu=on_gpu)
    learner = Learner(here, pickle.loads(assignment.tokenizer), next_batch, publish, progress)
    if source.base != spec.source.base:  # an adapter must not name this node's copy as its base
        for config in getattr(learner.model, "peft_config", {}).values():
            config.base_model_name_or_path = spec.source.base
    learner.run()


def send_weights(group: Any, folder: Path, steps: list[Metrics]) -> None:
    in_flight: deque[ray.ObjectRef] = deque()
    for file in sorted(folder.iterdir()):
        if len(in_flight) == _BUCKETS_IN_FLIGHT:
            ray.get(in_flight.popleft())
        in_flight.append(group.send.remote(BucketReady(ray.put(WeightShard(file.name, file.read_bytes())))))
    ray.get(list(in_flight))
    ray.get(group.send.remote(Published(steps)))


def _try_writing(destination: RemotePath) -> None:
    """Now, and not at the first checkpoint."""
    try:
        (destination / ".trial").write_bytes(b"")
        (destination / ".trial").unlink()
    except OSError as error:
        raise RunError(
            f"a learner's node cannot write to {destination} ({summary(error)}). Give the learners' nodes a role "
            "that can, or set the AWS_ variables where the driver runs."
        ) from None


def _explained(error: Exception) -> RunError:
    """A fault of the learner's own would recur, so only the loss of something else is worth a restart."""
    if isinstance(error, RunError):
        return error
    if fix := advice(error, MEMORY_FIX):
        return kind_of(error)(f"a learner failed: {summary(error)}.{fix}")
    may_pass = isinstance(error, ray.exceptions.RayError | OSError) and not isinstance(error, PermissionError)
    if may_pass or any(sign in str(error) for sign in _LOST_A_PEER):
        return LostError(f"a learner lost a peer or its storage ({summary(error)})")
    return kind_of(error)(f"a learner failed: {summary(error)}\n{''.join(traceback.format_exception(error))}")
