"""The run folder's copies of its inputs: the rewards' files, and a starting model that was uploaded with a Ray job.

Ray deletes a job's folder after the job. Without the copy, an adapter would lose its base model.
"""

import hashlib
import json
import os
import re
import stat
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from actors.model.loading import ModelSource
from actors.runtime.storage import StoragePath, atomic_write, copy_files, files_in
from pipeline.config.ray_job import in_working_copy
from pipeline.inputs.reward_files import Copies, copy_names, holds_secret

_MODEL_FILE = re.compile(
    r".*\.(safetensors|bin|index\.json|jinja|model|tiktoken)|(vocab|merges)\.txt|(\w*processor|tokenizer|generation"
    r"|adapter)_config\.json|(config|tokenizer|tekken|vocab|added_tokens|special_tokens_map|chat_template)\.json"
)

ModelCopies = Mapping[str, str]  # from a model's path in the job to the name of its copy in the run folder


def copies_needed(source: ModelSource) -> ModelCopies:
    """Return the models to copy. Each copy is named after its contents, so none is ever overwritten."""
    copies = {}
    for name in (source.base, source.adapter):
        if name and os.path.isdir(name) and in_working_copy(os.path.abspath(name)) is not None:
            digest = files_digest(Path(name, file) for file in sorted(_model_files(Path(name))))
            copies[os.path.abspath(name)] = f"starting_models/{digest[:12]}"
    return copies


def write_model_copies(copies: ModelCopies, run_folder: StoragePath) -> None:
    for original, name in copies.items():
        sizes, copied = _model_files(Path(original)), files_in(run_folder / name)
        copy_files(Path(original), run_folder / name, [file for file in sizes if copied.get(file) != sizes[file]])
        repoint_adapter(run_folder / name, copies, run_folder)


def repoint_adapter(adapter: StoragePath, copies: ModelCopies, run_folder: StoragePath) -> None:
    """Make an adapter name the copy of its base model, instead of a path that vanishes with the job."""
    file, card = adapter / "adapter_config.json", adapter / "README.md"
    if not copies or not file.is_file():
        return
    config = json.loads(file.read_bytes())
    base = os.path.abspath(config["base_model_name_or_path"])
    if base not in copies:
        return
    # peft cannot load a URI, so an adapter in an object store names the base by its path in the user's own folder.
    new_base = str(run_folder / copies[base]) if isinstance(run_folder, Path) else f".{in_working_copy(base)}"
    atomic_write(file, json.dumps(config | {"base_model_name_or_path": new_base}, indent=2).encode())
    if config["base_model_name_or_path"] == base and card.is_file():
        atomic_write(card, card.read_bytes().replace(base.encode(), new_base.encode()))


def write_reward_copies(run_folder: StoragePath, copies: Copies, old_names: list[str], in_use: list[str]) -> None:
    """Write the copies and delete outdated ones. A run that resumes from its own copies lists them in `in_use`."""
    for path, (name, data) in copies.items():
        atomic_write(run_folder / name, data, _mode(Path(path)))
    for name in set(old_names) - {name for name, _ in copies.values()}:
        if str(run_folder / name) not in in_use:
            (run_folder / name).unlink(missing_ok=True)


def reward_archive(step: int) -> str:
    """Return the folder that keeps the reward files that were used up to this step, once one has been edited."""
    return f"reward_files/until-step-{step}"


def archive_reward_copies(run_folder: StoragePath, saved: dict[str, Any], step: int) -> None:
    """Keep the files from before an edit. A second edit at the same step leaves the archive as it is."""
    for name in copy_names(saved):
        target = run_folder / reward_archive(step) / name.removeprefix("reward_files/")
        with suppress(FileNotFoundError):
            data = (run_folder / name).read_bytes()
            if not target.exists() and not holds_secret(name, data):
                atomic_write(target, data, _mode(run_folder / name))


def files_digest(paths: Iterable[Path]) -> str:
    """Hash the contents of these files, in this order. The result is stored, so its definition must not change."""
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def _model_files(folder: Path) -> dict[str, int]:
    """Return the sizes of the model's own files. Its folder may be the job's top folder, with secrets in it."""
    return {
        name: size
        for name, size in files_in(folder).items()
        if _MODEL_FILE.fullmatch(name)
        or (name.endswith(".py") and not holds_secret(name, (folder / name).read_bytes()))
    }


def _mode(file: StoragePath) -> int:
    """Return the permissions for a copy: those of a local original, or else the owner's only."""
    return stat.S_IMODE(file.stat().st_mode) if isinstance(file, Path) and os.path.isfile(file) else 0o600
