"""The run's best checkpoint, under the names that a TRL script knows it by."""

import json
import math
import re
from contextlib import suppress
from pathlib import PurePath
from typing import Any

from actors.runtime.storage import StoragePath, copy_files
from pipeline.config.best import best_rule
from pipeline.config.schema import Config
from pipeline.drop_in.callbacks import Logs
from pipeline.run_folder.best import best_checkpoint, checkpoint_at, ranked_evaluations
from pipeline.run_folder.checkpoint_files import step_of
from pipeline.run_folder.folder import RunFolder

STATE = "trainer_state.json"

_ONLY_IN_LOGS = re.compile(r"rewards/.+/std$|completions/((min|max)_\w+|mean_terminated_length)$")


def best_options(args: Any) -> dict[str, Any]:
    """Returns the `trl` keys. A metric that only a script's logs have is recorded as one that a reward has logged."""
    metric = args.metric_for_best_model
    if metric and _ONLY_IN_LOGS.search(metric):
        metric = f"logged/{metric.removeprefix('eval_')}"
    options = {"load_best_model_at_end": args.load_best_model_at_end, "metric_for_best_model": metric}
    options["greater_is_better"] = args.greater_is_better
    return options | ({"save_strategy": "best"} if args.save_strategy == "best" else {})


class BestModel:
    """Keeps `TrainerState` in step with the run folder."""

    def __init__(self, folder: RunFolder, config: Config, args: Any) -> None:
        self._folder, self._args, self._rule = folder, args, best_rule(config)
        if self._rule:  # `EarlyStoppingCallback` reads these.
            given = args.metric_for_best_model
            if given in (None, "loss", "eval_loss") or given.startswith("eval/"):
                parts = ["eval", self._rule.set_name, ""] if self._rule.set_name else ["eval", ""]
                args.metric_for_best_model = self._rule.metric.replace("/".join(parts), "_".join(parts), 1)
            args.greater_is_better = self._rule.greater_is_better

    def value_in(self, logs: Logs) -> float | None:
        return logs.get(f"eval_{self._args.metric_for_best_model.removeprefix('eval_')}") if self._rule else None

    def record(self, step: int, logs: Logs, measured: float | None) -> None:
        """Stores the metric if only the logs have it, or if a callback has changed it there, as it may in TRL."""
        value = self.value_in(logs)
        if self._rule and value is not None and (value != measured or _ONLY_IN_LOGS.search(self._rule.metric)):
            self._folder.add_metrics(step, {self._rule.metric: float(value) if math.isfinite(value) else None})

    def update_state(self, state: Any, step: int) -> None:
        """Fills in the best-model fields from the evaluations up to `step`."""
        run, rule = self._folder.path, self._rule
        state.best_global_step = state.best_metric = state.best_model_checkpoint = None
        lines = [line for line in ranked_evaluations(run, rule, step) if line["step"]] if rule else []
        if rule and lines:
            state.best_global_step, state.best_metric = lines[0]["step"], lines[0][rule.metric]
        if saved := best_checkpoint(run, rule, step):
            checkpoint = checkpoint_at(run, saved.step)
            state.best_model_checkpoint = str(checkpoint if checkpoint.exists() else self._folder.model)

    def inherit(self, checkpoint: StoragePath) -> None:
        """Copies the best model up to the checkpoint that training resumes from, which may be in another run."""
        source, last_step, run = checkpoint.parent.parent, step_of(checkpoint.name), self._folder.path
        best = best_checkpoint(source, self._rule, last_step)
        models = {best.step: checkpoint_at(source, best.step)} if best else {}
        if self._rule and (step := best_in_root(source)) and step <= last_step:
            models.setdefault(step, source / "best")
        for step, model in models.items():
            if model.exists() and not checkpoint_at(run, step).exists():
                copy_files(model, checkpoint_at(run, step))


def best_in_root(run: StoragePath) -> int | None:
    """Returns the step of `best/`, where release 0.1.0 kept the best model. None if that folder is the user's."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        state = json.loads((run / STATE).read_bytes())
        if PurePath(state["best_model_checkpoint"]).name == "best" and (run / "best").exists():
            return int(state["best_global_step"])
    return None
