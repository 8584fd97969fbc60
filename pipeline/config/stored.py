"""Makes a run folder's own `config.yaml` usable again, even on another machine."""

import hashlib
import logging
import os
from pathlib import Path
from typing import Any

from actors.errors import InputError
from actors.runtime.storage import RemotePath, StoragePath, copy_files, files_in
from actors.scoring.config import with_paths
from pipeline.config.ray_job import in_working_folder

log = logging.getLogger("grpo")


def reopen_stored_config(values: dict[str, Any], run_folder: StoragePath) -> Path | None:
    """Drop the `run` section, and point to the run's copies of the model and reward files if the originals are gone.

    Returns the folder of the reward files that will be used.
    """
    record = values.pop("run")
    if "digests" not in record:
        _unset_old_defaults(values)
    model = values.get("model")
    models = record.get("model_copies") or {}
    if isinstance(model, str) and model in models and not os.path.exists(model):
        name = _validated_copy_name(run_folder, models[model])
        files = [f"{name}/{file}" for file in files_in(run_folder / name)]
        values["model"] = str(_local_copy(run_folder, files) / name)

    kept = record.get("files") or {}
    left_out = record.get("files_left_out") or []
    code = [*kept, *(path for path in left_out if path.endswith(".py"))]
    if not code:
        return None
    # The originals may be where they were, in the working folder, or beside a run folder that has moved.
    for place in (str, in_working_folder, lambda path: _moved_with_run(path, values.get("output_dir"), run_folder)):
        if all(os.path.exists(place(path)) for path in code):
            _replace_paths(values, {path: place(path) for path in [*kept, *left_out]})
            return Path(os.path.commonpath([os.path.dirname(place(path)) for path in code]))

    local = _local_copy(run_folder, [_validated_copy_name(run_folder, name) for name in kept.values()])
    _replace_paths(values, {path: str(local / name) for path, name in kept.items()})
    missing = [name for name in map(os.path.basename, left_out) if not os.path.exists(name)]
    if missing:
        log.warning(
            "The rewards' files are gone from their place, and the run folder has no copy of data or of what holds a "
            "secret: %s. To use the rewards, run the command in the folder that has their files.",
            ", ".join(missing),
        )
    return local / "reward_files"


def _unset_old_defaults(values: dict[str, Any]) -> None:
    """Remove the values that release 0.1.0 stored as defaults, which would now read as the user's choice."""
    if isinstance(values.get("trl"), dict) and values["trl"].get("log_completions"):
        del values["trl"]["log_completions"]
    for level in (values, *(values.get("stages") or ())):
        for reward in level.get("rewards") or ():
            if isinstance(reward, dict) and reward.get("stateful") is False:
                del reward["stateful"]


def _moved_with_run(path: str, old_folder: str | None, run_folder: StoragePath) -> str:
    """Return where a file would be if it had moved together with the run folder."""
    if not old_folder or not isinstance(run_folder, Path):
        return path
    return os.path.normpath(run_folder / os.path.relpath(path, old_folder))


def _replace_paths(values: dict[str, Any], places: dict[str, str]) -> None:
    for key in values.keys() & {"rewards", "stages", "tools", "environment"}:
        values[key] = with_paths(values[key], lambda path: places.get(path, path))


def _validated_copy_name(run_folder: StoragePath, name: str) -> str:
    if not name.startswith(("reward_files/", "starting_models/")) or ".." in Path(name).parts:
        raise InputError(f"{run_folder}: the run section of its config.yaml names a copy outside it. Remove {name}.")
    return name


def _local_copy(run_folder: StoragePath, names: list[str]) -> Path:
    """Return a folder on this machine that has these files of the run folder."""
    if not isinstance(run_folder, RemotePath):
        return run_folder
    local = Path("~/.cache/ray-grpo/runs", hashlib.sha256(str(run_folder).encode()).hexdigest()[:16]).expanduser()
    try:
        local.mkdir(mode=0o700, parents=True, exist_ok=True)
        copy_files(run_folder, local, names)
    except OSError as error:
        raise InputError(f"cannot fetch the run's copies of its files from {run_folder}: {error}.") from None
    return local
