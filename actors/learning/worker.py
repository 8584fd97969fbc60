"""What each of Ray Train's workers runs: a loop that carries out the coordinator's commands on one `Learner`."""

import gc
import importlib
import os
import pickle
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import ray

from actors.errors import LostError, RunError, advice, kind_of, summary
from actors.learning.commands import (
    Assign,
    Command,
    Done,
    Release,
    Reply,
    Save,
    SendWeights,
    Sent,
    Train,
    Working,
    Written,
)
from actors.model.loading import quieten_libraries
from actors.model.tokenizer import unpickle_tokenizer
from actors.runtime.compiler import check_compiler
from actors.runtime.garbage import rare_gc
from actors.runtime.scratch import scratch_folder
from actors.runtime.storage import RemotePath, StoragePath

_LOST_A_PEER = ("gloo", "NCCL", "Connection closed", "Connection reset")
MEMORY_FIX = "Lower learners.micro_batch_tokens, or use lora, trl.gradient_checkpointing or learners.strategy=fsdp"


def import_trainer() -> None:
    """Hides the trackers meanwhile. TRL would spend seconds importing those installed, and only the driver uses one."""
    hidden = {"mlflow", "trackio", "wandb"} - sys.modules.keys()
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    importlib.import_module("actors.learning.runs")
    for name in hidden:
        del sys.modules[name]


def serve(group: Any, ddp_timeout: int) -> None:
    """Take commands from the `LearnerGroup` until this process fails or is killed."""
    from actors.learning.ray_train import join_process_group

    def reply(message: Reply) -> None:
        if rank == 0 or isinstance(message, Written):  # it speaks for all, since it soon waits for any that hangs
            sending = group.reply.remote(message)
            if not isinstance(message, Working):
                ray.get(sending)

    ray.get(group.register.remote(ray.get_runtime_context().current_actor))
    worker = None
    try:
        check_compiler()
        with scratch_folder() as scratch:
            tempfile.tempdir = str(scratch)  # so that a kill leaves no weights behind for good
            with rare_gc():
                rank = join_process_group(ddp_timeout)
                import_trainer()  # now, while the driver may be checking the input
                gc.freeze()  # the trainer collects garbage several times, and need not search the libraries each time
            worker = LearnerWorker(rank, scratch, reply)
            while True:
                worker.carry_out(ray.get(group.next_command.remote(rank)))
    except Exception as error:
        ray.get(group.reply.remote(explained(error)))
        if worker and worker.is_writing():  # ending now would end every rank, and lose the checkpoint of a good step
            ray.get(group.next_command.remote(rank))  # none comes: the coordinator waits for it, and then kills us
        raise


