"""A starting model that came with a job. Ray deletes the job's folder, so the run folder keeps a copy."""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path

from actors.model.loading import ModelSource
from actors.runtime.storage import StoragePath, atomic_write, copy_files, files_in
from pipeline.config.ray_job import in_working_copy
from pipeline.inputs.source_secrets import holds_secret

_FOLDER = "starting_models"
_OF_A_MODEL = re.compile(
    r".*\.(safetensors|bin|index\.json|jinja|model|tiktoken)|(vocab|merges)\.txt|(\w*processor|tokenizer|generation"
    r"|adapter)_config\.json|(config|tokenizer|tekken|vocab|added_tokens|special_tokens_map|chat_template)\.json"
)

ModelCopies = Mapping[str, str]  # each copy's name in the run folder, by the path that the model has in the job


def copies_needed(source: ModelSource) -> ModelCopies:
    """A copy is named after its contents, so none is ever overwritten."""
    folders = [os.path.abspath(name) for name in (source.base, source.adapter) if name and os.path.isdir(name)]
    return {folder: f"{_FOLDER}/{_digest(Path(folder))}" for folder in folders if in_working_copy(folder) is not None}


def keep_copies(copies: ModelCopies, run_folder: StoragePath) -> None:
    for original, name in copies.items():
        sizes, copied = _model_files(Path(original)), files_in(run_folder / name)
        copy_files(Path(original), run_folder / name, [file for file in sizes if copied.get(file) != sizes[file]])
        name_lasting_base(run_folder / name, copies, run_folder)


def name_lasting_base(adapter: StoragePath, copies: ModelCopies, run_folder: StoragePath) -> None:
    """peft loads no URI, so an adapter that is kept at one names its base as the user's own folder has it."""
    if not copies or not (file := adapter / "adapter_config.json").is_file():
        return
    config = json.loads(file.read_bytes())
    if (base := os.path.abspath(named := config["base_model_name_or_path"])) not in copies:
        return
    lasting = str(run_folder / copies[base]) if isinstance(run_folder, Path) else f".{in_working_copy(base)}"
    atomic_write(file, json.dumps(config | {"base_model_name_or_path": lasting}, indent=2).encode())
    if named == base and (card := adapter / "README.md").is_file():
        atomic_write(card, card.read_bytes().replace(base.encode(), lasting.encode()))


def _model_files(folder: Path) -> dict[str, int]:
    """The model's folder may be the job's own, with the user's keys in it."""
    return {
        name: size
        for name, size in files_in(folder).items()
        if _OF_A_MODEL.fullmatch(name)
        or (name.endswith(".py") and not holds_secret(name, (folder / name).read_bytes()))
    }


def _digest(folder: Path) -> str:
    digest = hashlib.sha256()
    for name in sorted(_model_files(folder)):
        with (folder / name).open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:12]
