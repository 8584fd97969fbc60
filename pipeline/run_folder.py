"""The run folder on disk. docs/runs.md gives the format."""

import base64
import fcntl
import filecmp
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from actors.errors import InputError
from actors.scoring.states import States
from pipeline import yaml_text
from pipeline.metrics_file import MetricsFile
from pipeline.schedule import Cursor

FORMAT_VERSION = 1

_OWN_NAMES = ("config.yaml", "metrics.jsonl", "completions", "checkpoints", "model")
_TRAINING_STATE = ("cursor.json", "trainer_state.json", "optimizer.pt", "scheduler.pt", "scaler.pt", "rng_state*")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.metrics = MetricsFile(path / "metrics.jsonl")
        self.model = path / "model"
        self.scratch = path / ".partial"  # where things are written before they are moved into place

    # Reading

    def saved_config(self) -> dict[str, Any] | None:
        """`config.yaml`, or None if no run has used this folder."""
        file = self.path / "config.yaml"
        saved = yaml_text.read(file) if file.is_file() else None
        if isinstance(saved, dict) and isinstance(saved.get("run"), dict):
            _check_version(saved["run"], file)
            return saved
        for name in _OWN_NAMES:
            if (self.path / name).exists():
                raise InputError(
                    f"output_dir {self.path} is no run folder, and its {name} would be lost. Choose another."
                )
        return None

    def checkpoints(self) -> list[Path]:
        """From the oldest to the newest."""
        found = [path for path in self.path.glob("checkpoints/*") if re.fullmatch(r"checkpoint-\d+", path.name)]
        return sorted(found, key=_step)

    @staticmethod
    def cursor(checkpoint: Path) -> Cursor:
        file = checkpoint / "cursor.json"
        fix = "Remove that folder to resume from the checkpoint before."
        for needed in ("*.safetensors", "optimizer.pt", "scheduler.pt", "trainer_state.json"):
            if not any(path.stat().st_size for path in checkpoint.glob(needed)):
                raise InputError(f"{checkpoint} is damaged: it has no {needed}. {fix}")
        try:
            saved = json.loads(file.read_text())
            _check_version(saved, file)
            return Cursor(saved["step"], saved["version"], saved["position"])
        except (OSError, json.JSONDecodeError, KeyError):
            raise InputError(f"{checkpoint} is damaged: cursor.json is unreadable. {fix}") from None

    def has_checkpoint(self, cursor: Cursor) -> bool:
        return cursor.step in map(_step, self.checkpoints())

    @staticmethod
    def reward_states(checkpoint: Path) -> States:
        saved = json.loads((checkpoint / "cursor.json").read_text()).get("reward_states", {})
        return {name: base64.b64decode(state) for name, state in saved.items()}

    def holds_final_model(self) -> bool:
        """Whether `model/` exists and comes from the newest checkpoint."""
        weights = [file for checkpoint in self.checkpoints()[-1:] for file in checkpoint.glob("*.safetensors")]
        return self.model.exists() and all(
            (self.model / file.name).exists() and filecmp.cmp(file, self.model / file.name) for file in weights
        )

    # Writing

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep a second process out. A folder that did not exist is removed again if it stays empty."""
        missing = [path for path in (self.path, *self.path.parents) if not os.path.lexists(path)]
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(self.path, os.O_RDONLY)
        except OSError as error:
            raise InputError(f"output_dir {self.path} cannot be used: {error.strerror}. Choose another.") from None
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(
                    f"another run is using {self.path}. Wait for it, or choose another output_dir."
                ) from None
            except OSError:
                pass  # some network file systems have no locks on folders
            if not os.access(self.path, os.W_OK):
                raise InputError(f"output_dir {self.path} is not writable. Choose another.")
            yield
        finally:
            os.close(descriptor)
            with suppress(OSError):
                for path in missing:
                    path.rmdir()

    @contextmanager
    def attempt(self, config: dict[str, Any], start: Cursor) -> Iterator[None]:
        """Record the config, and forget whatever an earlier attempt did after `start`."""
        shutil.rmtree(self.scratch, ignore_errors=True)
        self.scratch.mkdir()
        self._replace("config.yaml", yaml_text.dump(config))
        last_kept = start.step or -1  # without a checkpoint, step 0 is evaluated again
        self.metrics.rewind(last_kept, self.scratch)
        for file in self.path.glob("completions/*.jsonl"):
            if re.fullmatch(r"(train|eval)-\d+", file.stem) and _step(file) > last_kept:
                file.unlink()
        try:
            yield
        finally:
            shutil.rmtree(self.scratch, ignore_errors=True)

    def write_completions(self, kind: str, step: int, records: Iterable[dict[str, Any]]) -> None:
        text = "".join(json.dumps(record, default=str) + "\n" for record in records)
        self._replace(f"completions/{kind}-{step:06d}.jsonl", text)

    def commit_checkpoint(self, cursor: Cursor, keep: int | None, reward_states: States | None = None) -> None:
        """Add the cursor to what the learner wrote, and make it visible in one rename."""
        written = self.scratch / f"checkpoint-{cursor.step}"
        record = {"format_version": FORMAT_VERSION, **asdict(cursor)}
        if states := {name: base64.b64encode(state).decode() for name, state in (reward_states or {}).items() if state}:
            record["reward_states"] = states
        (written / "cursor.json").write_text(json.dumps(record))
        (self.path / "checkpoints").mkdir(exist_ok=True)
        written.rename(self.path / "checkpoints" / written.name)
        for old in self.checkpoints()[:-keep] if keep else []:
            self.remove(old)

    def export_model(self) -> None:
        """`model/` is the newest checkpoint without its training state."""
        shutil.copytree(self.checkpoints()[-1], self.scratch / "model", ignore=shutil.ignore_patterns(*_TRAINING_STATE))
        if self.model.exists():
            self.remove(self.model)
        (self.scratch / "model").rename(self.model)

    def remove(self, folder: Path) -> None:
        """Moved away first, so that a crash leaves no half of it in view."""
        shutil.rmtree(folder.rename(self.scratch / "removed"))

    def _replace(self, name: str, text: str) -> None:
        (self.scratch / "file").write_text(text, encoding="utf-8")
        (self.path / name).parent.mkdir(exist_ok=True)
        (self.scratch / "file").replace(self.path / name)


def _step(path: Path) -> int:
    return int(path.stem.rpartition("-")[2])


def _check_version(saved: dict[str, Any], file: Path) -> None:
    if saved.get("format_version") != FORMAT_VERSION:
        raise InputError(
            f"{file} has format version {saved.get('format_version')}, and this release reads {FORMAT_VERSION}. "
            "Upgrade ray-grpo, or choose another output_dir."
        )
