"""The run folder on a file system. docs/runs.md describes its format."""

import filecmp
import itertools
import json
import logging
import re
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from actors.errors import InputError, RunError
from actors.masking import masked
from actors.runtime.storage import StoragePath, atomic_write, files_in, listing, remove_tree, sync
from actors.scoring.states import States
from actors.types import Metrics
from pipeline.config import yaml_text
from pipeline.config.best import BestRule, best_rule
from pipeline.config.schema import Config
from pipeline.inputs.reward_files import Copies, copy_names
from pipeline.inputs.schedule import TrainingPosition
from pipeline.run_folder import checkpoint_files, copies
from pipeline.run_folder.best import CHOICE, Choice, best_checkpoint, checkpoint_at, read_choice
from pipeline.run_folder.checkpoint_files import CURSOR, MODEL_CONFIGS, checkpoint_damage, model_damage, step_of
from pipeline.run_folder.lease import Lease
from pipeline.run_folder.readers import MetricsLine, read_config, read_metrics

log = logging.getLogger("grpo")

_OWN_NAMES = ("metrics.jsonl", "completions", "checkpoints", "model", "warnings.jsonl", "report.html", "config.yaml")
# Everything that belongs to one run. The config is moved last, because without it the rest would be refused.
CONTENTS = ("reward_files", "evaluations", "evaluation.json", "judge.sqlite", "judge.sqlite-journal", *_OWN_NAMES)
_NOT_FOR_UPLOAD = b"/checkpoints/\n/completions/\n/evaluations/\n/model/\n/wandb/\n/.partial/\n/judge.sqlite\n"


