"""Finding a checkpoint's damage without loading it. An error of the storage is no damage, and is raised."""

import io
import json
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path

from actors.errors import InputError
from actors.runtime.storage import StoragePath, files_in, read_start
from pipeline.run_folder.checkpoint_files import (
    CURSOR,
    MODEL_CONFIGS,
    MOST_BYTES_READ,
    WEIGHTS,
    CursorFile,
    FileRecord,
    first_missing,
    is_training_state,
    step_of,
)

_LONGEST_HEADER = 10**8  # that safetensors reads
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")


def checkpoint_damage(checkpoint: StoragePath) -> str | None:
    """What is wrong with it, as a clause, or None."""
    sizes = files_in(checkpoint)
    try:
        saved = CursorFile.read(checkpoint)
        saved.states()
    except InputError:
        raise
    except (FileNotFoundError, ValueError):
        return f"{CURSOR} is unreadable"
    if saved.step != step_of(checkpoint.name):
        return f"its {CURSOR} is of step {saved.step}"
    if missing := first_missing(sizes):
        return f"it has no {missing}"
    if not saved.files:
        return model_damage(checkpoint) or _first_unreadable(checkpoint, sizes, list(filter(is_training_state, sizes)))
    for name, record in saved.files.items():
        if name not in sizes and name != "README.md":
            return f"it has no {name}"
        if name in sizes and (fault := _change(checkpoint / name, sizes[name], record)):
            return f"{name} {fault}"
    return None


def weights_damage(checkpoint: StoragePath) -> str | None:
    """The same, for all that is needed to use its model, though not to resume from it."""
    records, sizes = recorded_weights(checkpoint), files_in(checkpoint)
    changes = {name: _change(checkpoint / name, sizes[name], r) for name, r in records.items() if name in sizes}
    return next((f"{name} {fault}" for name, fault in changes.items() if fault), None) or model_damage(checkpoint)


def recorded_weights(checkpoint: StoragePath) -> dict[str, FileRecord]:
    """Empty if its cursor is damaged, or has no record of its files."""
    with suppress(FileNotFoundError, ValueError):
        return {name: record for name, record in CursorFile.read(checkpoint).files.items() if WEIGHTS.fullmatch(name)}
    return {}


def model_damage(folder: StoragePath) -> str | None:
    """The same for any folder with a model, by the structure of its files."""
    sizes = files_in(folder)
    weights = [name for name in sizes if WEIGHTS.fullmatch(name)]
    if not weights:
        return "it holds no weights"
    if not any(name in sizes for name in MODEL_CONFIGS):
        return f"it has no {'adapter_' if weights[0].startswith('adapter') else ''}config.json"
    others = [name for name in (*MODEL_CONFIGS, *_TOKENIZER_FILES) if name in sizes]
    if fault := _first_unreadable(folder, sizes, [*weights, *others]):
        return fault
    needed = ["model.safetensors.index.json"] if any("-of-" in name for name in weights) else []
    if needed and needed[0] in sizes:
        needed = list(json.loads((folder / needed[0]).read_bytes()).get("weight_map", {}).values())
    return next((f"it has no {name}" for name in needed if name not in sizes), None)


def _change(file: StoragePath, size: int, record: FileRecord) -> str | None:
    """The user may edit a config or a template, but not weights or the training state."""
    if FileRecord.of(file, size) == record:
        return None if record.crc32 is not None or _is_readable(file, size) else "is unreadable"
    if WEIGHTS.fullmatch(file.name) or is_training_state(file.name):
        return "is cut short" if size < record.size else "is not as it was written"
    return None if _is_readable(file, size) else "is unreadable"


def _first_unreadable(folder: StoragePath, sizes: dict[str, int], names: list[str]) -> str | None:
    return next((f"{name} is unreadable" for name in names if not _is_readable(folder / name, sizes[name])), None)


def _is_readable(file: StoragePath, size: int) -> bool:
    try:
        if file.name.endswith(".safetensors"):
            return size == _size_by_header(file)
        if file.name.endswith((".pt", ".pth")):
            return _is_whole_archive(file, size)
        if file.name.endswith(".json"):
            return isinstance(json.loads(file.read_bytes()), dict)
    except (ValueError, LookupError, TypeError, AttributeError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error):
        return False
    return size > 0


def _size_by_header(file: StoragePath) -> int:
    length = int.from_bytes(read_start(file, 8), "little")
    header = json.loads(read_start(file, 8 + min(length, _LONGEST_HEADER))[8:])
    return 8 + length + max(entry["data_offsets"][1] for name, entry in header.items() if name != "__metadata__")


def _is_whole_archive(file: StoragePath, size: int) -> bool:
    """torch saves zip archives, which end in a list of their parts, each with a checksum."""
    if size <= MOST_BYTES_READ:
        with zipfile.ZipFile(io.BytesIO(file.read_bytes())) as archive:
            return archive.testzip() is None
    return not isinstance(file, Path) or zipfile.is_zipfile(file)  # an object store keeps an object whole
