"""What the pipeline reads and writes in a checkpoint. The rest is the learner's."""

import base64
import json
import re
from dataclasses import asdict
from fnmatch import fnmatch
from typing import Any

from actors.errors import InputError, RunError
from actors.scoring.states import States
from actors.storage import Place, copy_files, listing, write_whole
from pipeline.schedule import Cursor

FORMAT_VERSION = 1
CURSOR = "cursor.json"

_NEEDED = ("*.safetensors", "optimizer.pt", "scheduler.pt", "trainer_state.json")
_TRAINING_STATE = (CURSOR, "trainer_state.json", "optimizer.pt", "scheduler.pt", "scaler.pt", "rng_state*")


def write_cursor(checkpoint: Place, cursor: Cursor, reward_states: States) -> None:
    if missing := _missing(checkpoint):
        raise RunError(
            f"the learner's {missing} is not in {checkpoint}. Do the driver and the learners see one storage?"
        )
    record: dict[str, Any] = {"format_version": FORMAT_VERSION, **asdict(cursor)}
    if states := {name: base64.b64encode(state).decode() for name, state in reward_states.items() if state}:
        record["reward_states"] = states
    write_whole(checkpoint / CURSOR, json.dumps(record).encode())


def read_cursor(checkpoint: Place) -> tuple[Cursor, States]:
    fix = "Remove that folder to resume from the checkpoint before."
    if missing := _missing(checkpoint):
        raise InputError(f"{checkpoint} is damaged: it has no {missing}. {fix}")
    try:
        saved = json.loads((checkpoint / CURSOR).read_bytes())
        check_version(saved, checkpoint / CURSOR)
        states = {name: base64.b64decode(state) for name, state in saved.get("reward_states", {}).items()}
        return Cursor(saved["step"], saved["version"], saved["position"]), states
    except InputError:
        raise
    except (FileNotFoundError, ValueError, KeyError):
        raise InputError(f"{checkpoint} is damaged: {CURSOR} is unreadable. {fix}") from None


def _missing(checkpoint: Place) -> str | None:
    names = [name for name, size in listing(checkpoint).items() if size]
    return next((needed for needed in _NEEDED if not any(fnmatch(name, needed) for name in names)), None)


def copy_model(checkpoint: Place, target: Place) -> None:
    """Its config goes last, so that half a copy does not load."""
    names = [name for name, size in listing(checkpoint, recursive=True).items() if size is not None]
    names = [name for name in names if not any(fnmatch(name, pattern) for pattern in _TRAINING_STATE)]
    last = {"config.json", "adapter_config.json"}
    copy_files(checkpoint, target, set(names) - last)
    copy_files(checkpoint, target, set(names) & last)


def step_of(name: str) -> int:
    return int(re.findall(r"\d+", name)[-1])


def check_version(saved: dict[str, Any], file: Place) -> None:
    if saved.get("format_version") != FORMAT_VERSION:
        raise InputError(
            f"{file} has format version {saved.get('format_version')}, and this release reads {FORMAT_VERSION}. "
            "Upgrade ray-grpo, or choose another output_dir."
        )
