"""Tracks a run's best evaluation, and keeps a copy of its model that `save_total_limit` does not delete."""

import json
import math
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from actors.errors import InputError
from actors.runtime.storage import atomic_write, listing
from pipeline.drop_in.callbacks import Logs
from pipeline.drop_in.output_dir import best_in_root
from pipeline.run_folder.checkpoint_files import copy_model

_RECORD = "checkpoints/best.json"


class BestModel:
    """Stores each evaluation before the callbacks hear of it, and derives the best model from that record.

    It therefore does not matter where a crash falls between an evaluation, its checkpoint and the copy.
    """

    def __init__(self, run: Path, args: Any) -> None:
        self._run = run
        self._args = args
        self._metric = args.metric_for_best_model and f"eval_{args.metric_for_best_model.removeprefix('eval_')}"
        self._evaluations: dict[int, Logs] = {}  # by step
        self._copies: dict[int, list[str]] = {}  # by step: the files of each complete copy
        self._inherited: dict[int, Path] = {}  # models in the run that this one resumes from

    @property
    def folder(self) -> Path | None:
        """The folder of the best model that was saved."""
        step = self._best(self._copies)
        return None if step is None else self._copy(step)

    def resume(self, source: Path, step: int) -> None:
        """Takes over the evaluations up to `step` from the run folder `source`, which may be another run's."""
        if (source / _RECORD).exists():
            self._evaluations, copies = _read(source / _RECORD)
            if source == self._run:
                self._copies = {number: files for number, files in copies.items() if self._copy(number).is_dir()}
            else:
                self._inherited = {number: source / f"checkpoints/best-{number}" for number in copies}
        elif self._metric and (state := best_in_root(source)):
            self._evaluations = {state["best_global_step"]: {self._metric: state["best_metric"]}}
            self._inherited = {state["best_global_step"]: source / "best"}
        for number in self._evaluations:
            checkpoint = source / f"checkpoints/checkpoint-{number}"
            if checkpoint.is_dir():
                self._inherited[number] = checkpoint
        self.rewind(step)
        self._inherited = {}

    def rewind(self, step: int) -> None:
        """Forgets the evaluations after `step`, because the run will repeat those steps."""
        self._evaluations = {number: logs for number, logs in self._evaluations.items() if number <= step}
        if self._args.load_best_model_at_end:  # A best model that is gone must not keep a later one from being saved.
            self._evaluations = {number: logs for number, logs in self._evaluations.items() if self._model(number)}
        self.copy_best()

    def evaluated(self, step: int, logs: Logs) -> None:
        if self._metric and step:
            self._evaluations[step] = {name: value for name, value in logs.items() if isinstance(value, int | float)}
            self._write()

    def copy_best(self) -> None:
        """Copies the best saved model, and only then removes the previous copy."""
        step = self._best(number for number in self._evaluations if self._model(number))
        if step is not None and step not in self._copies and (model := self._model(step)):
            copy_model(model, self._copy(step))
            copied = listing(self._copy(step), recursive=True)
            self._copies[step] = [name for name in copied if (model / name).is_file()]
        outdated = {number: self._copies.pop(number) for number in list(self._copies) if number != step}
        if self._evaluations or (self._run / _RECORD).exists():
            self._write()
        for number, files in outdated.items():
            _remove(self._copy(number), files)

    def update_state(self, state: Any) -> None:
        """Fills in the best-model fields of transformers' `TrainerState`."""
        state.best_global_step = step = self._best(self._evaluations)
        state.best_metric = None if step is None else self._evaluations[step][self._metric]
        state.best_model_checkpoint = self.folder and str(self.folder)

    def _best(self, steps: Iterable[int]) -> int | None:
        """Returns the step with the best metric. The earliest step wins a tie."""
        sign = 1 if self._args.greater_is_better else -1
        values = {step: self._evaluations.get(step, {}).get(self._metric, math.nan) for step in sorted(steps)}
        known = {step: sign * value for step, value in values.items() if not math.isnan(value)}
        return max(known, key=known.__getitem__, default=None)

    def _copy(self, step: int) -> Path:
        return self._run / f"checkpoints/best-{step}"

    def _model(self, step: int) -> Path | None:
        if step in self._copies:
            return self._copy(step)
        folder = self._inherited.get(step, self._run / f"checkpoints/checkpoint-{step}")
        return folder if folder.is_dir() else None

    def _write(self) -> None:
        record = {"evaluations": self._evaluations, "copies": self._copies}
        atomic_write(self._run / _RECORD, json.dumps(record).encode())


def _read(file: Path) -> tuple[dict[int, Any], dict[int, Any]]:
    try:
        record = json.loads(file.read_bytes())
        evaluations, copies = ({int(n): value for n, value in record[key].items()} for key in ("evaluations", "copies"))
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"{file} is damaged. Remove it to resume without the best model so far.") from None
    return evaluations, copies


def _remove(copy: Path, files: list[str]) -> None:
    """Removes only the copied files, so that a script's own files in the folder stay."""
    for file in (copy / name for name in files):
        if file.resolve().is_relative_to(copy.resolve()):
            file.unlink(missing_ok=True)
    for folder in [*sorted(copy.rglob("*/"), reverse=True), copy]:
        with suppress(OSError):
            folder.rmdir()
