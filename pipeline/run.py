"""One run from start to end: check the input, lock the run folder, and make attempts until one finishes."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from actors.errors import InputError, LostError, RunError, StoppedError, advice
from actors.learning.learners import Learners
from actors.runtime.storage import StoragePath
from pipeline.cluster.connect import ray_cluster
from pipeline.cluster.plan import Plan, make_plan
from pipeline.cluster.shipping import RewardPoolSpec, pack, sent_from_here
from pipeline.config.ray_job import validate_output_dir
from pipeline.config.schema import Config
from pipeline.driver.attempt import attempt
from pipeline.driver.event_loop import LoopThread
from pipeline.driver.final_model import watch_for_best, write_model
from pipeline.driver.recorder import recording
from pipeline.driver.supervisor import Attempt, stop_requests, supervise
from pipeline.events import Callback
from pipeline.inputs.prepare import PreparedRun, prepare
from pipeline.inputs.reward_files import files_left_out, files_to_keep, files_with_secrets
from pipeline.monitor.tracking import Tracker, tracking
from pipeline.rollout.spec import RunSpec
from pipeline.run_folder.copies import copies_needed
from pipeline.run_folder.folder import RunFolder
from pipeline.run_folder.remote import open_run_folder
from pipeline.run_folder.resume import ResumePoint, find_start, recorded_identity

log = logging.getLogger("grpo")


@dataclass(frozen=True)
class RunContext:
    """Where a run's attempts take place: on actors of its own, or on those that a sweep shares among its trials."""

    plan: Plan
    reward_spec: RewardPoolSpec
    stop: threading.Event  # set when the run should save and stop
    attempt: Attempt
    thread: LoopThread | None = None  # the event loop that shared actors belong to
    sweep: str | None = None  # the name of the sweep whose trial this is


def run(config: Config, learners: Learners | None = None) -> StoragePath:
    """`learners` are those that have been started early, if any."""
    validate_output_dir(config.output_dir)
    return run_prepared(prepare_to_resume(config), open_context=partial(own_context, learners=learners))


def prepare_to_resume(config: Config) -> PreparedRun:
    """A run that resumes must get the Hub commits that it started from."""
    with storage_errors(InputError):
        recorded = recorded_identity(open_run_folder(config.output_dir))
    return prepare(config, recorded)


@contextmanager
def own_context(prepared: PreparedRun, learners: Learners | None = None) -> Iterator[RunContext]:
    packed = pack(prepared.config, prepared.rewards)
    with ray_cluster() as hardware:
        plan = make_plan(prepared, hardware)
        with sent_from_here(packed) as reward_spec, stop_requests() as stop:
            log.info("%s", plan.describe())
            yield RunContext(plan, reward_spec, stop, partial(attempt, started_early=iter([learners])))


def run_prepared(
    prepared: PreparedRun,
    callback: Callback | None = None,
    open_context: Callable[[PreparedRun], AbstractContextManager[RunContext]] = own_context,
    folder: RunFolder | None = None,
) -> StoragePath:
    """The run waits for `callback` to see each batch and evaluation, and does what it asks for.

    A callback that writes to the run folder passes in the `folder` that it uses.
    """
    config, folder = prepared.config, folder or open_run_folder(prepared.config.output_dir)
    with storage_errors(InputError), folder.locked(), ExitStack() as stack:
        start = find_start(folder, prepared)
        if start.finished and (not start.checkpoint or folder.holds_model_for(config)):
            log.info("This run is finished. A higher trl.max_steps trains it further.")
            return folder.path
        files, record = files_to_keep(prepared.user_code, config.search_path), _files_record(prepared)
        # A finished run that only lacks its model needs no cluster.
        context = None if start.finished else stack.enter_context(open_context(prepared))
        sweep = context.sweep if context else None
        tracker = stack.enter_context(tracking(config, start.policy.run, sweep, start.cursor.step))

        # All input has been accepted by now, and nothing in the folder has changed yet.
        stack.enter_context(storage_errors(RunError))
        restarts = 0
        while True:
            for checkpoint in start.damaged:
                folder.set_aside(checkpoint)
            try:
                with folder.attempt(config.plain() | {"run": start.record() | record}, start.cursor, files):
                    if context and not start.finished:
                        _train(prepared, context, start, folder, tracker, callback)
                    write_model(prepared, folder)
                break
            except LostError as error:
                if context and context.stop.is_set():
                    raise StoppedError("Stopped. The same command resumes the run from its last checkpoint.") from None
                start, restarts = _restart(prepared, folder, start, restarts, error)
        if folder.model.exists() and not sweep:
            log.info("The trained model is in %s.", folder.model)
    return folder.path


def _train(
    prepared: PreparedRun,
    context: RunContext,
    start: ResumePoint,
    folder: RunFolder,
    tracker: Tracker,
    callback: Callback | None,
) -> None:
    is_trial = context.sweep is not None
    spec = RunSpec(prepared, context.plan, context.reward_spec, start, folder.checkpoint_destination, is_trial)
    with recording(prepared, folder, tracker, start.cursor, quiet=is_trial) as recorder:
        callbacks: list[Callback] = [recorder, callback] if callback else [recorder]
        callbacks.append(partial(watch_for_best, prepared, folder))
        waits = recorder.trends.may_stop or callback is not None or prepared.config.trl.save_strategy == "best"
        supervise(context.attempt, spec, callbacks, waits, context.stop, context.thread)


def _restart(
    prepared: PreparedRun, folder: RunFolder, before: ResumePoint, restarts: int, error: LostError
) -> tuple[ResumePoint, int]:
    """Where the next attempt starts, and how many restarts that makes since the last new checkpoint."""
    cause = str(error).rstrip(".")
    log.warning("The attempt has ended: %s.", cause)
    # It is still the same run, even if it starts over, and its workers keep the code that it read at first.
    policy = replace(before.policy, attempt=before.policy.attempt + 1)
    start = replace(find_start(folder, prepared, before.digests), policy=policy)
    restarts = restarts + 1 if start.cursor == before.cursor else 1
    limit = prepared.config.coordinator.max_restarts
    if restarts > limit:
        raise RunError(
            f"{cause}, and coordinator.max_restarts ({limit}) allows no more restarts without a new checkpoint. If the "
            "node ran out of memory, lower learners.micro_batch_tokens; on spot machines, lower trl.save_steps. The "
            "same command resumes."
        ) from None
    return start, restarts


def _files_record(prepared: PreparedRun) -> dict[str, Any]:
    """Which files the run folder has no copy of, and which models it has, for the `run` section of `config.yaml`."""
    for path in files_with_secrets(prepared.user_code, prepared.config.search_path):
        message = "%s holds a secret, so the run folder keeps no copy of it. Read the secret from a variable instead."
        log.warning(message, Path(path).name)
    record = {
        "files_left_out": files_left_out(prepared.user_code, prepared.config.search_path),
        "model_copies": copies_needed(prepared.model.source),
    }
    return {key: value for key, value in record.items() if value}


@contextmanager
def storage_errors(kind: type[Exception]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        fix = (
            advice(error, "Free some")
            or " Check that it is within reach, and its credentials. The same command resumes."
        )
        raise kind(f"cannot use the run's storage: {error}.{fix}") from None
