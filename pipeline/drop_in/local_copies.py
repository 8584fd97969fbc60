"""Folders on this machine that stand for those in an object store, since transformers and peft read only a disk."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import cached_assets_path

from actors.runtime.scratch import scratch_folder
from actors.runtime.storage import StoragePath, atomic_write, copy_files, files_in
from pipeline.run_folder.checkpoint_files import copy_model

STARTING_MODELS = "starting_models"  # This folder never moves, because adapters name their base by its path.


@contextmanager
def downloaded(model: StoragePath) -> Iterator[Path]:
    if isinstance(model, Path):
        yield model
        return
    with scratch_folder() as folder:
        copy_model(model, folder)
        yield folder


@contextmanager
def to_upload(target: StoragePath) -> Iterator[Path]:
    """Yields a folder in which to write a model."""
    if isinstance(target, Path):
        yield target
        return
    with scratch_folder() as folder:
        yield folder
        copy_model(folder, target)


def local_folder(output_dir: StoragePath) -> Path:
    """Returns the lasting folder that holds `starting_models/` for the workers."""
    if isinstance(output_dir, Path):
        return output_dir
    return cached_assets_path("ray-grpo", "runs", hashlib.sha256(str(output_dir).encode()).hexdigest()[:16])


def upload_starting_models(output_dir: StoragePath) -> None:
    if not isinstance(output_dir, Path):
        _copy_missing(local_folder(output_dir) / STARTING_MODELS, output_dir / STARTING_MODELS)


def restored(model: str, run: StoragePath) -> str:
    """Returns where a stored run's model is on this machine. A starting model is downloaded, and so is its base."""
    name = Path(model)
    if isinstance(run, Path) or name.parent.name != STARTING_MODELS:
        return model
    folder = local_folder(run) / STARTING_MODELS / name.name
    _copy_missing(run / STARTING_MODELS / name.name, folder)
    if (file := folder / "adapter_config.json").is_file():
        config = json.loads(file.read_bytes())
        if (base := restored(config["base_model_name_or_path"], run)) != config["base_model_name_or_path"]:
            atomic_write(file, json.dumps(config | {"base_model_name_or_path": base}, indent=2).encode())
    return str(folder) if folder.exists() else model


def _copy_missing(source: StoragePath, target: StoragePath) -> None:
    """The models are named by their contents, so a file of the right size is the right file."""
    present, wanted = files_in(target, recursive=True), files_in(source, recursive=True)
    copy_files(source, target, [name for name, size in wanted.items() if present.get(name) != size])
