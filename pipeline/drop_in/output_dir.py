"""`output_dir` as TRL scripts expect it: a fresh start or a named checkpoint, and a copy of the best model."""

import itertools
import json
import logging
import math
import os
import re
import shutil
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from actors.errors import InputError
from actors.runtime.storage import atomic_write, listing
from pipeline.drop_in.callbacks import Logs
from pipeline.run_folder.checkpoint_files import CURSOR, copy_model
from pipeline.run_folder.folder import CONTENTS, RunFolder

log = logging.getLogger("grpo")

STARTING_MODELS = "starting_models"  # This folder never moves, because adapters name their base by its path.
STATE = "trainer_state.json"

_HISTORY = [name for name in CONTENTS if name not in ("checkpoints", "model", "report.html", "evaluation.json")]

_RECORD = "checkpoints/best.json"


def wanted_checkpoint(output_dir: Path, asked: Any, in_config: Any) -> Path | None:
    """Returns the checkpoint to resume from. `asked` is the argument of `train`, which overrides `in_config`."""
    wanted = in_config if asked is None else asked
    if isinstance(wanted, str):  # A command line gives booleans as text.
        wanted = {"true": True, "false": False, "none": False}.get(wanted.lower(), wanted)
    # A script with resume_from_checkpoint=True in its config also has to work on its first start.
    if wanted is True and asked is None and not RunFolder(output_dir).checkpoints():
        log.warning("resume_from_checkpoint: %s holds no checkpoint of this trainer, so it starts afresh.", output_dir)
        return None
    return find_checkpoint(output_dir, wanted) if wanted else None


def find_checkpoint(output_dir: Path, wanted: bool | str | os.PathLike[str]) -> Path:
    """`wanted` is True, a checkpoint or a run folder."""
    path = output_dir if isinstance(wanted, bool) else Path(wanted).expanduser().resolve()
    found = RunFolder(path).checkpoints()[-1:] or [path]
    checkpoint = Path(str(found[0]))
    if not (checkpoint / CURSOR).exists() or RunFolder(checkpoint.parents[1]).saved_config() is None:
        raise InputError(
            f"resume_from_checkpoint: {path} holds no checkpoint of this trainer. Remove it to start afresh. To go on "
            "from the weights in a checkpoint of TRL's own, give that folder as the model."
        )
    return checkpoint


def prepare_output_dir(output_dir: Path, checkpoint: Path | None) -> Path | None:
    """Moves a run that is in the way to `earlier/`, and deletes nothing. Returns the checkpoint's new path."""
    folder = RunFolder(output_dir)
    if checkpoint and checkpoint in folder.checkpoints()[-1:]:
        return checkpoint
    with folder.locked():
        names = [path.name for path in output_dir.iterdir() if re.fullmatch(rf"checkpoint-\d+|{STATE}", path.name)]
        if folder.saved_config():
            names += ["best"] if best_in_root(output_dir) else []
            names += [name for name in CONTENTS if (output_dir / name).exists()]
        if names:
            candidates = (output_dir / "earlier" / str(number) for number in itertools.count(1))
            kept = next(path for path in candidates if not path.exists())
            kept.mkdir(parents=True)
            for name in names:
                (output_dir / name).rename(kept / name)
            log.warning("%s held an earlier run, which is now in %s.", output_dir, kept)
            if checkpoint and checkpoint.parents[1] == output_dir:
                checkpoint = kept / checkpoint.relative_to(output_dir)
        if checkpoint:
            for name in (f"checkpoints/{checkpoint.name}", STATE, *_HISTORY):
                source = checkpoint.parents[1] / name
                if source.exists():
                    (shutil.copytree if source.is_dir() else shutil.copy)(source, output_dir / name)
    return checkpoint


def best_in_root(run: Path) -> dict[str, Any] | None:
    """Returns the trainer's state if it names `best/` as its best model. Otherwise that folder is the user's."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        state = json.loads((run / STATE).read_bytes())
        if Path(state["best_model_checkpoint"]).name == "best" and (run / "best").is_dir():
            return state
    return None


def save_state(output_dir: Path, state: Any) -> None:
    """Writes atomically, whereas transformers' own `save_to_json` could leave half a file."""
    atomic_write(output_dir / STATE, f"{json.dumps(asdict(state), indent=2, sort_keys=True)}\n".encode())


def link_checkpoints(output_dir: Path) -> None:
    """Links `output_dir/checkpoint-N` to each checkpoint, because that is where TRL scripts look."""
    for link in output_dir.glob("checkpoint-*"):
        if link.is_symlink() and link.readlink() == Path("checkpoints", link.name) and not link.exists():
            link.unlink()
    for checkpoint in RunFolder(output_dir).checkpoints():
        link = output_dir / checkpoint.name
        if not os.path.lexists(link):
            try:
                link.symlink_to(Path("checkpoints", checkpoint.name), target_is_directory=True)
            except OSError:  # The file system has no symbolic links.
                return


class BestModel:
    """Keeps a copy of the best model that `save_total_limit` does not delete.

    Each evaluation is stored before the callbacks hear of it, and the best model is derived from that record. It
    therefore does not matter where a crash falls between an evaluation, its checkpoint and the copy.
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