class RunFolder:
    """Reads and writes one run's folder. A checkpoint or a model is completed in `.partial/`, and then renamed."""

    def __init__(self, path: StoragePath, local: Path | None = None) -> None:
        local = local or Path(str(path))
        self.path = path
        self.model = path / "model"
        self.metrics = MetricsFile(local / "metrics.jsonl")
        self.scratch = local / ".partial"
        self.checkpoint_destination: StoragePath = self.scratch
        self._lease = Lease(path)
        self._beginning: Callable[[], None] | None = None  # the attempt's first writes, until `begin` makes them
        self._model_copies: copies.ModelCopies = {}

    # Reading

    def saved_config(self) -> dict[str, Any] | None:
        """Return `config.yaml`, or None if no run has used this folder. Refuse a folder with files in the way."""
        saved = read_config(self.path)
        in_the_way = [] if saved else [name for name in _OWN_NAMES if (self.path / name).exists()]
        if in_the_way:
            raise InputError(
                f"output_dir {self.path} is no run folder, and its {in_the_way[0]} would be lost. Choose another."
            )
        return saved

    def checkpoints(self) -> list[StoragePath]:
        """Return the checkpoints, oldest first. A removed one whose folder still holds the user's files is left out."""
        folders = self._checkpoint_folders()
        return [folder for folder in folders if any(map(checkpoint_files.is_training_state, listing(folder)))]

    def last_sound_checkpoint(self) -> tuple[StoragePath | None, dict[StoragePath, str]]:
        """Return the newest sound checkpoint, and the damage of each newer one, newest first."""
        damaged: dict[StoragePath, str] = {}
        for checkpoint in reversed(self.checkpoints()):
            damage = checkpoint_damage(checkpoint)
            if not damage:
                return checkpoint, damaged
            damaged[checkpoint] = damage
        return None, damaged

    def holds_final_model(self) -> bool:
        """Whether `model/` comes from the newest checkpoint, or was chosen as the best of all up to that one."""
        newest, choice = self.checkpoints()[-1:], read_choice(self.path)
        if not choice:
            return self.model.exists() and all(map(self._is_exported, newest))
        is_current = all(step_of(checkpoint.name) == choice.last_step for checkpoint in newest)
        return is_current and self._has_weights_of(checkpoint_at(self.path, choice.step))

    def holds_model_for(self, config: Config) -> bool:
        """Whether `model/` is final, and is also the checkpoint that this config asks for. The run must have one."""
        return self.holds_final_model() and read_choice(self.path) == self.choice_for(config)

    def choice_for(self, config: Config) -> Choice | None:
        """Return the best checkpoint if `model/` is to hold it."""
        rule = best_rule(config) if config.trl.load_best_model_at_end else None
        return best_checkpoint(self.path, rule, step_of(self.checkpoints()[-1].name))

    def model_has_outlived(self, damaged: StoragePath) -> bool:
        """Whether `model/` is sound, and is what it would be without the damage to this newest checkpoint."""
        if read_choice(self.path):
            return self.holds_final_model()
        if not self._has_weights_of(damaged):
            return False
        others = [checkpoint for checkpoint in self.checkpoints() if checkpoint != damaged]
        return self._is_exported(damaged) or not any(map(self._is_exported, others))

    def _checkpoint_folders(self) -> list[StoragePath]:
        folders = [name for name, size in listing(self.path / "checkpoints").items() if size is None]
        names = [name for name in folders if re.fullmatch(r"checkpoint-\d+", name)]
        return [self.path / "checkpoints" / name for name in sorted(names, key=step_of)]

    def _has_weights_of(self, checkpoint: StoragePath) -> bool:
        return not model_damage(self.model) and checkpoint_files.has_recorded_weights(self.model, checkpoint)

    def _is_exported(self, checkpoint: StoragePath) -> bool:
        ours, theirs = files_in(self.model), files_in(checkpoint)
        weights = [name for name in theirs if checkpoint_files.WEIGHTS.fullmatch(name)]
        return all(name in ours for name in MODEL_CONFIGS if name in theirs) and all(
            name in ours and filecmp.cmp(str(checkpoint / name), str(self.model / name)) for name in weights
        )

    # Writing

    def locked(self) -> AbstractContextManager[object]:
        return self._lease.claimed()

    def check_lease(self) -> None:
        self._lease.check()

    def set_aside(self, checkpoint: StoragePath) -> None:
        """Rename a damaged checkpoint rather than delete it, since the user may still rescue something from it."""
        suffixes = itertools.chain([""], (f"-{n}" for n in itertools.count(2)))
        targets = (checkpoint.parent / f"damaged-{checkpoint.name}{suffix}" for suffix in suffixes)
        target = next(path for path in targets if not path.exists())
        self._rename(checkpoint, target)
        log.info("%s is set aside as %s.", checkpoint.name, target)

    @contextmanager
    def attempt(self, config: dict[str, Any], start: TrainingPosition, files: Copies | None = None) -> Iterator[None]:
        """Open an attempt. An earlier attempt's files stay as they are until this one has something to record."""
        self.check_lease()
        shutil.rmtree(self.scratch, ignore_errors=True)
        self.scratch.mkdir()
        self._beginning = partial(self._begin, config, start, files or {})
        try:
            if not (self.path / "config.yaml").is_file():
                self.begin()
            yield
        finally:
            with suppress(Exception):  # if the folder is another job's by now, so is its scratch
                self.check_lease()
                shutil.rmtree(self.scratch, ignore_errors=True)

    @property
    def has_begun(self) -> bool:
        return self._beginning is None

    def begin(self) -> None:
        """Record the config and the rewards' files, and forget whatever an earlier attempt did after the start."""
        if self._beginning:
            self._beginning()
            self._beginning = None

    def add_metrics(self, step: int, metrics: Metrics) -> None:
        self.begin()
        self.metrics.add(step, metrics)

    def write_completions(self, kind: str, step: int, records: Iterable[dict[str, Any]]) -> None:
        self.begin()
        atomic_write(self.path / f"completions/{kind}-{step:06d}.jsonl", as_json_lines(records))

    def commit_checkpoint(
        self,
        cursor: TrainingPosition,
        keep: int | None,
        reward_states: States | None = None,
        is_interim: bool = False,
        rule: BestRule | None = None,
    ) -> None:
        """Add the cursor to what the learner wrote, and prune old checkpoints."""
        self.begin()
        self._save_metrics()
        newest = checkpoint_at(self.path, cursor.step)
        # An interim checkpoint is committed again when it becomes an ordinary one.
        written = newest if checkpoint_files.is_interim(newest) else self.checkpoint_destination / newest.name
        copies.repoint_adapter(written, self._model_copies, self.path)
        checkpoint_files.write_cursor(written, cursor, reward_states or {}, is_interim)
        if isinstance(written, Path) and written != newest:
            _copy_mode_to_siblings(written / CURSOR)
            self._move_in(written, Path(str(newest)), last=(CURSOR,))
        self.prune(newest, keep, rule)

    def prune(self, newest: StoragePath, keep: int | None, rule: BestRule | None) -> None:
        """Remove the interim checkpoints before `newest`, and those beyond the limit. The best one always stays.

        As in transformers, the best one counts towards the limit, but never takes the place of the last.
        """
        step = step_of(newest.name)
        older = [checkpoint for checkpoint in self.checkpoints() if step_of(checkpoint.name) < step]
        best = best_checkpoint(self.path, rule, step)
        if best and checkpoint_at(self.path, best.step) in older:
            older.remove(checkpoint_at(self.path, best.step))
            keep = keep and max(1, keep - 1)
        counted = [checkpoint for checkpoint in (*older, newest) if not checkpoint_files.is_interim(checkpoint)]
        kept = counted[-keep:] if keep else counted
        for checkpoint in older:
            if checkpoint not in kept:
                self.remove(checkpoint, newest)

    def export_model(self, choice: Choice | None = None) -> None:
        """Put the chosen checkpoint in `model/`, or else the newest. The record of a choice is written last."""
        source = checkpoint_at(self.path, choice.step) if choice else self.checkpoints()[-1]
        damage = None if choice else checkpoint_damage(source) or (self.model.exists() and model_damage(source))
        if damage:
            raise RunError(f"{source} is damaged: {damage}. {self.model} is left as it was. The same command resumes.")
        if not (choice and checkpoint_files.weights_damage(source)):  # otherwise only `model/` still has the best
            (self.model / CHOICE).unlink(missing_ok=True)
            self._export(source)
        if choice:
            atomic_write(self.model / CHOICE, choice.model_dump_json(indent=2).encode())

    def remove(self, checkpoint: StoragePath, newer: StoragePath) -> None:
        """Delete the run's own files from a checkpoint. The cursor goes first, so that half of one is never used."""
        state = [name for name in files_in(checkpoint) if checkpoint_files.is_training_state(name)]
        names = [CURSOR, *checkpoint_files.own_model_files(checkpoint, newer), *state]
        for name in dict.fromkeys(names):
            (checkpoint / name).unlink(missing_ok=True)
        if not files_in(checkpoint, recursive=True) and not (isinstance(checkpoint, Path) and checkpoint.is_symlink()):
            remove_tree(checkpoint)

    def _export(self, checkpoint: StoragePath) -> None:
        """Copy a checkpoint to `model/`, without its training state. The user's own files there stay."""
        own, present = checkpoint_files.own_model_files(self.model, checkpoint), files_in(self.model)
        names = checkpoint_files.model_files(checkpoint)
        if "README.md" in names and "README.md" in present and "README.md" not in own:
            names.remove("README.md")  # The user has edited the model card.
        for name in names:
            if name not in own and (self.model / name).is_file():
                kept = self.model / f"{name}.before-step-{step_of(checkpoint.name)}"
                atomic_write(kept, (self.model / name).read_bytes())
                log.warning("The run has a new %s. The one that was in %s is now %s.", name, self.model, kept.name)
        self._replace_model(checkpoint, names, [name for name in own if name not in names or name in MODEL_CONFIGS])

    def _begin(self, config: dict[str, Any], start: TrainingPosition, files: Copies) -> None:
        record = config["run"]
        saved = read_config(self.path) or {"run": {}}
        if record.get("edits", []) != saved["run"].get("edits", []) and start.step:
            copies.archive_reward_copies(self.path, saved, start.step)
        self._model_copies = record.get("model_copies", {})
        copies.write_model_copies(self._model_copies, self.path)
        paths = {path: name for path, (name, _) in files.items() if path.startswith("/")}
        if paths:
            config = config | {"run": record | {"files": paths}}
        atomic_write(self.path / "config.yaml", yaml_text.dump(config).encode())
        in_use = [*files, *record.get("files_left_out", ())]
        copies.write_reward_copies(self.path, files, copy_names(saved), in_use)
        last_kept = start.step or -1  # without a checkpoint, step 0 is evaluated again
        self.metrics.rewind(last_kept)
        for name in listing(self.path / "completions"):
            if re.fullmatch(r"(train|eval)-\d+\.jsonl", name) and step_of(name) > last_kept:
                (self.path / "completions" / name).unlink()
        self._save_metrics()

    def _save_metrics(self) -> None:
        sync(self.metrics.path)

    def _replace_model(self, checkpoint: StoragePath, names: list[str], outdated: list[str]) -> None:
        """Replace `model/`. The copy is made before anything is deleted, so that a full disk loses nothing."""
        checkpoint_files.copy_model(checkpoint, self.scratch / "model", names)
        for name in outdated:
            (self.model / name).unlink()
        self._move_in(self.scratch / "model", Path(str(self.model)), last=MODEL_CONFIGS)

    def _rename(self, folder: StoragePath, target: StoragePath) -> None:
        Path(str(folder)).rename(str(target))

    def _move_in(self, folder: Path, target: Path, last: tuple[str, ...]) -> None:
        """Move a finished folder into place. If the target exists, the files move one by one, ending with `last`."""
        root = self.scratch.parent
        inside = sorted(folder.rglob("*"), key=lambda path: path.name in last)
        if not (root / ".rayignore").exists():  # `ray job submit` would upload the weights, and exceed its limit
            atomic_write(root / ".rayignore", _NOT_FOR_UPLOAD)
        for path in (*inside, folder):
            sync(path)
        target.parent.mkdir(exist_ok=True)
        if not target.exists():
            shutil.move(folder, target)
        for file in filter(Path.is_file, inside):
            moved = target / file.relative_to(folder)
            moved.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(file, moved)
        for changed in (target, target.parent, root):
            sync(changed)


