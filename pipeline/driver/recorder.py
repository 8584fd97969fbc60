"""Writing down what happened: to the run folder, the terminal and the trackers."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from actors.errors import InputError, RunError, summary
from actors.masking import masked_values
from actors.types import Metrics
from pipeline.config.best import best_rule
from pipeline.events import Control, Evaluated, Event, Saved, Trained
from pipeline.inputs.prepare import PreparedRun
from pipeline.inputs.schedule import BatchPlan, TrainingPosition
from pipeline.monitor.notices import WarningsFile
from pipeline.monitor.progress import Progress
from pipeline.monitor.tracking import Tracker
from pipeline.monitor.trends import History, Trends
from pipeline.report import bottleneck, cost
from pipeline.report.run_report import write_report
from pipeline.run_folder.folder import RunFolder
from pipeline.run_folder.readers import CompletionRecord, read_metrics

log = logging.getLogger("grpo")

_REPORT_EVERY_S = 60
_REPORT_SHARE = 0.01  # the most of the driver's time that writing the report may take
_SAMPLES = 4  # completions shown at a time
_SAMPLES_EVERY = (5, 50)  # the fewest and the most steps between two showings


@dataclass
class Recorder:
    """The callback that every run has."""

    prepared: PreparedRun
    folder: RunFolder
    progress: Progress
    track: Tracker
    trends: Trends
    warnings: WarningsFile
    quiet: bool

    def __post_init__(self) -> None:
        self._report_due = time.monotonic() + _REPORT_EVERY_S

    def __call__(self, event: Event) -> Control | None:
        self.folder.check_lease()
        self.folder.begin()
        control = None
        match event:
            case Trained(plan, steps, records):
                records = masked_values(records)
                self._completions("train", plan.start.step + 1, records)
                for step, metrics in enumerate(steps, plan.start.step + 1):
                    metrics = self._step(step, metrics)
                self._samples(plan, records)
                control = self.trends.trained({"step": plan.end.step} | metrics, records)
                self.warnings.step = plan.end.step + 1
            case Saved(cursor, reward_states):  # after the metrics that lead up to it
                keep, rule = self.prepared.config.trl.save_total_limit, best_rule(self.prepared.config)
                self.folder.commit_checkpoint(cursor, keep, reward_states, event.is_interim, rule)
            case Evaluated(step, metrics, records):
                records = masked_values(records)
                self._completions("eval", step, records)
                named = {name if name.startswith("time/") else f"eval/{name}": value for name, value in metrics.items()}
                metrics = self._write(step, named)
                if not self.quiet:
                    self.progress.evaluation(step, metrics)
                self.track(step, metrics)
                control = self.trends.evaluated({"step": step} | metrics, records)
        self.warnings.save()
        if time.monotonic() > self._report_due:
            self.report()
        return control

    def report(self) -> None:
        """Write `report.html`. A failure here must neither end the run nor hide the error that ended it."""
        if not self.folder.has_begun:
            return
        began = time.monotonic()
        try:
            self.folder.check_lease()
        except (RunError, OSError):
            return
        try:
            self.warnings.save()
            write_report(self.folder.path, self.folder.metrics.path)
        except Exception as error:
            log.warning("report.html was not written (%s). `grpo report` tries again.", summary(error))
        self._report_due = time.monotonic() + max(_REPORT_EVERY_S, (time.monotonic() - began) / _REPORT_SHARE)

    def show_cost(self) -> None:
        with suppress(InputError, OSError):  # `report` has warned of it
            lines = read_metrics(self.folder.metrics.path) if self.folder.has_begun else []
            cost.log_costs(cost.of_run(self.folder.path, lines, self.prepared.config.trl.num_iterations))

    def _step(self, step: int, metrics: Metrics) -> Metrics:
        metrics, due = self._write(step, metrics), self._is_due(step - 1, step, self._logging_steps)
        self.progress.step(step, metrics, due and not self.quiet)
        if due:
            self.track(step, metrics)
        return metrics

    def _samples(self, plan: BatchPlan, records: list[CompletionRecord]) -> None:
        """Show completions now and then. If their number is set, show them at every logging step, as TRL does."""
        trl, (fewest, most) = self.prepared.config.trl, _SAMPLES_EVERY
        every = self._logging_steps
        if not trl.num_completions_to_print:
            every = max(every, min(max(fewest, self.prepared.schedule.max_steps // 10), most))
        is_due = plan.start.step == 0 or self._is_due(plan.start.step, plan.end.step, every)
        if is_due and trl.log_completions is not False:
            if trl.log_completions:
                self.track(plan.end.step, {}, records)
            if not self.quiet and trl.num_completions_to_print != 0:
                self.progress.samples(plan.end.step, records, trl.num_completions_to_print or _SAMPLES)

    @property
    def _logging_steps(self) -> int:
        return self.prepared.schedule.interval(self.prepared.config.trl.logging_steps)

    def _is_due(self, before: int, step: int, every: int) -> bool:
        return step // every > before // every or step == self.prepared.schedule.max_steps

    def _completions(self, kind: str, step: int, records: list[CompletionRecord]) -> None:
        if self.prepared.config.trl.log_completions is not False:
            self.folder.write_completions(kind, step, records)

    def _write(self, step: int, metrics: Metrics) -> Metrics:
        metrics = {name: value if value is None or math.isfinite(value) else None for name, value in metrics.items()}
        self.folder.add_metrics(step, metrics)
        return metrics


@contextmanager
def recording(
    prepared: PreparedRun, folder: RunFolder, track: Tracker, start: TrainingPosition, quiet: bool
) -> Iterator[Recorder]:
    """The recorder of one attempt. A `quiet` one prints only notices, because a sweep's trials share a terminal."""
    bar = not (quiet or prepared.config.trl.disable_tqdm)
    warnings = WarningsFile(folder.path, start.step, label=folder.path.name if quiet else "")
    if folder.has_begun:
        warnings.save()
    with warnings.listening(), Progress(start.step, prepared.schedule.max_steps, bar) as progress:
        history = History(folder.metrics.read(start.step), len(prepared.schedule.batches(start)))
        recorder = Recorder(prepared, folder, progress, track, Trends(prepared.config, history), warnings, quiet)
        try:
            yield recorder
            if not quiet and (limits := bottleneck.summary(folder.metrics.read(prepared.schedule.max_steps))):
                log.info("%s", limits)
        except BaseException as error:
            cause = "it was interrupted." if isinstance(error, KeyboardInterrupt) else summary(error)
            warnings.add("error", str(error) if isinstance(error, RunError) else cause, warnings.step)
            raise
        finally:
            recorder.report()
            if not quiet:
                recorder.show_cost()
