"""One run from start to end: check everything, then make attempts until one finishes."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from actors.errors import InputError, LostError, RunError, StoppedError, advice
from actors.runtime.storage import StoragePath
from pipeline.cluster.connect import ray_cluster
from pipeline.cluster.plan import Plan, make_plan
from pipeline.cluster.shipping import RewardPoolSpec, pack, sent_from_here
from pipeline.config.ray_job import validate_output_dir
from pipeline.config.schema import Config
from pipeline.driver.recorder import recording
from pipeline.driver.supervisor import new_host, stop_requests, supervise
from pipeline.events import Callback
from pipeline.inputs.prepare import PreparedRun, prepare
from pipeline.inputs.reward_files import Copies, files_left_out, files_to_keep, files_with_secrets
from pipeline.monitor.tracking import Tracker, tracking
from pipeline.rollout.spec import RunSpec
from pipeline.run_folder.copies import copies_needed
from pipeline.run_folder.folder import RunFolder
from pipeline.run_folder.remote import open_run_folder
from pipeline.run_folder.resume import ResumePoint, find_start, recorded_identity

log = logging.getLogger("grpo")


@dataclass(frozen=True)
class RunContext:
    """Where a run's attempts take place."""

    plan: Plan
    reward_spec: RewardPoolSpec
    stop: threading.Event
    new_host: Callable[[RunSpec], Any] = new_host
    sweep: str | None = None  # the name of the sweep whose trial this is


def run(config: Config, watch: Callback | None = None) -> StoragePath:
    validate_output_dir(config.output_dir)
    return run_prepared(prepared(config), own_context, watch)


def prepared(config: Config) -> PreparedRun:
    """A run that resumes gets the Hub commits that it started from."""
    with storage_errors(InputError):
        recorded = recorded_identity(open_run_folder(config.output_dir))
    return prepare(config, recorded)


@contextmanager
def own_context(job: PreparedRun) -> Iterator[RunContext]:
    packed = pack(job.config, job.rewards)
    with ray_cluster() as hardware:
        plan = make_plan(job, hardware)
        with sent_from_here(packed) as reward_spec, stop_requests() as stop:
            log.info("%s", plan.describe())
            yield RunContext(plan, reward_spec, stop)


def run_prepared(
    job: PreparedRun, open_context: Callable[[PreparedRun], AbstractContextManager[RunContext]], watch: Callback | None
) -> StoragePath:
    """The run waits for `watch` to see each batch and evaluation, and follows the orders that it gives."""
    config, folder = job.config, open_run_folder(job.config.output_dir)
    with storage_errors(InputError), folder.locked(), ExitStack() as stack:
        start = find_start(folder, job)
        if start.finished and (not start.checkpoint or folder.holds_final_model()):
            log.info("This run is finished. A higher trl.max_steps trains it further.")
            return folder.path
        files, record = files_to_keep(job.rewards, config.search_path), _files_record(job)
        context = None if start.finished else stack.enter_context(open_context(job))
        track = stack.enter_context(tracking(config, start.policy.run, context.sweep if context else None))

        # Nothing is refused from here on, and nothing in the folder has changed before.
        stack.enter_context(storage_errors(RunError))
        _Run(job, folder, context, track, watch).to_the_end(start, files, record)
        if folder.model.exists() and not (context and context.sweep):
            log.info("The trained model is in %s.", folder.model)
    return folder.path


def _files_record(job: PreparedRun) -> dict[str, Any]:
    """For the `run` section of `config.yaml`."""
    for path in files_with_secrets(job.rewards, job.config.search_path):
        message = "%s holds a secret, so the run folder keeps no copy of it. Read the secret from a variable instead."
        log.warning(message, Path(path).name)
    record = {
        "files_left_out": files_left_out(job.rewards, job.config.search_path),
        "model_copies": copies_needed(job.model.source),
    }
    return {key: value for key, value in record.items() if value}


@dataclass(frozen=True)
class _Run:
    job: PreparedRun
    folder: RunFolder
    context: RunContext | None  # None if only the model is left to write
    track: Tracker
    watch: Callback | None

    def to_the_end(self, start: ResumePoint, files: Copies, record: dict[str, Any]) -> None:
        config, restarts = self.job.config, 0
        while True:
            for checkpoint in start.damaged:
                self.folder.set_aside(checkpoint)
            try:
                with self.folder.attempt(config.plain() | {"run": start.record() | record}, start.cursor, files):
                    return self._attempt(start)
            except LostError as error:
                if self.context and self.context.stop.is_set():
                    raise StoppedError("Stopped. The same command resumes the run from its last checkpoint.") from None
                log.warning("The attempt has ended: %s.", str(error).rstrip("."))
                # It is still the same run, even if it starts over, and its workers keep the code that it read.
                before, policy = start.cursor, replace(start.policy, attempt=start.policy.attempt + 1)
                start = replace(find_start(self.folder, self.job, start.digests), policy=policy)
                restarts = restarts + 1 if start.cursor == before else 1
                if restarts > config.coordinator.max_restarts:
                    raise RunError(
                        f"{str(error).rstrip('.')}, and coordinator.max_restarts ({config.coordinator.max_restarts}) "
                        "allows no more restarts without a new checkpoint. If the node ran out of memory, lower "
                        "learners.micro_batch_tokens; on spot machines, lower trl.save_steps. The same command resumes."
                    ) from None

    def _attempt(self, start: ResumePoint) -> None:
        if self.context and not start.finished:
            _train(self, self.context, start)
        if not (checkpoints := self.folder.checkpoints()):
            if self.folder.has_begun and any(
                line["step"] for line in self.folder.metrics.read(self.job.schedule.max_steps)
            ):
                raise RunError(
                    f"the run has trained, but {self.folder.path} shows no checkpoint, so there is no model."
                )
            return  # it was ordered to finish before its first step
        self.folder.export_model()
        if not self.folder.holds_final_model():
            raise RunError(
                f"{self.folder.model} does not hold what was written there. The same command writes it again."
            )
        # Beside an older checkpoint it has to stay, or the run would seem to have ended there.
        if self.job.config.trl.save_strategy == "no" and len(checkpoints) == 1:
            self.folder.remove(checkpoints[-1], self.folder.model)


def _train(run: _Run, context: RunContext, start: ResumePoint) -> None:
    job = run.job
    with recording(job, run.folder, run.track, start.cursor, quiet=bool(context.sweep)) as record:
        spec = RunSpec.of(job, context.plan, context.reward_spec, start, run.folder.checkpoint_destination)
        spec = replace(spec, takes_orders=record.gives_orders or bool(run.watch), measures_kl=bool(context.sweep))
        supervise(context.new_host(spec), spec, [record, run.watch] if run.watch else [record], context.stop)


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
