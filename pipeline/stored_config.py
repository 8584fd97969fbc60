"""A run folder's own `config.yaml`, used again, perhaps on another machine."""

import hashlib
import os
from pathlib import Path
from typing import Any

from actors.errors import InputError
from actors.scoring.config import with_paths
from actors.storage import Place, RemotePath, write_whole


def adopt(values: dict[str, Any], run_folder: Place) -> Path | None:
    """Drop the run's record of itself, and use its copies of the rewards' files if this machine lacks any.

    Returns the folder of the files that are used.
    """
    kept = values.pop("run").get("files") or {}
    if all(map(os.path.exists, kept)):
        return Path(os.path.commonpath([os.path.dirname(path) for path in kept])) if kept else None
    if any(not name.startswith("reward_files/") or ".." in Path(name).parts for name in kept.values()):
        raise InputError(f"{run_folder}: run.files in its config.yaml is damaged. Remove that key.")
    local = run_folder if isinstance(run_folder, Path) else _download(run_folder, list(kept.values()))
    for key in ("rewards", "stages"):
        values[key] = with_paths(values.get(key), lambda path: str(local / kept[path]) if path in kept else path)
    return local / "reward_files"


def _download(run_folder: RemotePath, names: list[str]) -> Path:
    local = Path("~/.cache/ray-grpo/runs", hashlib.sha256(str(run_folder).encode()).hexdigest()[:16]).expanduser()
    try:
        for name in names:
            write_whole(local / name, (run_folder / name).read_bytes())
    except OSError as error:
        raise InputError(f"cannot fetch the rewards' files from {run_folder}: {error}.") from None
    return local
