"""The run folder. docs/runs.md gives the format."""

import filecmp
import itertools
import json
import logging
import re
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from actors.errors import InputError, RunError
from actors.masking import masked
from actors.runtime.storage import StoragePath, atomic_write, files_in, listing, remove_tree, sync
from actors.scoring.states import States
from actors.types import Metrics
from pipeline.config import yaml_text
from pipeline.inputs.reward_files import Copies, copy_names
from pipeline.inputs.schedule import TrainingPosition
from pipeline.run_folder.checkpoint_files import (
    CURSOR,
    MODEL_CONFIGS,
    WEIGHTS,
    CursorFile,
    FileRecord,
    check_version,
    copy_model,
    is_training_state,
    model_files,
    own_model_files,
    step_of,
    write_cursor,
)
from pipeline.run_folder.copies import (
    ModelCopies,
    archive_reward_copies,
    repoint_adapter,
    write_model_copies,
    write_reward_copies,
)
from pipeline.run_folder.damage import checkpoint_damage, model_damage, recorded_weights
from pipeline.run_folder.lease import Lease
from pipeline.run_folder.metrics_file import MetricsFile

log = logging.getLogger("grpo")

_OWN_NAMES = ("metrics.jsonl", "completions", "checkpoints", "model", "warnings.jsonl", "report.html", "config.yaml")
# All that belongs to one run. The config comes last: without it, a folder that holds the others is refused.
CONTENTS = ("reward_files", "evaluation.json", "judge.sqlite", "judge.sqlite-journal", *_OWN_NAMES)
_NOT_FOR_UPLOAD = b"/checkpoints/\n/completions/\n/model/\n/wandb/\n/.partial/\n/judge.sqlite\n"


