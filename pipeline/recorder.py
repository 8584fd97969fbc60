"""Writing down what happened: to the run folder, the terminal and wandb."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from actors.types import Metrics
from pipeline.events import Evaluated, Event, Orders, Saved, Trained
from pipeline.job import Job
from pipeline.progress import Progress
from pipeline.run_folder import RunFolder
from pipeline.schedule import Cursor
from pipeline.tracking import Tracker


@dataclass(frozen=True)
class Recorder:
    job: Job
    folder: RunFolder
    progress: Progress
    track: Tracker
    gives_orders: bool = False  # so the run has to wait for it

    def __call__(self, event: Event) -> Orders | None:
        self.folder.check_lease()
        match event:
            case Trained(turn, steps, records):
                self._completions("train", turn.start.step + 1, records)
                for step, metrics in enumerate(steps, turn.start.step + 1):
                    self._step(step, metrics)
            case Saved(cursor, reward_states):  # after the metrics that lead up to it
                self.folder.commit_checkpoint(cursor, self.job.config.trl.save_total_limit, reward_states)
            case Evaluated(step, metrics, records):
                self._completions("eval", step, records)
                metrics = self._write(step, {f"eval/{name}": value for name, value in metrics.items()})
                self.progress.evaluation(step, metrics)
                self.track(step, metrics)
        return None

    def _step(self, step: int, metrics: Metrics) -> None:
        schedule, metrics = self.job.schedule, self._write(step, metrics)
        due = step % schedule.interval(self.job.config.trl.logging_steps) == 0 or step == schedule.max_steps
        self.progress.step(step, metrics, due)
        if due:
            self.track(step, metrics)

    def _completions(self, kind: str, step: int, records: list[dict[str, Any]]) -> None:
        if self.job.config.trl.log_completions:
            self.folder.write_completions(kind, step, records)

    def _write(self, step: int, metrics: Metrics) -> Metrics:
        metrics = {name: value if value is None or math.isfinite(value) else None for name, value in metrics.items()}
        self.folder.add_metrics(step, metrics)
        return metrics


@contextmanager
def recording(job: Job, folder: RunFolder, track: Tracker, start: Cursor, quiet: bool) -> Iterator[Recorder]:
    """For one attempt. A `quiet` one leaves the terminal to others, but for its notices."""
    bar = not (quiet or job.config.trl.disable_tqdm)
    with Progress(start.step, job.schedule.max_steps, bar) as progress:
        yield Recorder(job, folder, progress, track)
