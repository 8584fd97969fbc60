"""The run folder. docs/runs.md gives the format."""

import filecmp
import json
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from actors.errors import InputError
from actors.scoring.states import States
from actors.storage import Place, listing, remove_tree, write_whole
from actors.types import Metrics
from pipeline import checkpoint_files, yaml_text
from pipeline.checkpoint_files import check_version, step_of
from pipeline.lease import Lease
from pipeline.metrics_file import MetricsFile
from pipeline.schedule import Cursor

_OWN_NAMES = ("metrics.jsonl", "completions", "checkpoints", "model", "warnings.jsonl", "report.html", "config.yaml")
# All that belongs to one run. The config comes last: without it, a folder that holds the others is refused.
CONTENTS = ("reward_files", "evaluation.json", "judge.sqlite", "judge.sqlite-journal", *_OWN_NAMES)
_NOT_FOR_UPLOAD = b"/checkpoints/\n/completions/\n/model/\n/wandb/\n/.partial/\n/judge.sqlite\n"


class RunFolder:
    """On a file system, where a folder is made whole in `.partial/` and then renamed."""

    def __init__(self, path: Place, local: Path | None = None) -> None:
        local = local or Path(str(path))
        self.path, self.model = path, path / "model"
        self.metrics = MetricsFile(local / "metrics.jsonl")
        self.scratch = local / ".partial"
        self.checkpoint_destination: Place = self.scratch
        self._lease = Lease(path)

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

    def checkpoints(self) -> list[Place]:
        """From the oldest to the newest."""
        names = [name for name in listing(self.path / "checkpoints") if re.fullmatch(r"checkpoint-\d+", name)]
        return [self.path / "checkpoints" / name for name in sorted(names, key=step_of)]

    def holds_final_model(self) -> bool:
        """Whether `model/` exists and comes from the newest checkpoint."""
        weights = [
            (last, name) for last in self.checkpoints()[-1:] for name in listing(last) if fnmatch(name, "*.safetensors")
        ]
        return self.model.exists() and all(
            (self.model / name).exists() and filecmp.cmp(str(last / name), str(self.model / name))
            for last, name in weights
        )

    # Writing

    @contextmanager
    def locked(self) -> Iterator[None]:
        with self._lease.claimed():
            yield

    def check_lease(self) -> None:
        self._lease.check()

    @contextmanager
    def attempt(
        self, config: dict[str, Any], start: Cursor, files: Mapping[str, tuple[str, bytes]] | None = None
    ) -> Iterator[None]:
        """Record the config and the rewards' `files`, and forget whatever an earlier attempt did after `start`."""
        self.check_lease()
        shutil.rmtree(self.scratch, ignore_errors=True)
        self.scratch.mkdir()
        if files:
            config = config | {"run": config["run"] | {"files": {path: name for path, (name, _) in files.items()}}}
        write_whole(self.path / "config.yaml", yaml_text.dump(config).encode())
        for name, data in (files or {}).values():
            write_whole(self.path / name, data)
        last_kept = start.step or -1  # without a checkpoint, step 0 is evaluated again
        self.metrics.rewind(last_kept, self.scratch)
        for name in listing(self.path / "completions"):
            if re.fullmatch(r"(train|eval)-\d+\.jsonl", name) and step_of(name) > last_kept:
                (self.path / "completions" / name).unlink()
        try:
            yield
        finally:
            with suppress(Exception):  # if the folder is another job's by now, so is its scratch
                self.check_lease()
                shutil.rmtree(self.scratch, ignore_errors=True)

    def add_metrics(self, step: int, metrics: Metrics) -> None:
        self.metrics.add(step, metrics)

    def write_completions(self, kind: str, step: int, records: Iterable[dict[str, Any]]) -> None:
        text = "".join(json.dumps(record, default=str) + "\n" for record in records)
        write_whole(self.path / f"completions/{kind}-{step:06d}.jsonl", text.encode())

    def commit_checkpoint(self, cursor: Cursor, keep: int | None, reward_states: States | None = None) -> None:
        """Add the cursor to what the learner wrote, and make it visible."""
        written = self.checkpoint_destination / f"checkpoint-{cursor.step}"
        checkpoint_files.write_cursor(written, cursor, reward_states or {})
        if isinstance(written, Path):
            self._move_in(written, "checkpoints", written.name)
        for old in self.checkpoints()[:-keep] if keep else []:
            self.remove(old)

    def export_model(self) -> None:
        """`model/` is the newest checkpoint without its training state."""
        checkpoint_files.copy_model(self.checkpoints()[-1], self.scratch / "model")
        if self.model.exists():
            self.remove(self.model)
        self._move_in(self.scratch / "model", "model")

    def remove(self, folder: Place) -> None:
        """Moved away first, so that a crash leaves no half of it in view."""
        remove_tree(Path(str(folder)).rename(self.scratch / "removed"))

    def _move_in(self, folder: Path, *names: str) -> None:
        root = self.scratch.parent
        if not (root / ".rayignore").exists():  # `ray job submit` would upload the weights, and has a limit
            write_whole(root / ".rayignore", _NOT_FOR_UPLOAD)
        root.joinpath(*names).parent.mkdir(exist_ok=True)
        folder.rename(root.joinpath(*names))
