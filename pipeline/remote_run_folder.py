"""A run folder in an object store, which can neither rename nor append."""

import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from actors.scoring.states import States
from actors.scratch import scratch_folder
from actors.storage import Place, RemotePath, remove_tree
from actors.types import Metrics
from pipeline.checkpoint_files import CURSOR, copy_model
from pipeline.run_folder import RunFolder
from pipeline.schedule import Cursor

_UPLOAD_EVERY_S = 10
_EXPORTED = ".exported"  # in model/: the name of the checkpoint that it is a whole copy of


def open_run_folder(path: Place) -> RunFolder:
    return RemoteRunFolder(path) if isinstance(path, RemotePath) else RunFolder(path)


class RemoteRunFolder(RunFolder):
    """A checkpoint exists once its cursor does. Metrics are kept in a local file, which is uploaded whole."""

    def __init__(self, path: RemotePath) -> None:
        self._cleanup = ExitStack()
        super().__init__(path, self._cleanup.enter_context(scratch_folder()))
        self.checkpoint_destination = path / "checkpoints"
        self._uploaded = 0.0

    def checkpoints(self) -> list[Place]:
        return [checkpoint for checkpoint in super().checkpoints() if (checkpoint / CURSOR).is_file()]

    def holds_final_model(self) -> bool:
        with suppress(FileNotFoundError):
            source = (self.model / _EXPORTED).read_bytes().decode()
            return all(last.name == source for last in self.checkpoints()[-1:])
        return not self.checkpoints() and self.model.exists()  # as in a folder that was copied here

    @contextmanager
    def locked(self) -> Iterator[None]:
        with self._cleanup, super().locked():
            with suppress(FileNotFoundError):
                self.metrics.path.write_bytes((self.path / "metrics.jsonl").read_bytes())
            yield

    @contextmanager
    def attempt(
        self, config: dict[str, Any], start: Cursor, files: Mapping[str, tuple[str, bytes]] | None = None
    ) -> Iterator[None]:
        with super().attempt(config, start, files):
            for torn in set(super().checkpoints()) - set(self.checkpoints()):
                remove_tree(torn)
            self._upload_metrics()
            try:
                yield
            except BaseException:
                with suppress(Exception):
                    self._upload_metrics()
                raise

    def add_metrics(self, step: int, metrics: Metrics) -> None:
        super().add_metrics(step, metrics)
        if time.monotonic() - self._uploaded > _UPLOAD_EVERY_S or "eval/reward" in metrics:
            self._upload_metrics()

    def commit_checkpoint(self, cursor: Cursor, keep: int | None, reward_states: States | None = None) -> None:
        self._upload_metrics()
        super().commit_checkpoint(cursor, keep, reward_states)

    def export_model(self) -> None:
        last = self.checkpoints()[-1]
        self.remove(self.model)
        copy_model(last, self.model)
        (self.model / _EXPORTED).write_bytes(last.name.encode())

    def remove(self, folder: Place) -> None:
        for marker in (CURSOR, _EXPORTED):
            (folder / marker).unlink(missing_ok=True)
        remove_tree(folder)

    def _upload_metrics(self) -> None:
        self.check_lease()
        (self.path / "metrics.jsonl").write_bytes(self.metrics.path.read_bytes())
        self._uploaded = time.monotonic()
