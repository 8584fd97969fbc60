"""`grpo score`: try the rewards on the completions in a data file."""

import itertools
import json
import logging
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from actors.errors import InputError, RunError, suggest
from actors.masking import masked_values
from actors.scoring.built_ins import is_relative
from actors.scoring.config import RewardConfig
from pipeline.commands.label_report import compare_with_labels, describe
from pipeline.commands.labels import read_labels
from pipeline.config.schema import Config
from pipeline.data.config import DataSource
from pipeline.data.messages import looks_like_messages, read_messages, with_text
from pipeline.data.read import read_table
from pipeline.data.table import Rows
from pipeline.driver.score import CompletionRow, OfflineScorer, RowScores
from pipeline.inputs.prompts import is_messages, named_columns, without_leading_messages

log = logging.getLogger("grpo")

_COLUMN = "completion"
_FINISH_REASON = "finish_reason"
_CUT_OFF = ("length", "max_tokens", "max_output_tokens")  # as OpenAI, vLLM, Anthropic and Gemini name it
_FINISHED = ("stop", "end_turn", "stop_sequence", "eos_token", "tool_calls", "tool_use")
_OF_EPISODES = ("tool_budget", "tool_limit", "failed")


def score_file(
    config: Config,
    file: Path,
    write: Callable[[str], None],
    label_column: str | None = None,
    as_json: bool = False,
    with_reasons: bool = False,
) -> None:
    """Write a JSON line for each row. With `label_column`, also say how well each reward agrees with the labels."""
    groups = _read_groups(config, file, label_column)
    rows = {entry.where: entry.row for group in groups for entry in group}
    labels = None if label_column is None else read_labels(rows, label_column)
    last = groups[-1][-1]
    if labels and last.where in labels.values and not last.completion:
        log.warning("%s has a label and an empty completion. If it is a spreadsheet's total, delete it.", last.where)
    scorer = OfflineScorer(config, rows)
    _warn_about_ranks(scorer.rewards, groups, config.data.prompt_column)
    scored: list[RowScores] = []

    def write_scores(scores: RowScores) -> None:
        scored.append(scores)
        reasons = {"reasons": masked_values(scores.reasons)} if with_reasons else {}
        write(json.dumps({"reward": scores.reward, "rewards": scores.rewards} | reasons))

    try:
        scorer.score(groups, write_scores)
    finally:  # If a judge's budget ran out, the rows that it did score are still compared.
        if labels and len(scored) == len(rows):
            comparison = compare_with_labels(labels, groups, scored, scorer.rewards, config.data.prompt_column)
            print(describe(comparison), file=sys.stderr)
            if as_json:
                write(json.dumps({"agreement": comparison}))
    if all(scores.reward is None for scores in scored):
        raise RunError("no row got a total: a reward failed on each, or none with a weight applies to it.")


def _read_groups(config: Config, file: Path, label_column: str | None) -> list[list[CompletionRow]]:
    """Read the file. Neighbouring rows with the same prompt form a group."""
    if not file.expanduser().exists():
        raise InputError(f"{file} does not exist. Give a data file with a column {_COLUMN!r}.")
    wanted = [_COLUMN, _FINISH_REASON, config.data.prompt_column, *named_columns(config.rewards)]
    wanted += [label_column] if label_column else []
    table = read_table(DataSource(path=str(file.expanduser().resolve())), "train", "FILE", wanted)
    rows = dict(table.by_place())
    first, columns = next(iter(rows.items()))
    if _COLUMN not in columns:
        raise InputError(f"{first} has no column {_COLUMN!r} with the text to score. {suggest(_COLUMN, columns)}")
    column = config.data.prompt_column
    if column not in columns:
        if "prompt" in columns:  # as in a run's completions/
            rows = {where: row | {column: row["prompt"]} for where, row in rows.items()}
        else:
            log.warning("%s has no column %r, so each row stands alone, with an empty prompt.", file.name, column)
    reasons, entries = _finish_reasons(rows), []
    for where, row in rows.items():
        if column in row:
            row[column] = without_leading_messages(row[column], config.data)
        value = row.pop(_COLUMN)
        value = _transcript(value, where, table.has_filled_keys) if config.has_episodes else value
        entries.append(CompletionRow(where, row, _completion(value, where), reasons[where]))
    # A new object equals no other, so a row without a prompt stands alone.
    return [list(group) for _, group in itertools.groupby(entries, lambda entry: entry.row.get(column) or object())]


def _warn_about_ranks(rewards: list[RewardConfig], groups: list[list[CompletionRow]], prompt_column: str) -> None:
    alone = sum(len(group) == 1 for group in groups)
    prompts = [repr(group[0].row[prompt_column]) for group in groups if group[0].row.get(prompt_column)]
    for reward in filter(is_relative, rewards):
        log.info("Reward %r ranks each group, so its scores compare only within a group.", reward.name)
        if alone:
            log.warning("Reward %r gives a plain score, not a rank, to rows that stand alone: %d.", reward.name, alone)
        if len(set(prompts)) < len(prompts):
            log.warning("Reward %r ranks only neighbouring rows together. Sort the file by its prompts.", reward.name)


def _finish_reasons(rows: Rows) -> dict[str, str | None]:
    given = {where: str(row.get(_FINISH_REASON) or "").strip().lower() for where, row in rows.items()}
    known = dict.fromkeys(_CUT_OFF, "length") | dict.fromkeys(_FINISHED, "stop")
    known |= {reason: reason for reason in _OF_EPISODES}
    others = set(given.values()) - known.keys() - {""}
    if others:
        message = "The column %r holds %.200s. Only 'length' says that a text was cut off, so these count as finished."
        log.warning(message, _FINISH_REASON, ", ".join(map(repr, sorted(others))))
    return {where: known.get(reason) for where, reason in given.items()}


def _completion(value: Any, where: str) -> Any:
    if isinstance(value, str) or is_messages(value):
        return value
    if type(value) in (int, float):
        return str(value)
    raise InputError(f"{where}: the column {_COLUMN!r} holds {value!r:.80}. It should be text or a list of messages.")


def _transcript(value: Any, where: str, has_filled_keys: bool) -> Any:
    """Messages may be written out in a spreadsheet's cell, and an episode that failed may have none."""
    if not (isinstance(value, list) or (isinstance(value, str) and looks_like_messages(value))):
        return value
    if not value:
        return ""
    try:
        messages: Any = value if is_messages(value) and not has_filled_keys else with_text(read_messages(value))
    except ValueError as error:
        raise InputError(f"{where}: the column {_COLUMN!r} holds {value!r:.80}. It {error}.") from None
    return list(map(_with_parsed_arguments, messages))


def _with_parsed_arguments(message: dict[str, Any]) -> dict[str, Any]:
    """OpenAI's format has a call's arguments as JSON text, and rewards get them as an object in training."""
    for call in message.get("tool_calls") or ():
        with suppress(ValueError, TypeError, KeyError):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return message
