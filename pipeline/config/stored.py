"""A run folder's own `config.yaml`, used again, perhaps on another machine."""

import hashlib
import logging
import os
from pathlib import Path
from typing import Any

from actors.errors import InputError
from actors.runtime.storage import RemotePath, StoragePath, copy_files, files_in
from actors.scoring.config import with_paths
from pipeline.config.ray_job import in_working_copy

log = logging.getLogger("grpo")


def adopt(values: dict[str, Any], run_folder: StoragePath) -> Path | None:
    """Drop the run's record of itself, and find the model and the rewards' files that are gone from their place.

    Returns the folder of the rewards' files that are used.
    """
    record = values.pop("run")
    if "digests" not in record:
        _unset_old_defaults(values)
    for key in ("labels", "accelerator_type", "timeout_s"):  # they described a coordinator outside the driver
        (values.get("coordinator") or {}).pop(key, None)
    model, models = values.get("model"), record.get("model_copies") or {}
    if isinstance(model, str) and model in models and not os.path.exists(model):
        name = _inside(run_folder, models[model])
        values["model"] = str(_here(run_folder, [f"{name}/{file}" for file in files_in(run_folder / name)]) / name)

    kept, left_out = record.get("files") or {}, record.get("files_left_out") or []
    code = [*kept, *(path for path in left_out if path.endswith(".py"))]
    if not code:
        return None
    for place in (str, _in_users_folder, lambda path: _beside(path, values.get("output_dir"), run_folder)):
        if all(os.path.exists(place(path)) for path in code):
            _move(values, {path: place(path) for path in [*kept, *left_out]})
            return Path(os.path.commonpath([os.path.dirname(place(path)) for path in code]))

    local = _here(run_folder, [_inside(run_folder, name) for name in kept.values()])
    _move(values, {path: str(local / name) for path, name in kept.items()})
    if missing := [name for name in map(os.path.basename, left_out) if not os.path.exists(name)]:
        log.warning(
            "The rewards' files are gone from their place, and the run folder has no copy of data or of what holds a "
            "secret: %s. To use the rewards, run the command in the folder that has their files.",
            ", ".join(missing),
        )
    return local / "reward_files"


def _unset_old_defaults(values: dict[str, Any]) -> None:
    """A folder without digests stored these for a user who had set nothing. Today they would be a choice."""
    if isinstance(trl := values.get("trl"), dict) and trl.get("log_completions"):
        del trl["log_completions"]
    for level in (values, *(values.get("stages") or ())):
        for reward in level.get("rewards") or ():
            if isinstance(reward, dict) and reward.get("stateful") is False:
                del reward["stateful"]


def _in_users_folder(path: str) -> str:
    """The working folder stands for the one that a job was submitted from."""
    return path if (rest := in_working_copy(path)) is None else f"{Path.cwd()}{rest}"


def _beside(path: str, old_folder: str | None, run_folder: StoragePath) -> str:
    """Where a file is if it has moved together with the run folder."""
    if not old_folder or not isinstance(run_folder, Path):
        return path
    return os.path.normpath(run_folder / os.path.relpath(path, old_folder))


def _move(values: dict[str, Any], places: dict[str, str]) -> None:
    for key in ("rewards", "stages"):
        values[key] = with_paths(values.get(key), lambda path: places.get(path, path))


def _inside(run_folder: StoragePath, name: str) -> str:
    if not name.startswith(("reward_files/", "starting_models/")) or ".." in Path(name).parts:
        raise InputError(f"{run_folder}: the run section of its config.yaml names a copy outside it. Remove {name}.")
    return name


def _here(run_folder: StoragePath, names: list[str]) -> Path:
    """A folder on this machine with these files of the run folder."""
    if not isinstance(run_folder, RemotePath):
        return run_folder
    local = Path("~/.cache/ray-grpo/runs", hashlib.sha256(str(run_folder).encode()).hexdigest()[:16]).expanduser()
    try:
        local.mkdir(mode=0o700, parents=True, exist_ok=True)
        copy_files(run_folder, local, names)
    except OSError as error:
        raise InputError(f"cannot fetch the run's copies of its files from {run_folder}: {error}.") from None
    return local