class RunFolder:
    """On a file system, where a folder is made whole in `.partial/` and then renamed."""

    def __init__(self, path: StoragePath, local: Path | None = None) -> None:
        local = local or Path(str(path))
        self.path, self.model = path, path / "model"
        self.metrics = MetricsFile(local / "metrics.jsonl")
        self.scratch = local / ".partial"
        self.checkpoint_destination: StoragePath = self.scratch
        self._lease = Lease(path)
        self._beginning: Callable[[], None] | None = None  # what the attempt has yet to write
        self._model_copies: ModelCopies = {}

    # Reading

    def saved_config(self) -> dict[str, Any] | None:
        """`config.yaml`, or None if no run has used this folder."""
        file = self.path / "config.yaml"
        saved = yaml_text.read(file) if file.is_file() else None
        if isinstance(saved, dict) and isinstance(saved.get("run"), dict):
            check_version(saved["run"], file)
            return saved
        for name in _OWN_NAMES:
            if (self.path / name).exists():
                raise InputError(
                    f"output_dir {self.path} is no run folder, and its {name} would be lost. Choose another."
                )
        return None

    def checkpoints(self) -> list[StoragePath]:
        """From the oldest to the newest. What the user had put into one that is now removed makes none."""
        return [folder for folder in self._checkpoint_folders() if any(map(is_training_state, listing(folder)))]

    def last_sound_checkpoint(self) -> tuple[StoragePath | None, dict[StoragePath, str]]:
        """Also returns the damage of each newer one, from the newest down."""
        damaged: dict[StoragePath, str] = {}
        for checkpoint in reversed(self.checkpoints()):
            if not (damage := checkpoint_damage(checkpoint)):
                return checkpoint, damaged
            damaged[checkpoint] = damage
        return None, damaged

    def holds_final_model(self) -> bool:
        """Whether `model/` exists and comes from the newest checkpoint."""
        return self.model.exists() and all(map(self._is_exported, self.checkpoints()[-1:]))

    def model_has_outlived(self, damaged: StoragePath) -> bool:
        """Whether `model/` is sound, and has the weights that this checkpoint had before its damage."""
        if model_damage(self.model):
            return False
        records, sizes = recorded_weights(damaged), files_in(self.model)
        if any(name not in sizes or FileRecord.of(self.model / name, sizes[name]) != r for name, r in records.items()):
            return False
        others = [checkpoint for checkpoint in self.checkpoints() if checkpoint != damaged]
        return self._is_exported(damaged) or not any(map(self._is_exported, others))

    def _checkpoint_folders(self) -> list[StoragePath]:
        folders = [name for name, size in listing(self.path / "checkpoints").items() if size is None]
        names = [name for name in folders if re.fullmatch(r"checkpoint-\d+", name)]
        return [self.path / "checkpoints" / name for name in sorted(names, key=step_of)]

    def _is_exported(self, checkpoint: StoragePath) -> bool:
        ours, theirs = files_in(self.model), files_in(checkpoint)
        weights = [name for name in theirs if WEIGHTS.fullmatch(name)]
        return all(name in ours for name in MODEL_CONFIGS if name in theirs) and all(
            name in ours and filecmp.cmp(str(checkpoint / name), str(self.model / name)) for name in weights
        )

    # Writing

    @contextmanager
    def locked(self) -> Iterator[None]:
        with self._lease.claimed():
            yield

    def check_lease(self) -> None:
        self._lease.check()

    def set_aside(self, checkpoint: StoragePath) -> None:
        names = (f"damaged-{checkpoint.name}{f'-{n}' if n > 1 else ''}" for n in itertools.count(1))
        target = next(checkpoint.parent / name for name in names if not (checkpoint.parent / name).exists())
        self._rename(checkpoint, target)
        log.info("%s is set aside as %s.", checkpoint.name, target)

    @contextmanager
    def attempt(self, config: dict[str, Any], start: TrainingPosition, files: Copies | None = None) -> Iterator[None]:
        """An earlier attempt's files stay as they are until this one has something to record."""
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
        text = "".join(json.dumps(record, default=lambda value: masked(str(value))) + "\n" for record in records)
        atomic_write(self.path / f"completions/{kind}-{step:06d}.jsonl", text.encode())

    def commit_checkpoint(
        self, cursor: TrainingPosition, keep: int | None, reward_states: States | None = None, is_interim: bool = False
    ) -> None:
        """Add the cursor to what the learner wrote, and make it visible. An interim one lasts until the next."""
        self.begin()
        written = self.checkpoint_destination / f"checkpoint-{cursor.step}"
        repoint_adapter(written, self._model_copies, self.path)
        write_cursor(written, cursor, reward_states or {}, is_interim)
        newest = self.path / "checkpoints" / written.name
        if isinstance(written, Path):
            sync(self.metrics.path)
            _share_like(written / CURSOR)
            self._move_in(written, Path(str(newest)), last=(CURSOR,))
        older = [checkpoint for checkpoint in self.checkpoints() if step_of(checkpoint.name) < cursor.step]
        if older and _is_interim(older[-1]):
            self.remove(older.pop(), newest)
        counted = older if is_interim else [*older, newest]
        for old in counted[:-keep] if keep else []:
            self.remove(old, newest)

    def export_model(self) -> None:
        """`model/` is the newest checkpoint without its training state. What the user has put there stays."""
        last = self.checkpoints()[-1]
        if damage := checkpoint_damage(last) or (self.model.exists() and model_damage(last)):
            raise RunError(f"{last} is damaged: {damage}. {self.model} is left as it was. The same command resumes.")
        own, present = own_model_files(self.model, last), files_in(self.model)
        names = [name for name in model_files(last) if name != "README.md" or name in own or name not in present]
        for name in names:
            if name not in own and (self.model / name).is_file():
                kept = self.model / f"{name}.before-step-{step_of(last.name)}"
                atomic_write(kept, (self.model / name).read_bytes())
                log.warning("The run has a new %s. The one that was in %s is now %s.", name, self.model, kept.name)
        self._replace_model(last, names, [name for name in own if name not in names or name in MODEL_CONFIGS])

    def remove(self, checkpoint: StoragePath, newer: StoragePath) -> None:
        """Only the run's own files, as `newer` shows. The cursor goes first, so that no half of it is ever used."""
        state = [name for name in files_in(checkpoint) if is_training_state(name)]
        names = [CURSOR, *own_model_files(checkpoint, newer), *state]
        for name in dict.fromkeys(names):
            (checkpoint / name).unlink(missing_ok=True)
        if not files_in(checkpoint, recursive=True) and not (isinstance(checkpoint, Path) and checkpoint.is_symlink()):
            remove_tree(checkpoint)

    def _begin(self, config: dict[str, Any], start: TrainingPosition, files: Copies) -> None:
        file, record = self.path / "config.yaml", config["run"]
        saved = yaml_text.read(file) if file.is_file() else {"run": {}}
        if record.get("edits", []) != saved["run"].get("edits", []) and start.step:
            archive_reward_copies(self.path, saved, start.step)
        self._model_copies = record.get("model_copies", {})
        write_model_copies(self._model_copies, self.path)
        if paths := {path: name for path, (name, _) in files.items() if path.startswith("/")}:
            config = config | {"run": record | {"files": paths}}
        atomic_write(file, yaml_text.dump(config).encode())
        write_reward_copies(self.path, files, copy_names(saved), in_use=[*files, *record.get("files_left_out", ())])
        last_kept = start.step or -1  # without a checkpoint, step 0 is evaluated again
        self.metrics.rewind(last_kept, self.scratch)
        for name in listing(self.path / "completions"):
            if re.fullmatch(r"(train|eval)-\d+\.jsonl", name) and step_of(name) > last_kept:
                (self.path / "completions" / name).unlink()

    def _replace_model(self, checkpoint: StoragePath, names: list[str], outdated: list[str]) -> None:
        """The copy is made first, so that a full disk costs nothing. Without its config, half a model does not load."""
        copy_model(checkpoint, self.scratch / "model", names)
        for name in outdated:
            (self.model / name).unlink()
        self._move_in(self.scratch / "model", Path(str(self.model)), last=MODEL_CONFIGS)

    def _rename(self, folder: StoragePath, target: StoragePath) -> None:
        Path(str(folder)).rename(str(target))

    def _move_in(self, folder: Path, target: Path, last: tuple[str, ...]) -> None:
        """Where there is a folder already, the files move one by one, and `last` makes it whole."""
        root, inside = self.scratch.parent, sorted(folder.rglob("*"), key=lambda path: path.name in last)
        if not (root / ".rayignore").exists():  # `ray job submit` would upload the weights, and has a limit
            atomic_write(root / ".rayignore", _NOT_FOR_UPLOAD)
        for path in (*inside, folder):
            sync(path)
        target.parent.mkdir(exist_ok=True)
        if not target.exists():
            shutil.move(folder, target)
        for file in filter(Path.is_file, inside):
            (moved := target / file.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(file, moved)
        for changed in (target, target.parent, root):
            sync(changed)


def _is_interim(checkpoint: StoragePath) -> bool:
    with suppress(FileNotFoundError, ValueError):
        return CursorFile.read(checkpoint).interim
    return False


def _share_like(file: Path) -> None:
    """Gives its mode to the files beside it. safetensors writes for their owner alone, whatever the umask."""
    for other in filter(Path.is_file, file.parent.rglob("*")):
        with suppress(PermissionError):  # a learner's node may run as another user
            other.chmod(stat.S_IMODE(file.stat().st_mode))
