"""Writing down what happened: to the run folder, the terminal and wandb."""

import math
from dataclasses import dataclass

from actors.scoring.states import States
from actors.types import Metrics
from pipeline.job import Job
from pipeline.progress import Progress
from pipeline.run_folder import RunFolder
from pipeline.schedule import Cursor, Turn
from pipeline.scored import ScoredBatch
from pipeline.tracking import Tracker


@dataclass(frozen=True)
class Recorder:
    job: Job
    folder: RunFolder
    progress: Progress
    track: Tracker

    def turn(self, turn: Turn, batch: ScoredBatch, steps: list[Metrics], seconds: float) -> None:
        schedule, trl = self.job.schedule, self.job.config.trl
        self._completions("train", turn.start.step + 1, batch)
        shared = batch.metrics() | {
            "kl": None,  # there is no reference to measure it against unless beta is above 0
            "epoch": schedule.epoch(turn.end.position),
            "staleness": turn.start.version - min(scored.group.policy.version for scored in batch.groups),
            "step_time": seconds / len(steps),
        }
        for step, learned in enumerate(steps, turn.start.step + 1):
            metrics = self._write(step, shared | learned)
            due = step % schedule.interval(trl.logging_steps) == 0 or step == schedule.max_steps
            self.progress.step(step, metrics, due)
            if due:
                self.track(step, metrics)
        # Last, so that a checkpoint never exists without the metrics that lead up to it.
        if turn.save:
            self.checkpoint(turn.end, batch.reward_states)

    def checkpoint(self, cursor: Cursor, reward_states: States) -> None:
        self.folder.commit_checkpoint(cursor, self.job.config.trl.save_total_limit, reward_states)

    def evaluation(self, step: int, batch: ScoredBatch) -> None:
        self._completions("eval", step, batch)
        metrics = self._write(step, {f"eval/{name}": value for name, value in batch.metrics().items()})
        self.progress.evaluation(step, metrics)
        self.track(step, metrics)

    def _completions(self, kind: str, step: int, batch: ScoredBatch) -> None:
        if self.job.config.trl.log_completions:
            self.folder.write_completions(kind, step, batch.records())

    def _write(self, step: int, metrics: Metrics) -> Metrics:
        metrics = {name: value if value is None or math.isfinite(value) else None for name, value in metrics.items()}
        self.folder.metrics.add(step, metrics)
        return metrics
