"""`reward_files/` in a run folder."""

import os
import stat
from contextlib import suppress
from pathlib import Path
from typing import Any

from actors.runtime.storage import StoragePath, atomic_write
from pipeline.inputs.reward_files import Copies, copy_names
from pipeline.inputs.source_secrets import holds_secret


def earlier_copies(step: int) -> str:
    """Where the files that scored up to this step are kept, once one has been edited."""
    return f"reward_files/until-step-{step}"


def keep_earlier_copies(run_folder: StoragePath, saved: dict[str, Any], step: int) -> None:
    """If two edits follow one checkpoint, the steps of the first are dropped, and so are its files."""
    for name in copy_names(saved):
        target = run_folder / earlier_copies(step) / name.removeprefix("reward_files/")
        with suppress(FileNotFoundError):
            if not target.exists() and not holds_secret(name, data := (run_folder / name).read_bytes()):
                atomic_write(target, data, _mode(run_folder / name))


def write_copies(run_folder: StoragePath, copies: Copies, old_names: list[str], in_use: list[str]) -> None:
    """A run that goes on from its own copies has them `in_use`."""
    for path, (name, data) in copies.items():
        atomic_write(run_folder / name, data, _mode(Path(path)))
    for name in set(old_names) - {name for name, _ in copies.values()}:
        if str(run_folder / name) not in in_use:
            (run_folder / name).unlink(missing_ok=True)


def _mode(file: StoragePath) -> int:
    """What came from no local file is for its owner alone."""
    return stat.S_IMODE(file.stat().st_mode) if isinstance(file, Path) and os.path.isfile(file) else 0o600
