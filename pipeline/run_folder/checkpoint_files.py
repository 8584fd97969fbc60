"""The files of a checkpoint, and how to find damage to them without loading the model.

The learners write the model and the training state. The driver then adds `cursor.json`, which commits the checkpoint.
Each `*_damage` check returns a clause that says what is wrong, or None. A storage error is not damage, so it is raised.
"""

import base64
import fnmatch
import io
import json
import re
import zipfile
import zlib
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pydantic import BaseModel, NonNegativeInt

from actors.errors import InputError, RunError
from actors.runtime.storage import StoragePath, atomic_write, copy_files, files_in, read_start
from actors.scoring.states import States
from pipeline.inputs.schedule import TrainingPosition

FORMAT_VERSION = 1
CURSOR = "cursor.json"
MODEL_CONFIGS = ("config.json", "adapter_config.json")
_MAX_CHECKSUM_BYTES = 2**28  # a larger file gets no checksum, because reading a whole model would take minutes

WEIGHTS = re.compile(r"(adapter_model|model)(-\d+-of-\d+)?\.safetensors(\.index\.json)?")

_NEEDED = ("*.safetensors", "scheduler.pt", "trainer_state.json")
_OPTIMISER = ("optimizer.pt", "optimizer-*-of-*.pt")
_TRAINING_STATE = (
    *(CURSOR, "trainer_state.json", *_OPTIMISER, "scheduler.pt", "scaler.pt", "rng_state*"),
    *("reference.pt", "reference-*-of-*.pt", "entropy_ctrl_state.json"),
)
_SHARD = re.compile(r"(model|optimizer|reference)-\d{5}-of-(\d{5})\.(safetensors|pt)")
_LONGEST_HEADER = 10**8  # the limit of safetensors
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")
_NOT_COMPARED = ("base_model_name_or_path", "dtype", "peft_version", "transformers_version")


class FileRecord(BaseModel):
    """The size and checksum that a file had when its checkpoint was committed."""

    size: int
    crc32: int | None = None

    @classmethod
    def of(cls, file: StoragePath, size: int) -> "FileRecord":
        return cls(size=size, crc32=zlib.crc32(file.read_bytes()) if _is_small(file.name, size) else None)

    def matches(self, file: StoragePath, size: int) -> bool:
        return size == self.size and (self.crc32 is None or zlib.crc32(file.read_bytes()) == self.crc32)


def _is_small(name: str, size: int) -> bool:
    """Whether a file can be read whole. A shard is judged by the size of all the shards of its kind."""
    shard = _SHARD.fullmatch(name)
    return size * (int(shard[2]) if shard else 1) <= _MAX_CHECKSUM_BYTES


class CursorFile(BaseModel, strict=True):
    """The contents of `cursor.json`."""

    step: NonNegativeInt
    version: NonNegativeInt
    position: NonNegativeInt
    reward_states: dict[str, str] = {}
    interim: bool = False  # nobody asked for the checkpoint, and it is kept only until the next one
    files: dict[str, FileRecord] = {}

    @classmethod
    def read(cls, checkpoint: StoragePath) -> "CursorFile":
        """Read the file. Damage raises ValueError or FileNotFoundError, and a newer format raises InputError."""
        saved = json.loads((checkpoint / CURSOR).read_bytes())
        if not isinstance(saved, dict) or type(saved.get("format_version")) is not int:
            raise ValueError("it has no format version")
        check_version(saved["format_version"], checkpoint / CURSOR)
        return cls.model_validate(saved)

    def states(self) -> States:
        return {name: base64.b64decode(state, validate=True) for name, state in self.reward_states.items()}


