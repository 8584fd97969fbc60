"""Writing down what happened: to the run folder, the terminal and wandb."""

import math
from dataclasses import dataclass

from actors.types import Metrics
from pipeline.job import Job
from pipeline.progress import Progress
from pipeline.run_folder import RunFolder
from pipeline.schedule import Turn
from pipeline.scored import ScoredBatch
from pipeline.tracking import Tracker


@dataclass(frozen=True)
class Recorder:
    job: Job
    folder: RunFolder
    progress: Progress
    track: Tracker

    def first_evaluation(self, evaluation: ScoredBatch | None) -> None:
        if evaluation:
            self._line(0, self._evaluation(0, evaluation))

    def turn(
        self, turn: Turn, batch: ScoredBatch, steps: list[Metrics], seconds: float, evaluation: ScoredBatch | None
    ) -> None:
        self._completions("train", turn.start.step + 1, batch)
        shared = batch.metrics() | {
            "kl": None,  # there is no reference to measure it against unless beta is above 0
            "epoch": self.job.schedule.epoch(turn.end.position),
            "staleness": turn.start.version - min(scored.group.policy.version for scored in batch.groups),
            "step_time": seconds / len(steps),
        }
        for step, learned in enumerate(steps, turn.start.step + 1):
            held_out = self._evaluation(step, evaluation) if evaluation and step == turn.end.step else {}
            self._line(step, shared | learned | held_out)
        # Last, so that a checkpoint never exists without the metrics that lead up to it.
        if turn.save:
            self.folder.commit_checkpoint(turn.end, self.job.config.trl.save_total_limit)

    def _evaluation(self, step: int, evaluation: ScoredBatch) -> Metrics:
        self._completions("eval", step, evaluation)
        return {f"eval/{name}": value for name, value in evaluation.metrics().items()}

    def _completions(self, kind: str, step: int, batch: ScoredBatch) -> None:
        if self.job.config.trl.log_completions:
            self.folder.write_completions(kind, step, batch.records())

    def _line(self, step: int, metrics: Metrics) -> None:
        metrics = {name: value if value is None or math.isfinite(value) else None for name, value in metrics.items()}
        self.folder.append_metrics({"step": step} | metrics)
        schedule = self.job.schedule
        due = step % schedule.interval(self.job.config.trl.logging_steps) == 0 or step == schedule.max_steps
        self.progress.update(step, metrics, due)
        if due or "eval/reward" in metrics:
            self.track(step, metrics)
