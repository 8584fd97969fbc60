"""One run from start to end: check everything, then make attempts until one finishes."""

import logging
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from actors.errors import InputError, LostError, RunError, StoppedError, advice
from actors.learning.worker import Checkpoints
from actors.storage import Place
from pipeline.brief import Brief, RewardKit
from pipeline.cluster import ray_cluster
from pipeline.config import Config
from pipeline.job import Job, prepare
from pipeline.names import refuse_name_clash
from pipeline.plan import Plan, make_plan
from pipeline.progress import Progress
from pipeline.ray_job import refuse_temporary_folder
from pipeline.recorder import Recorder
from pipeline.remote_run_folder import open_run_folder
from pipeline.resume import Start, find_start
from pipeline.reward_files import files_to_keep
from pipeline.run_folder import RunFolder
from pipeline.shipping import pack, sent_from_here
from pipeline.supervisor import stop_requests, supervise
from pipeline.tracking import Tracker, tracking

log = logging.getLogger("grpo")


def run(config: Config) -> Place:
    refuse_temporary_folder(config.output_dir)
    job, folder = prepare(config), open_run_folder(config.output_dir)
    with _storage_errors(InputError), folder.locked(), ExitStack() as stack:
        start = find_start(folder, job)
        if start.finished and folder.holds_final_model():
            log.info("This run is finished. A higher trl.max_steps trains it further.")
            return folder.path
        packed, files = pack(config, job.rewards), files_to_keep(job.rewards, config.search_path)
        plan = None if start.finished else make_plan(job, stack.enter_context(ray_cluster()))
        if plan and not plan.hardware.is_own:
            refuse_name_clash(package="pipeline")
        track = stack.enter_context(tracking(config, start.policy.run))
        kit = stack.enter_context(sent_from_here(packed)) if plan else None

        # Nothing is refused from here on, and nothing in the folder has changed before.
        stack.enter_context(_storage_errors(RunError))
        if plan:
            log.info("%s", plan.describe())
        _Run(job, folder, plan, kit, track, stack.enter_context(stop_requests())).to_the_end(start, files)
        log.info("The trained model is in %s.", folder.model)
    return folder.path


@dataclass(frozen=True)
class _Run:
    job: Job
    folder: RunFolder
    plan: Plan | None  # None if only the model is left to write
    kit: RewardKit | None
    track: Tracker
    stop: threading.Event

    def to_the_end(self, start: Start, files: Mapping[str, tuple[str, bytes]]) -> None:
        config, restarts = self.job.config, 0
        while True:
            try:
                with self.folder.attempt(config.plain() | {"run": start.record()}, start.cursor, files):
                    return self._attempt(start)
            except LostError as error:
                if self.stop.is_set():
                    raise StoppedError("Stopped. The same command resumes the run from its last checkpoint.") from None
                log.warning("The attempt has ended: %s.", str(error).rstrip("."))
                before, start = start.cursor, find_start(self.folder, self.job)
                restarts = restarts + 1 if start.cursor == before else 1
                if restarts > config.coordinator.max_restarts:
                    raise RunError(
                        f"{str(error).rstrip('.')}, and coordinator.max_restarts ({config.coordinator.max_restarts}) "
                        "allows no more restarts without a new checkpoint. If the node ran out of memory, lower "
                        "learners.micro_batch_tokens; on spot machines, lower trl.save_steps. The same command resumes."
                    ) from None

    def _attempt(self, start: Start) -> None:
        job, folder, trl = self.job, self.folder, self.job.config.trl
        if self.plan and self.kit and not start.finished:
            brief = Brief(
                plan=self.plan,
                trl=trl,
                tokenizer=job.model.tokenizer,
                train=job.train,
                held_out=job.held_out,
                schedule=job.schedule,
                sampling=job.sampling,
                eval_sampling=job.eval_sampling,
                kit=self.kit,
                cursor=start.cursor,
                policy=start.policy,
                evaluate_first=start.evaluate,
                reward_states=start.reward_states,
                checkpoints=Checkpoints(folder.checkpoint_destination, start.checkpoint),
            )
            _train(brief, self)
        folder.export_model()
        # Beside an older checkpoint it has to stay, or the run would seem to have ended there.
        if trl.save_strategy == "no" and len(folder.checkpoints()) == 1:
            folder.remove(folder.checkpoints()[-1])


def _train(brief: Brief, run: _Run) -> None:
    with Progress(brief.cursor.step, brief.schedule.max_steps, bar=not brief.trl.disable_tqdm) as progress:
        supervise(brief, Recorder(run.job, run.folder, progress, run.track), run.stop)


@contextmanager
def _storage_errors(kind: type[Exception]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        fix = (
            advice(error, "Free some")
            or " Check that it is within reach, and its credentials. The same command resumes."
        )
        raise kind(f"cannot use the run's storage: {error}.{fix}") from None
