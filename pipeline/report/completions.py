"""The report's section on completions: a selection of groups, with each reward's score."""

import re
from collections.abc import Sequence
from typing import Any

from actors.masking import masked
from actors.runtime.storage import StoragePath, listing
from pipeline.report.page import Block, folded, preformatted, table
from pipeline.run_folder import readers
from pipeline.run_folder.checkpoint_files import step_of
from pipeline.run_folder.readers import CompletionRecord, MetricsLine, groups_of, scores_of, text_of
from pipeline.text import shortened

# These limits keep the page small, however large the run is.
_MAX_FILES = {"train": 5, "eval": 2}
_MAX_GROUPS = 8
_MAX_GROUP_ROWS = 16
_MAX_UNGROUPED_ROWS = 48
_MAX_CHARACTERS = 1500


def completions(folder: StoragePath, lines: Sequence[MetricsLine]) -> list[Block]:
    blocks: list[Block] = []
    by_step = {line["step"]: line for line in lines}
    for kind, step in _files_to_show(folder):
        records = readers.read_completions(folder, kind, step)
        groups = groups_of(records)
        if len(groups) == len(records):  # as in a greedy evaluation
            count = min(len(groups), _MAX_UNGROUPED_ROWS)
            body = [_table(records[:count], with_prompts=True)]
        else:
            count = min(len(groups), _MAX_GROUPS)
            body = [_group(group, is_open=number == 0) for number, group in enumerate(groups[:count])]
        label = readers.evaluation_label(by_step.get(step, {})).capitalize() if kind == "eval" else "Training"
        blocks.append(folded(f"{label}, step {step}: {count} of {len(groups)} prompts", body, is_open=not blocks))
    if not blocks:
        return ["There are none in the run folder. They are kept while trl.log_completions is true."]
    return ["A selection, with long texts shortened. completions/ has them all.", *blocks]


def _files_to_show(folder: StoragePath) -> list[tuple[str, int]]:
    """Choose a few evenly spread steps of each kind, from the newest to the oldest."""
    names = listing(folder / "completions")
    chosen = []
    for kind, count in _MAX_FILES.items():
        steps = sorted((step_of(name) for name in names if re.fullmatch(rf"{kind}-\d+\.jsonl", name)), reverse=True)
        if steps:
            chosen += [(kind, steps[round(n * (len(steps) - 1) / (count - 1))]) for n in range(count)]
    return list(dict.fromkeys(chosen))


def _group(group: list[CompletionRecord], is_open: bool) -> Block:
    prompt = group[0]["prompt"]
    question = " ".join(text_of(prompt[-1:] if isinstance(prompt, list) else prompt).split())
    totals = [record["reward"] for record in group if record.get("reward") is not None]
    span = f"reward {min(totals):.3g} to {max(totals):.3g}" if totals else "not scored"
    body = [_text(prompt, roles=True), _table(group[:_MAX_GROUP_ROWS], with_prompts=False)]
    if len(group) > _MAX_GROUP_ROWS:
        body.append(f"And {len(group) - _MAX_GROUP_ROWS} more.")
    return folded(f"{shortened(masked(question), 110)} ({span})", body, is_open)


def _table(records: list[CompletionRecord], with_prompts: bool) -> Block:
    names = list(dict.fromkeys(name for record in records for name in record["rewards"]))
    rows: list[list[Any]] = []
    for record in records:
        if with_prompts:
            cells = [_text(record["prompt"], roles=True), _text(record["completion"]), record.get("reward")]
        else:
            cells = [_text(record["completion"]), record.get("reward"), record.get("advantage")]
        rows.append([*cells, *map(scores_of(record).get, names), record.get("tokens"), _notes(record)])
    header = ["Prompt", "Completion", "Reward"] if with_prompts else ["Completion", "Reward", "Advantage"]
    return table([*header, *names, "Tokens", "Notes"], rows)


def _text(value: Any, roles: bool = False) -> Block:
    # Masking comes first, because shortening could cut a secret in two and so hide it from the mask.
    return preformatted(shortened(masked(text_of(value, roles)), _MAX_CHARACTERS))


def _notes(record: CompletionRecord) -> str:
    notes = ["cut off"] if record.get("finish_reason") == "length" else []
    notes += [f"{key}: {text}" for key, text in ((record.get("failures") or {}) | (record.get("extra") or {})).items()]
    return shortened(masked("\n".join(notes)), _MAX_CHARACTERS // 3)
