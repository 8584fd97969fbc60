"""Reading `metrics.jsonl` and `completions/` back from a run folder."""

import functools
import itertools
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from actors.errors import InputError
from actors.masking import masked_values, remember_secrets
from actors.runtime.storage import StoragePath, listing
from pipeline.config import yaml_text
from pipeline.run_folder.checkpoint_files import check_version, step_of
from pipeline.run_folder.evaluated_prompts import PROMPTS_ID

Record = dict[str, Any]


def groups_of(records: Iterable[Record]) -> list[list[Record]]:
    return [list(group) for _, group in itertools.groupby(records, lambda record: record["position"])]


def text_of(value: Any, roles: bool = False) -> str:
    """A prompt or a completion, which is text or a list of messages."""
    if not isinstance(value, list):
        return str(value)
    return "\n".join(
        (f"{message.get('role')}: " if roles else "") + _said(message) if isinstance(message, dict) else str(message)
        for message in value
    )


def _said(message: dict[str, Any]) -> str:
    return "\n".join(str(part) for key, part in message.items() if key != "role" and part)


def scores_of(record: Record) -> dict[str, Any]:
    """Each reward's score. None means that it does not apply."""
    return record["rewards"] | dict.fromkeys(record.get("failures") or (), "failed")


Line = dict[str, Any]

_BATCHES, _EVALUATIONS = 5, 2  # that are shown
_RECORD = {"position": int, "rewards": dict, "prompt": object, "completion": object}


@dataclass(frozen=True)
class Sampled:
    """A file of `completions/`."""

    name: str
    step: int
    records: list[Record]


def read_config(folder: StoragePath) -> dict[str, Any]:
    file = folder / "config.yaml"
    saved = yaml_text.read(file) if file.is_file() else None
    if not (isinstance(saved, dict) and isinstance(saved.get("run"), dict)):
        raise InputError(f"{folder} is no run folder: it has no config.yaml of a run. Give a run's output_dir.")
    check_version(saved["run"], file)
    remember_secrets(saved)  # a folder may hold them in the clear, here and in its other files
    return masked_values(saved)


def read_metrics(file: StoragePath) -> list[Line]:
    return _lines(file, {"step": int})


def evaluations_by_prompts(folder: StoragePath, lines: list[Line]) -> list[list[Line]]:
    """The evaluations in order, in a new list wherever their prompts changed."""

    @functools.cache
    def prompts(step: int) -> list[Any]:
        records = _lines(folder / "completions" / f"eval-{step:06d}.jsonl", _RECORD)
        return [group[0]["prompt"] for group in groups_of(records)]

    def differ(before: Line, after: Line) -> bool:
        if PROMPTS_ID in before and PROMPTS_ID in after:
            return before[PROMPTS_ID] != after[PROMPTS_ID]
        # Not every stored line has an id. Then only its completions can tell, if they were kept.
        old, new = prompts(before["step"]), prompts(after["step"])
        return bool(old and new) and old != new

    found: list[list[Line]] = []
    for line in lines:
        if any(key.startswith("eval/") for key in line):
            if not found or differ(found[-1][-1], line):
                found.append([])
            found[-1].append(line)
    return found


def read_completions(folder: StoragePath) -> list[Sampled]:
    """A few files, from the newest to the oldest and evenly spread."""
    names, chosen = sorted(listing(folder / "completions")), list[str]()
    for kind, most in (("train", _BATCHES), ("eval", _EVALUATIONS)):
        found = sorted((name for name in names if re.fullmatch(rf"{kind}-\d+\.jsonl", name)), key=step_of, reverse=True)
        chosen += dict.fromkeys(found[round(n * (len(found) - 1) / (most - 1))] for n in range(most) if found)
    return [Sampled(name, step_of(name), _lines(folder / "completions" / name, _RECORD)) for name in chosen]


def _lines(file: StoragePath, kinds: dict[str, type]) -> list[Line]:
    """A last line without its end is being written, or was torn by a crash."""
    lines = []
    try:
        texts = file.read_bytes().split(b"\n")[:-1]
    except FileNotFoundError:
        return []
    for number, text in enumerate(texts, 1):
        try:
            if text.strip():
                lines.append(json.loads(text))
                if not all(isinstance(lines[-1][key], kind) for key, kind in kinds.items()):
                    raise TypeError
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{file} line {number} is damaged. Remove that line.") from None
    return lines
