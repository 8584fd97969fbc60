"""A run folder in an object store, which can neither rename nor append."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from actors.runtime.scratch import scratch_folder
from actors.runtime.storage import RemotePath, StoragePath, copy_files, files_in, remove_tree
from actors.types import Metrics
from pipeline.inputs.reward_files import Copies
from pipeline.inputs.schedule import TrainingPosition
from pipeline.run_folder.checkpoint_files import CURSOR, WEIGHTS, copy_model
from pipeline.run_folder.folder import RunFolder

_UPLOAD_EVERY_S = 10
_EXPORTED = ".exported"  # a file in model/, written last, that names the checkpoint that was copied


def open_run_folder(path: StoragePath) -> RunFolder:
    return RemoteRunFolder(path) if isinstance(path, RemotePath) else RunFolder(path)


class RemoteRunFolder(RunFolder):
    """A checkpoint is written in place, and counts once it has a cursor. Metrics are uploaded from a local file."""

    def __init__(self, path: RemotePath) -> None:
        self._cleanup = ExitStack()
        super().__init__(path, self._cleanup.enter_context(scratch_folder()))
        self.checkpoint_destination = path / "checkpoints"
        self._uploaded = 0.0

    def checkpoints(self) -> list[StoragePath]:
        return [folder for folder in self._checkpoint_folders() if (folder / CURSOR).is_file()]

    @contextmanager
    def locked(self) -> Iterator[None]:
        with self._cleanup, super().locked():
            with suppress(FileNotFoundError):
                self.metrics.path.write_bytes((self.path / "metrics.jsonl").read_bytes())
            yield

    @contextmanager
    def attempt(self, config: dict[str, Any], start: TrainingPosition, files: Copies | None = None) -> Iterator[None]:
        with super().attempt(config, start, files):
            committed = self.checkpoints()
            for torn in set(self._checkpoint_folders()) - set(committed):
                self.remove(torn, committed[-1] if committed else torn)
            try:
                yield
            except BaseException:
                with suppress(Exception):
                    if self.has_begun:
                        self._save_metrics()
                raise

    def add_metrics(self, step: int, metrics: Metrics) -> None:
        super().add_metrics(step, metrics)
        if time.monotonic() - self._uploaded > _UPLOAD_EVERY_S or any(name.startswith("eval/") for name in metrics):
            self._save_metrics()

    def _is_exported(self, checkpoint: StoragePath) -> bool:
        ours, theirs = files_in(self.model), files_in(checkpoint)
        is_whole = all(ours.get(name) == size for name, size in theirs.items() if WEIGHTS.fullmatch(name))
        return is_whole and _EXPORTED in ours and (self.model / _EXPORTED).read_bytes() == checkpoint.name.encode()

    def _replace_model(self, checkpoint: StoragePath, names: list[str], outdated: list[str]) -> None:
        for name in (_EXPORTED, *outdated):
            (self.model / name).unlink(missing_ok=True)
        copy_model(checkpoint, self.model, names)
        (self.model / _EXPORTED).write_bytes(checkpoint.name.encode())

    def _rename(self, folder: StoragePath, target: StoragePath) -> None:
        copy_files(folder, target)
        (folder / CURSOR).unlink(missing_ok=True)
        remove_tree(folder)

    def _save_metrics(self) -> None:
        self.check_lease()
        (self.path / "metrics.jsonl").write_bytes(self.metrics.path.read_bytes())
        self._uploaded = time.monotonic()