def write_cursor(checkpoint: StoragePath, cursor: TrainingPosition, states: States, interim: bool = False) -> None:
    sizes = files_in(checkpoint)
    missing = _first_missing(sizes)
    if missing:
        raise RunError(
            f"the learner's {missing} is not in {checkpoint}. Do the driver and the learners see the same storage?"
        )
    saved = CursorFile(
        **asdict(cursor),
        reward_states={name: base64.b64encode(state).decode() for name, state in states.items() if state},
        interim=interim,
        files={name: FileRecord.of(checkpoint / name, size) for name, size in sorted(sizes.items()) if name != CURSOR},
    )
    record = {"format_version": FORMAT_VERSION, **saved.model_dump(exclude_defaults=True)}
    atomic_write(checkpoint / CURSOR, json.dumps(record).encode())


def read_cursor(checkpoint: StoragePath) -> tuple[TrainingPosition, States]:
    try:
        saved = CursorFile.read(checkpoint)
        return TrainingPosition(saved.step, saved.version, saved.position), saved.states()
    except InputError:
        raise
    except (FileNotFoundError, ValueError):
        raise InputError(f"{checkpoint} is damaged: {CURSOR} is unreadable. Use another checkpoint.") from None


def is_interim(checkpoint: StoragePath) -> bool:
    with suppress(FileNotFoundError, ValueError):
        return CursorFile.read(checkpoint).interim
    return False


def _first_missing(sizes: dict[str, int]) -> str | None:
    names = [name for name, size in sizes.items() if size]
    kinds = sorted({shard.groups() for shard in map(_SHARD.fullmatch, names) if shard})
    needed = [f"{stem}-{n:05d}-of-{count}.{suffix}" for stem, count, suffix in kinds for n in range(1, int(count) + 1)]
    if not any(stem == "optimizer" for stem, _, _ in kinds):
        needed.append("optimizer.pt")
    return next((name for name in (*_NEEDED, *needed) if not fnmatch.filter(names, name)), None)


def is_training_state(name: str) -> bool:
    return any(fnmatch.fnmatch(name, pattern) for pattern in _TRAINING_STATE)


def model_files(checkpoint: StoragePath) -> list[str]:
    """Return the names of a checkpoint's files without the training state."""
    return sorted(name for name in files_in(checkpoint, recursive=True) if not is_training_state(name))


def copy_model(checkpoint: StoragePath, target: StoragePath, names: list[str] | None = None) -> None:
    """Copy the model's files. Its config goes last, so that half a copy does not load."""
    wanted = set(model_files(checkpoint) if names is None else names)
    copy_files(checkpoint, target, wanted - set(MODEL_CONFIGS))
    copy_files(checkpoint, target, wanted & set(MODEL_CONFIGS))


def own_model_files(folder: StoragePath, newer: StoragePath) -> list[str]:
    """Return the files in `folder` that the run wrote, as opposed to those that the user added or edited.

    They are found by comparison with a newer checkpoint: between steps, only the weights and their shards change.
    """
    present, new = files_in(folder), model_files(newer)
    kinds = {match[1] for match in map(WEIGHTS.fullmatch, new) if match}  # "model" or "adapter_model"
    own = [match[0] for match in map(WEIGHTS.fullmatch, present) if match and match[1] in kinds]
    for name in new:
        is_there = name in present or ("/" in name and (folder / name).is_file())
        if is_there and name not in own and (name.endswith(".safetensors") or _alike(folder / name, newer / name)):
            own.append(name)
    return own


def _alike(one: StoragePath, other: StoragePath) -> bool:
    contents = [one.read_bytes(), other.read_bytes()]
    if contents[0] != contents[1] and one.name in (*MODEL_CONFIGS, "generation_config.json"):
        with suppress(ValueError, AttributeError):
            return _settings(contents[0]) == _settings(contents[1])
    return contents[0] == contents[1]


def _settings(config: bytes) -> dict[str, Any]:
    """Parse a model's config for comparison. Lists are sorted, because peft writes its sets in any order."""
    values = {key: value for key, value in json.loads(config).items() if key not in _NOT_COMPARED}
    return {key: sorted(value, key=str) if isinstance(value, list) else value for key, value in values.items()}


