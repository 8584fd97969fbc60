"""What the pipeline reads and writes in a checkpoint. The rest is the learner's."""

import base64
import json
import re
import zlib
from contextlib import suppress
from dataclasses import asdict
from fnmatch import fnmatch
from typing import Any

from pydantic import BaseModel, NonNegativeInt

from actors.errors import InputError, RunError
from actors.runtime.storage import StoragePath, atomic_write, copy_files, files_in
from actors.scoring.states import States
from pipeline.inputs.schedule import TrainingPosition

FORMAT_VERSION = 1
CURSOR = "cursor.json"
MODEL_CONFIGS = ("config.json", "adapter_config.json")
MOST_BYTES_READ = 2**28  # of one file, to check it; a whole model's files would take minutes

WEIGHTS = re.compile(r"(adapter_model|model)(-\d+-of-\d+)?\.safetensors(\.index\.json)?")

_NEEDED = ("*.safetensors", "optimizer.pt", "scheduler.pt", "trainer_state.json")
_TRAINING_STATE = (CURSOR, "trainer_state.json", "optimizer.pt", "scheduler.pt", "scaler.pt", "rng_state*")
_NOT_COMPARED = ("base_model_name_or_path", "dtype", "peft_version", "transformers_version")


class FileRecord(BaseModel):
    size: int
    crc32: int | None = None

    @classmethod
    def of(cls, file: StoragePath, size: int) -> "FileRecord":
        return cls(size=size, crc32=zlib.crc32(file.read_bytes()) if size <= MOST_BYTES_READ else None)


class CursorFile(BaseModel, strict=True):
    step: NonNegativeInt
    version: NonNegativeInt
    position: NonNegativeInt
    reward_states: dict[str, str] = {}
    interim: bool = False  # it was written only because time had passed
    files: dict[str, FileRecord] = {}  # as they were when it was committed

    @classmethod
    def read(cls, checkpoint: StoragePath) -> "CursorFile":
        """Raises ValueError or FileNotFoundError if it is damaged, and InputError if it is of a newer format."""
        saved = json.loads((checkpoint / CURSOR).read_bytes())
        if not isinstance(saved, dict) or type(saved.get("format_version")) is not int:
            raise ValueError("it has no format version")
        check_version(saved, checkpoint / CURSOR)
        return cls.model_validate(saved)

    def states(self) -> States:
        return {name: base64.b64decode(state, validate=True) for name, state in self.reward_states.items()}


def write_cursor(
    checkpoint: StoragePath, cursor: TrainingPosition, reward_states: States, is_interim: bool = False
) -> None:
    sizes = files_in(checkpoint)
    if missing := first_missing(sizes):
        raise RunError(
            f"the learner's {missing} is not in {checkpoint}. Do the driver and the learners see one storage?"
        )
    saved = CursorFile(
        **asdict(cursor),
        reward_states={name: base64.b64encode(state).decode() for name, state in reward_states.items() if state},
        interim=is_interim,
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


def first_missing(sizes: dict[str, int]) -> str | None:
    names = [name for name, size in sizes.items() if size]
    return next((needed for needed in _NEEDED if not any(fnmatch(name, needed) for name in names)), None)


def is_training_state(name: str) -> bool:
    return any(fnmatch(name, pattern) for pattern in _TRAINING_STATE)


def model_files(checkpoint: StoragePath) -> list[str]:
    """Its config comes last, so that half a copy does not load."""
    names = [name for name in files_in(checkpoint, recursive=True) if not is_training_state(name)]
    return sorted(names, key=lambda name: (name in MODEL_CONFIGS, name))


def copy_model(checkpoint: StoragePath, target: StoragePath, names: list[str] | None = None) -> None:
    wanted = set(model_files(checkpoint) if names is None else names)
    copy_files(checkpoint, target, wanted - set(MODEL_CONFIGS))
    copy_files(checkpoint, target, wanted & set(MODEL_CONFIGS))


def own_model_files(folder: StoragePath, newer: StoragePath) -> list[str]:
    """Those in `folder` that the run wrote, as a newer checkpoint shows. The user has added or edited the others.

    From one step to another, a run changes nothing but the weights, which it may also cut into other shards.
    """
    present, new = files_in(folder), model_files(newer)
    kinds = {found[1] for name in new if (found := WEIGHTS.fullmatch(name))}
    own = [name for name in present if (found := WEIGHTS.fullmatch(name)) and found[1] in kinds]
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
    """peft writes its sets in any order."""
    values = {key: value for key, value in json.loads(config).items() if key not in _NOT_COMPARED}
    return {key: sorted(value, key=str) if isinstance(value, list) else value for key, value in values.items()}


def step_of(name: str) -> int:
    return int(re.findall(r"\d+", name)[-1])


def check_version(saved: dict[str, Any], file: StoragePath) -> None:
    if saved.get("format_version") != FORMAT_VERSION:
        raise InputError(
            f"{file} has format version {saved.get('format_version')}, and this release reads {FORMAT_VERSION}. "
            "Upgrade ray-grpo, or choose another output_dir."
        )
