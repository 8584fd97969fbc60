"""One job of a trial: its run starts or resumes, and trains until it pauses, is stopped or ends."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

from actors.errors import DivergedError, InputError, StoppedError, TrainingError
from pipeline.events import Control, Evaluated, Event, Trained
from pipeline.inputs.prepare import PreparedRun
from pipeline.run import RunContext, run_prepared
from tune.definition.spec import SweepSpec
from tune.results.outcome import Outcome, updated_outcome
from tune.results.sweep_file import Status, SweepSummary, TrialRecord
from tune.trials.scheduler import Job

_SKIPPED_STEPS = 3  # A trial has diverged after this many steps in a row without a finite gradient.


@dataclass(frozen=True)
class TrialContext:
    """What the sweep gives each trial."""

    spec: SweepSpec
    summary: SweepSummary
    context: Callable[[PreparedRun], RunContext]
    changed: Callable[[TrialRecord, Outcome], None]
    fatal: Callable[[Exception], bool]  # whether an error ends the whole sweep


class Trial:
    def __init__(
        self, job: Job, outcome: Outcome, sweep: TrialContext, goes_on: Callable[[int, float | None], bool]
    ) -> None:
        """`goes_on` gives ASHA's decision on an evaluation."""
        self._job, self._record, self._outcome, self._sweep, self._goes_on = job, job.record, outcome, sweep, goes_on
        self.used = outcome.used  # Unlike the outcome, this count grows between evaluations.
        self._reported_at = self._skipped = 0
        self._is_stopped = False

    def advance(self) -> None:
        """Blocks until the job is done. ASHA sees the stored evaluations first, which is how it resumes."""
        self._report_evaluations()
        if not self._job.until:
            return
        if not self._is_stopped:
            self._set_status("running")
            self._set_status(*self._train())
        else:
            self._set_status("stopped")

    def _train(self) -> tuple[Status, str]:
        sweep = self._sweep
        try:
            self._prepared = self._prepare()
            run_prepared(self._prepared, self._on_event, lambda prepared: nullcontext(sweep.context(prepared)))
        except Exception as error:
            if isinstance(error, StoppedError) or sweep.fatal(error):
                return "interrupted", ""
            cause = str(error).partition("\n")[0]
            return "diverged" if isinstance(error, DivergedError) else "failed", cause
        finally:
            self._outcome = updated_outcome(sweep.summary, self._record)
        if self._outcome.evaluated_at == sweep.summary.total:
            return "completed", ""
        if self._is_stopped:
            return "stopped", ""
        if self._outcome.evaluated_at < self._job.until:
            return "failed", "its run folder holds a finished run that cannot be trained further."
        return "paused", ""

    def _prepare(self) -> PreparedRun:
        try:
            return self._sweep.spec.prepared(self._record.values, self._record.name, self._record.seed, self._job.until)
        except InputError as error:  # A point inside a range may be invalid although both ends are valid.
            raise TrainingError(str(error)) from None

    def _on_event(self, event: Event) -> Control | None:
        """Watches for divergence, and ends the run at the evaluation where the job ends."""
        if isinstance(event, Trained):
            self.used = event.plan.end.version * self._prepared.config.completions_per_step
            for metrics in event.steps:
                self._skipped = self._skipped + 1 if metrics.get("skipped") else 0
            if self._skipped >= min(_SKIPPED_STEPS, self._prepared.schedule.max_steps):
                return Control(fail=DivergedError(f"its gradient was not finite in {self._skipped} steps in a row."))
        if not isinstance(event, Evaluated):
            return None
        self._outcome = updated_outcome(self._sweep.summary, self._record, latest=event)
        self._sweep.changed(self._record, self._outcome)
        self._report_evaluations()
        is_at_rung = self._job.until <= self._outcome.evaluated_at < self._sweep.summary.total
        return Control(finish=self._is_stopped or is_at_rung)

    def _report_evaluations(self) -> None:
        for used, score in self._outcome.held_out.items():
            if self._job.is_contested and not self._is_stopped and self._reported_at < used < self._sweep.summary.total:
                self._reported_at, self._is_stopped = used, not self._goes_on(used, score)

    def _set_status(self, status: Status, error: str = "") -> None:
        self._record.status, self._record.error = status, error
        self._sweep.changed(self._record, self._outcome)