def step_of(name: str) -> int:
    return int(re.findall(r"\d+", name)[-1])


def check_version(version: Any, file: StoragePath, readable: int = FORMAT_VERSION) -> None:
    if version != readable:
        raise InputError(
            f"{file} has format version {version}, and this release reads {readable}. "
            "Upgrade ray-grpo, or choose another output_dir."
        )


def checkpoint_damage(checkpoint: StoragePath) -> str | None:
    """Check everything that is needed to resume from the checkpoint."""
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
    missing = _first_missing(sizes)
    if missing:
        return f"it has no {missing}"
    if not saved.files:  # release 0.1.0 recorded no checksums
        return model_damage(checkpoint) or _first_unreadable(checkpoint, sizes, list(filter(is_training_state, sizes)))
    for name in saved.files:
        if name not in sizes and name != "README.md":
            return f"it has no {name}"
    return _first_changed(checkpoint, sizes, saved.files)


def weights_damage(checkpoint: StoragePath) -> str | None:
    """Check only what is needed to use the checkpoint's model."""
    return _first_changed(checkpoint, files_in(checkpoint), _recorded_weights(checkpoint)) or model_damage(checkpoint)


def has_recorded_weights(model: StoragePath, checkpoint: StoragePath) -> bool:
    """Whether a model's weights match all that the checkpoint's cursor recorded of its own."""
    sizes = files_in(model)
    records = _recorded_weights(checkpoint).items()
    return all(name in sizes and record.matches(model / name, sizes[name]) for name, record in records)


def _recorded_weights(checkpoint: StoragePath) -> dict[str, FileRecord]:
    """Return the cursor's records of the weight files. There are none if the cursor is damaged or lists no files."""
    with suppress(FileNotFoundError, ValueError):
        return {name: record for name, record in CursorFile.read(checkpoint).files.items() if WEIGHTS.fullmatch(name)}
    return {}


def model_damage(folder: StoragePath) -> str | None:
    """Check any folder that holds a model, by the structure of its files alone."""
    sizes = files_in(folder)
    weights = [name for name in sizes if WEIGHTS.fullmatch(name)]
    if not weights:
        return "it holds no weights"
    if not any(name in sizes for name in MODEL_CONFIGS):
        return f"it has no {'adapter_' if weights[0].startswith('adapter') else ''}config.json"
    others = [name for name in (*MODEL_CONFIGS, *_TOKENIZER_FILES) if name in sizes]
    fault = _first_unreadable(folder, sizes, [*weights, *others])
    if fault:
        return fault
    needed = ["model.safetensors.index.json"] if any("-of-" in name for name in weights) else []
    if needed and needed[0] in sizes:
        needed = list(json.loads((folder / needed[0]).read_bytes()).get("weight_map", {}).values())
    return next((f"it has no {name}" for name in needed if name not in sizes), None)


def _first_changed(folder: StoragePath, sizes: dict[str, int], records: dict[str, FileRecord]) -> str | None:
    """Compare the files with their records. The user may edit a config, but not the weights or the training state."""
    for name, record in records.items():
        if name not in sizes:
            continue
        is_unchanged = record.matches(folder / name, sizes[name])
        if not is_unchanged and (WEIGHTS.fullmatch(name) or is_training_state(name)):
            return f"{name} is cut short" if sizes[name] < record.size else f"{name} is not as it was written"
        if not (is_unchanged and record.crc32 is not None) and not _is_readable(folder / name, sizes[name]):
            return f"{name} is unreadable"
    return None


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
    """Check a file that torch saved. It is a zip archive, which ends in a list of its parts with their checksums."""
    if _is_small(file.name, size):
        with zipfile.ZipFile(io.BytesIO(file.read_bytes())) as archive:
            return archive.testzip() is None
    return not isinstance(file, Path) or zipfile.is_zipfile(file)  # an object store keeps an object whole