class LearnerWorker:
    """One rank. It brings the learner's files to this node, and writes its checkpoints in a thread."""

    def __init__(self, rank: int, scratch: Path, reply: Callable[[Reply], None]) -> None:
        from actors.learning.runs import Runs

        self._rank = rank
        self._scratch = scratch
        self._reply = reply
        self._runs = Runs()
        self._checkpoint_folders: dict[int, StoragePath] = {}
        self._unpickle_tokenizer = lru_cache(maxsize=1)(unpickle_tokenizer)
        self._frees_cache = False
        self._writer: threading.Thread | None = None

    def carry_out(self, command: Command) -> None:
        import torch

        try:
            done = Done(self._result_of(command))
        except Exception as error:
            if not command.trial or not _can_go_on():
                raise
            cause = explained(error)
            done = Done(error=type(cause)(*cause.args))  # without the traceback, which holds the trial's tensors
        if done.error:
            self._runs.drop(command.trial)
        if self._frees_cache:  # torch keeps the GPU memory that it has freed, where another process cannot use it
            torch.cuda.empty_cache()
        self._reply(done)

    def is_writing(self) -> bool:
        return self._writer is not None and self._writer.is_alive()

    def _result_of(self, command: Command) -> Any:
        match command:
            case Assign():
                with rare_gc():
                    self._assign(command)
            case Train(batch):
                return self._runs.train(command.trial, pickle.loads(ray.get(batch)))
            case SendWeights(sender):
                for item in sender(self._runs.use(command.trial)):
                    self._reply(Sent(item))
            case Save():
                self._save(command)
            case Release():
                self._runs.drop(command.trial)
        return None

    def _assign(self, assignment: Assign) -> None:
        source = assignment.spec.source.on_this_node()  # first, because it also sets the storage's credentials
        import torch

        self._wait_for_writer()
        quieten_libraries()
        spec, trial = assignment.spec, assignment.trial
        if spec.on_gpu and not torch.cuda.is_available():
            print("warning: Ray gave this learner a GPU that torch cannot use, so it computes on the CPU.")
            os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
            spec = replace(spec, on_gpu=False)
        self._validate_storage(assignment)
        self._checkpoint_folders[trial], self._frees_cache = assignment.checkpoint_folder, assignment.frees_cache
        local = replace(spec, source=source, output_dir=self._scratch, resume_from=assignment.resume_from)
        tokenizer = self._unpickle_tokenizer(assignment.tokenizer)
        learner = self._runs.add(trial, local, tokenizer, lambda: self._reply(Working()))
        if source.base != spec.source.base:  # an adapter must not name this node's copy as its base
            for config in getattr(learner.model, "peft_config", {}).values():
                config.base_model_name_or_path = spec.source.base

    def _save(self, save: Save) -> None:
        self._wait_for_writer()  # so that host memory holds one snapshot at most
        snapshot = self._runs.use(save.trial).snapshot()
        arguments = (snapshot, self._checkpoint_folders[save.trial], save.number)
        self._writer = threading.Thread(target=self._write, args=arguments, daemon=True)
        self._writer.start()
        if not snapshot.is_copy:
            self._wait_for_writer()

    def _write(self, snapshot: Any, folder: StoragePath, number: int) -> None:
        failure = None
        try:
            snapshot.write(folder)
        except Exception as error:
            cause = explained(error)
            failure = type(cause)(f"{snapshot.name} was not written: {cause}")
        self._reply(Written(number, failure))

    def _wait_for_writer(self) -> None:
        if self._writer:
            self._writer.join()

    def _validate_storage(self, assignment: Assign) -> None:
        """Find out now, and not at the first checkpoint, that this node cannot reach the run folder."""
        destination = assignment.checkpoint_folder
        for folder in (destination, assignment.resume_from):
            if isinstance(folder, Path) and not folder.is_dir():
                raise RunError(
                    f"a learner's node cannot see {folder}. Put output_dir on storage that every node mounts, or give "
                    "an s3:// or gs:// URI."
                )
        if isinstance(destination, RemotePath):
            trial = destination / f".trial-{self._rank}"
            try:
                trial.write_bytes(b"")
                trial.unlink()
            except OSError as error:
                raise RunError(
                    f"a learner's node cannot write to {destination} ({summary(error)}). Give the learners' nodes a "
                    "role that can, or set the AWS_ variables where the driver runs."
                ) from None


def _can_go_on() -> bool:
    """After an error, several ranks may be out of step, and some errors of a GPU fail all that it is given later."""
    import torch

    if torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1:
        return False
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True


def explained(error: Exception) -> RunError:
    """A fault of the learner's own would recur, so only the loss of a peer or of the storage is worth a restart."""
    if isinstance(error, RunError):
        return error
    if fix := advice(error, MEMORY_FIX):
        return kind_of(error)(f"a learner failed: {summary(error)}.{fix}")
    may_pass = isinstance(error, ray.exceptions.RayError | OSError) and not isinstance(error, PermissionError)
    if may_pass or any(sign in str(error) for sign in _LOST_A_PEER):
        return LostError(f"a learner lost a peer or its storage ({summary(error)})")
    return kind_of(error)(f"a learner failed: {summary(error)}\n{''.join(traceback.format_exception(error))}")
