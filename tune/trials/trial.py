"""One trial, in the driver: a run that waits at each evaluation for Ray Tune to want the next."""

import logging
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

log = logging.getLogger("grpo")

_SKIPPED_STEPS = 3  # in a row
_POLL_S = 0.2


@dataclass(frozen=True)
class TrialContext:
    """What the sweep gives each trial."""

    spec: SweepSpec
    context: Callable[[PreparedRun], RunContext]
    closing: threading.Event  # no trial may go on
    changed: Callable[[TrialRecord], None]
    fatal: Callable[[Exception], bool]  # says whether an error is the whole sweep's


class Trial:
    def __init__(self, entry: TrialRecord, setting: TrialContext) -> None:
        self.entry, self._context, self._spec = entry, setting, setting.spec
        self.outcome = updated_outcome(self._spec, entry.name, entry.has_ended)
        self.used = self.outcome.used  # kept up between evaluations
        self._news = threading.Condition()
        self._thread: threading.Thread | None = None
        self._wanted = self._skipped = 0
        self._is_dismissed = self._is_over = False

    def result(self, number: int) -> dict[str, Any]:
        """Of that evaluation, counted from 1. One that is on disk comes at once, which is how a sweep resumes."""
        with self._news:
            self._wanted = number
            self._news.notify_all()
            is_last = number == self._spec.budget.evaluations
            if len(self.outcome.results) < number or is_last:  # at the last, its model may be left to write
                self._start()
            self._news.wait_for(lambda: self._is_over or len(self.outcome.results) >= number)
            if len(self.outcome.results) < number:
                return {"score": math.nan, "evaluation": 0, "done": True}
            score = self.outcome.results[number - 1]
        is_final = is_last or (self.entry.status == "stopped" and number == len(self.outcome.results))
        return {"score": math.nan if score is None else score, "evaluation": number, "done": is_final}

    def dismiss(self) -> None:
        """Ray Tune wants no more of it."""
        with self._news:
            self._is_dismissed = True
            self._news.notify_all()
        if not self._thread and not self.entry.has_ended and not self._context.closing.is_set():
            trial_label.set(self.entry.name)
            self._set_status("stopped")

    def join(self) -> None:
        if self._thread:
            self._thread.join()

    def _start(self) -> None:
        if not self._thread and (self.entry.has_ended or self._context.closing.is_set()):
            self._is_over = True
        elif not self._thread:
            self._thread = threading.Thread(target=self._run, daemon=True)
            self._thread.start()

    def _run(self) -> None:
        trial_label.set(self.entry.name)
        try:
            self._set_status("running")
            self._set_status(*self._train())
        except Exception as error:  # the sweep folder cannot be read or written
            self._context.fatal(RunError(f"cannot keep the sweep's records: {summary(error)}.{advice(error, '')}"))
        finally:
            with self._news:
                self._is_over = True
                self._news.notify_all()

    def _train(self) -> tuple[Status, str]:
        setting = self._context
        try:
            self._prepared = self._prepare()
            run_prepared(self._prepared, lambda prepared: nullcontext(setting.context(prepared)), self._watch)
        except Exception as error:
            if isinstance(error, StoppedError) or setting.fatal(error):
                return "interrupted", ""
            cause = str(error).partition("\n")[0]
            return "diverged" if isinstance(error, DivergedError) else "failed", cause
        finally:
            self._read()
        return "completed" if self.outcome.evaluated_at == self._spec.budget.total else "stopped", ""

    def _prepare(self) -> PreparedRun:
        try:
            return self._spec.prepared(self.entry.values, self.entry.name, self.entry.seed)
        except InputError as error:  # a point inside a range may be refused, although its ends were not
            raise TrainingError(str(error)) from None

    def _watch(self, event: Event) -> Control | None:
        if isinstance(event, Trained):
            self.used = event.plan.end.version * self._prepared.config.completions_per_step
            for metrics in event.steps:
                self._skipped = self._skipped + 1 if metrics.get("skipped") else 0
            if self._skipped >= min(_SKIPPED_STEPS, self._prepared.schedule.max_steps):
                return Control(fail=DivergedError(f"its gradient was not finite in {self._skipped} steps in a row."))
        if not isinstance(event, Evaluated):
            return None
        self._read(event)
        self._context.changed(self.entry)
        with self._news:
            made, closing = len(self.outcome.results), self._context.closing
            if not event.step or made == self._spec.budget.evaluations:
                return None
            while not (self._wanted > made or self._is_dismissed or closing.is_set()):
                self._news.wait(_POLL_S)
            return Control(finish=self._is_dismissed and not closing.is_set())

    def _read(self, latest: Evaluated | None = None) -> None:
        outcome = updated_outcome(self._spec, self.entry.name, has_ended=False, latest=latest)
        with self._news:
            self.outcome, self.used = outcome, outcome.used
            self._news.notify_all()

    def _set_status(self, status: Status, error: str = "") -> None:
        self.entry.status, self.entry.error = status, error
        self._context.changed(self.entry)
