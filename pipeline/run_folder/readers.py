"""Reading a run folder's config, metrics, completions and warnings, even while the run is writing them."""

import itertools
import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from actors.errors import InputError
from actors.masking import masked
from actors.runtime.storage import StoragePath
from actors.scoring.calls import REASON
from pipeline.config import yaml_text
from pipeline.run_folder.checkpoint_files import check_version

MetricsLine = dict[str, Any]  # one step in metrics.jsonl
CompletionRecord = dict[str, Any]  # one line of a file in completions/

# What an evaluation's line in metrics.jsonl records about the prompts that were evaluated.
PROMPTS_ID = "eval/prompts_id"
SAMPLE_SIZE = "eval/sample_size"  # only where a sweep has evaluated some of the prompts
ON_TRAINING_PROMPTS = "eval/on_training_prompts"
NOTHING_HELD_OUT = (
    "Every row of the evaluation data is a training row too, so these figures are on training prompts, and say "
    "nothing of new ones."
)


@dataclass(frozen=True)
class WarningEntry:
    """One line of `warnings.jsonl`."""

    step: int
    level: str  # "warning", or "error" for the error that ended the run
    text: str


def read_config(folder: StoragePath) -> dict[str, Any] | None:
    """Return the `config.yaml` that a run wrote, or None. A user's own config differs in having no `run` section."""
    file = folder / "config.yaml"
    saved = yaml_text.read(file) if file.is_file() else None
    if not (isinstance(saved, dict) and isinstance(saved.get("run"), dict)):
        return None
    check_version(saved["run"].get("format_version"), file)
    return saved


def require_config(folder: StoragePath) -> dict[str, Any]:
    """Return the `config.yaml` that a run wrote, and refuse a folder that has none."""
    saved = read_config(folder)
    if saved is None:
        raise InputError(f"{folder} is no run folder. Give the output_dir that grpo train printed.")
    return saved


def read_metrics(file: StoragePath) -> list[MetricsLine]:
    return read_lines(file, step=int)


def read_completions(folder: StoragePath, kind: str, step: int) -> list[CompletionRecord]:
    """Return the completions of one step. `kind` is "train" or "eval"."""
    file = folder / f"completions/{kind}-{step:06d}.jsonl"
    return read_lines(file, position=int, rewards=dict, prompt=object, completion=object)


def read_lines(file: StoragePath, **field_types: type) -> list[dict[str, Any]]:
    """Parse a JSON Lines file whose lines must have these fields. A missing file has no lines."""
    try:
        texts = file.read_bytes().split(b"\n")[:-1]  # an unfinished last line is being written, or was torn by a crash
    except FileNotFoundError:
        return []
    lines = []
    for number, text in enumerate(texts, 1):
        if not text.strip():
            continue
        try:
            line = json.loads(text)
            if not all(isinstance(line[name], kind) for name, kind in field_types.items()):
                raise TypeError
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{file} line {number} is damaged. Remove that line.") from None
        lines.append(line)
    return lines


def read_warnings(folder: StoragePath) -> list[WarningEntry]:
    entries = []
    with suppress(FileNotFoundError):
        for line in (folder / "warnings.jsonl").read_bytes().splitlines():
            with suppress(ValueError, KeyError, TypeError):  # a damaged warning is no reason to refuse a run
                values = json.loads(line)
                entries.append(WarningEntry(int(values["step"]), str(values["level"]), masked(str(values["text"]))))
    return entries


def evaluation_label(line: MetricsLine) -> str:
    return "on training prompts" if line.get(ON_TRAINING_PROMPTS) else "held out"


def groups_of(records: Iterable[CompletionRecord]) -> list[list[CompletionRecord]]:
    return [list(group) for _, group in itertools.groupby(records, lambda record: record["position"])]


def scores_of(record: CompletionRecord) -> dict[str, Any]:
    """Return each reward's score: a number, "failed", or None where the reward does not apply."""
    return record["rewards"] | dict.fromkeys(record.get("failures") or (), "failed")


def reasons_of(record: CompletionRecord) -> dict[str, str]:
    """Return the judges' reasons, by the names of their rewards."""
    extra = record.get("extra") or {}
    return {name: extra[key] for name in record["rewards"] if (key := REASON.format(name)) in extra}


def text_of(value: Any, roles: bool = False) -> str:
    """Flatten a prompt or a completion, which is either text or a list of messages."""
    if not isinstance(value, list):
        return str(value)
    return "\n".join(_message_text(item, roles) if isinstance(item, dict) else str(item) for item in value)


def _message_text(message: dict[str, Any], with_role: bool) -> str:
    text = "\n".join(str(part) for key, part in message.items() if key != "role" and part)
    return f"{message.get('role')}: {text}" if with_role else text
