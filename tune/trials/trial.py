"""One trial: a run in a thread of the driver, which pauses at each evaluation until Ray Tune wants the next."""

import math
import threading
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from actors.errors import DivergedError, InputError, RunError, StoppedError, TrainingError, advice, summary
from pipeline.events import Control, Evaluated, Event, Trained
from pipeline.inputs.prepare import PreparedRun
from pipeline.monitor.notices import trial_label
from pipeline.run import RunContext, run_prepared
from tune.definition.spec import SweepSpec
from tune.results.outcome import updated_outcome
from tune.results.state import Status, TrialRecord

_SKIPPED_STEPS = 3  # A trial has diverged after this many steps in a row without a finite gradient.
_POLL_S = 0.2


@dataclass(frozen=True)
class TrialContext:
    """What the sweep gives each trial."""

    spec: SweepSpec
    context: Callable[[PreparedRun], RunContext]
    closing: threading.Event  # set when no trial may continue
    changed: Callable[[TrialRecord], None]
    fatal: Callable[[Exception], bool]  # whether an error ends the whole sweep


class Trial:
    def __init__(self, record: TrialRecord, sweep: TrialContext) -> None:
        self.record = record
        self._sweep = sweep
        self._spec = sweep.spec
        self.outcome = updated_outcome(self._spec, record.name, record.has_ended)
        self.used = self.outcome.used  # Unlike the outcome, this count grows between evaluations.
        self._progress = threading.Condition()
        self._thread: threading.Thread | None = None
        self._wanted = self._skipped = 0
        self._is_stopped = self._is_over = False

    def result(self, number: int) -> dict[str, Any]:
        """Waits for evaluation `number`, counted from 1. A stored one returns at once, which is how a sweep resumes."""
        with self._progress:
            self._wanted = number
            self._progress.notify_all()
            is_last = number == self._spec.budget.evaluations
            if len(self.outcome.results) < number or is_last:  # After the last, its model may be unwritten.
                self._start()
            self._progress.wait_for(lambda: self._is_over or len(self.outcome.results) >= number)
            if len(self.outcome.results) < number:
                return {"score": math.nan, "evaluation": 0, "done": True}
            score = self.outcome.results[number - 1]
        is_final = is_last or (self.record.status == "stopped" and number == len(self.outcome.results))
        return {"score": math.nan if score is None else score, "evaluation": number, "done": is_final}

    def stop(self) -> None:
        """Ends the trial at its current evaluation, because Ray Tune wants no more results from it."""
        with self._progress:
            self._is_stopped = True
            self._progress.notify_all()
        if not self._thread and not self.record.has_ended and not self._sweep.closing.is_set():
            trial_label.set(self.record.name)
            self._set_status("stopped")

    def join(self) -> None:
        if self._thread:
            self._thread.join()

    def _start(self) -> None:
        if not self._thread and (self.record.has_ended or self._sweep.closing.is_set()):
            self._is_over = True
        elif not self._thread:
            self._thread = threading.Thread(target=self._run, daemon=True)
            self._thread.start()

    def _run(self) -> None:
        trial_label.set(self.record.name)
        try:
            self._set_status("running")
            self._set_status(*self._train())
        except Exception as error:  # The sweep folder cannot be read or written.
            self._sweep.fatal(RunError(f"cannot keep the sweep's records: {summary(error)}.{advice(error, '')}"))
        finally:
            with self._progress:
                self._is_over = True
                self._progress.notify_all()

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
            self._read()
        return "completed" if self.outcome.evaluated_at == self._spec.budget.total else "stopped", ""

    def _prepare(self) -> PreparedRun:
        try:
            return self._spec.prepared(self.record.values, self.record.name, self.record.seed)
        except InputError as error:  # A point inside a range may be invalid although both ends are valid.
            raise TrainingError(str(error)) from None

    def _on_event(self, event: Event) -> Control | None:
        """Watches for divergence, and holds the run after an evaluation until Ray Tune has decided."""
        if isinstance(event, Trained):
            self.used = event.plan.end.version * self._prepared.config.completions_per_step
            for metrics in event.steps:
                self._skipped = self._skipped + 1 if metrics.get("skipped") else 0
            if self._skipped >= min(_SKIPPED_STEPS, self._prepared.schedule.max_steps):
                return Control(fail=DivergedError(f"its gradient was not finite in {self._skipped} steps in a row."))
        if not isinstance(event, Evaluated):
            return None
        self._read(event)
        self._sweep.changed(self.record)
        with self._progress:
            made = len(self.outcome.results)
            closing = self._sweep.closing
            if not event.step or made == self._spec.budget.evaluations:
                return None
            while not (self._wanted > made or self._is_stopped or closing.is_set()):
                self._progress.wait(_POLL_S)
            return Control(finish=self._is_stopped and not closing.is_set())

    def _read(self, latest: Evaluated | None = None) -> None:
        outcome = updated_outcome(self._spec, self.record.name, has_ended=False, latest=latest)
        with self._progress:
            self.outcome, self.used = outcome, outcome.used
            self._progress.notify_all()

    def _set_status(self, status: Status, error: str = "") -> None:
        self.record.status, self.record.error = status, error
        self._sweep.changed(self.record)
