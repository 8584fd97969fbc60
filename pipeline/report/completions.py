"""Completions by group, with each reward."""

from collections.abc import Sequence
from typing import Any

from actors.masking import masked
from pipeline.report.page import Block, folded, preformatted, table
from pipeline.run_folder.evaluated_prompts import evaluation_label
from pipeline.run_folder.readers import Line, Record, Sampled, groups_of, scores_of, text_of
from pipeline.text import shortened

_GROUPS, _ROWS, _LONE_ROWS, _CHARACTERS = 8, 16, 48, 1500  # the most that are shown


def completions(files: Sequence[Sampled], lines: Sequence[Line]) -> list[Block]:
    if not files:
        return ["There are none in the run folder. They are kept while trl.log_completions is true."]
    blocks: list[Block] = ["A selection, with long texts shortened. completions/ has them all."]
    by_step = {line["step"]: line for line in lines}
    for index, file in enumerate(files):
        groups = groups_of(file.records)
        if len(groups) == len(file.records):  # as in a greedy evaluation
            shown, body = groups[:_LONE_ROWS], list[Block]([_table(file.records[:_LONE_ROWS], alone=True)])
        else:
            shown = groups[:_GROUPS]
            body = [_group(group, is_open=number == 0) for number, group in enumerate(shown)]
        kind = evaluation_label(by_step.get(file.step, {})).capitalize() if file.name.startswith("eval") else "Training"
        blocks.append(folded(f"{kind}, step {file.step}: {len(shown)} of {len(groups)} prompts", body, index == 0))
    return blocks


def _group(group: list[Record], is_open: bool) -> Block:
    prompt = group[0]["prompt"]
    question = " ".join(text_of(prompt[-1:] if isinstance(prompt, list) else prompt).split())
    totals = [record["reward"] for record in group if record.get("reward") is not None]
    span = f"reward {min(totals):.3g} to {max(totals):.3g}" if totals else "not scored"
    body: list[Block] = [_text(prompt, roles=True), _table(group[:_ROWS], alone=False)]
    if len(group) > _ROWS:
        body.append(f"And {len(group) - _ROWS} more.")
    return folded(f"{shortened(masked(question), 110)} ({span})", body, is_open)


def _table(records: list[Record], alone: bool) -> Block:
    names = list(dict.fromkeys(name for record in records for name in record["rewards"]))
    rows: list[list[Any]] = []
    for record in records:
        texts = [_text(record["prompt"], roles=True)] * alone + [_text(record["completion"])]
        totals = [record.get("reward")] + [record.get("advantage")] * (not alone)
        rows.append([*texts, *totals, *map(scores_of(record).get, names), record.get("tokens"), _notes(record)])
    header = ["PromptRow", "Completion", "Reward"] if alone else ["Completion", "Reward", "Advantage"]
    return table([*header, *names, "Tokens", "Notes"], rows)


def _text(value: Any, roles: bool = False) -> Block:
    return preformatted(shortened(masked(text_of(value, roles)), _CHARACTERS))


def _notes(record: Record) -> str:
    said = (record.get("failures") or {}) | (record.get("extra") or {})
    notes = ["cut off"] * (record.get("finish_reason") == "length") + [f"{key}: {text}" for key, text in said.items()]
    return shortened(masked("\n".join(notes)), _CHARACTERS // 3)