def as_json_lines(records: Iterable[dict[str, Any]]) -> bytes:
    return "".join(json.dumps(record, default=lambda value: masked(str(value))) + "\n" for record in records).encode()


def _copy_mode_to_siblings(file: Path) -> None:
    """Give a file's mode to the files beside it, because safetensors ignores the umask and writes private files."""
    for other in filter(Path.is_file, file.parent.rglob("*")):
        with suppress(PermissionError):  # a learner's node may run as another user
            other.chmod(stat.S_IMODE(file.stat().st_mode))


class MetricsFile:
    """Writes `metrics.jsonl`. It remembers where its last line starts, so that the line can be extended."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._last: MetricsLine = {}
        self._last_offset = 0

    def read(self, last_step: int) -> list[MetricsLine]:
        return [line for line in read_metrics(self.path) if line["step"] <= last_step]

    def rewind(self, last_step: int) -> None:
        """Drop the lines after a step, by replacing the file atomically."""
        lines = self.read(last_step)
        encoded = [_encode(line) for line in lines]
        atomic_write(self.path, b"".join(encoded))
        self._last = lines[-1] if lines else {}
        self._last_offset = sum(map(len, encoded[:-1]))

    def add(self, step: int, metrics: Metrics) -> None:
        """Start a step's line, or extend it with an evaluation, which comes only after the step's checkpoint."""
        if step != self._last.get("step"):
            self._last = {"step": step}
            self._last_offset = self.path.stat().st_size
        self._last |= metrics
        with self.path.open("r+b") as file:
            file.seek(self._last_offset)
            file.write(_encode(self._last))
            file.truncate()


def _encode(line: MetricsLine) -> bytes:
    return json.dumps(line, allow_nan=False).encode() + b"\n"
