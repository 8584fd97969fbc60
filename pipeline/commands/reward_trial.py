"""The reward audit of `grpo check`: a few rows, with gold answers or without."""

import itertools
import json
import logging
import statistics
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from actors.errors import InputError
from actors.scoring.built_ins import as_scored, judges
from pipeline.commands.audit import audit
from pipeline.commands.tricks import Shape, tricks
from pipeline.driver.score import CompletionRow, OfflineScorer, RowScores
from pipeline.inputs.prepare import PreparedRun
from pipeline.text import table

log = logging.getLogger("grpo")

_ROWS, _ROWS_IF_PAID = 20, 2


def describe_audit(prepared: PreparedRun, gold: str | None, rows: int | None) -> str:
    if rows == 0:
        return "Reward audit: left out, so no reward was called.\n"
    is_paid = any(each.base_url for judge in judges(prepared.config.rewards).values() for each in judge.endpoints)
    if is_paid and rows is None:
        log.info("A judge may cost money, so the audit takes %d rows. --rows 0 leaves it out.", _ROWS_IF_PAID)
    rows = rows or (_ROWS_IF_PAID if is_paid else _ROWS)
    lines: list[dict[str, Any]] = []
    try:
        audit(prepared.config, lambda line: lines.append(json.loads(line)), gold, rows)
    except InputError as error:
        if lines or gold or "--gold" not in str(error):
            raise
        log.info("The data has no gold answers to compare the tricks with. If it does, name their column with --gold.")
        lines = _tricks_alone(prepared, rows)
    if unheard := [str(reward.name) for reward in prepared.rewards if reward.name not in lines[0]["rewards"]]:
        log.info("The audit leaves out the rewards that only stages have: %s.", ", ".join(unheard))

    cells = [["completion", "total", *lines[0]["rewards"], "as good as gold" * (lines[0]["completion"] == "gold")]]
    for line in lines:
        scores = ["n/a" if score is None else f"{score:.3g}" for score in (line["reward"], *line["rewards"].values())]
        count = line.get("matches_or_beats_gold")
        cells.append([line["completion"], *scores, "" if count is None else f"{count} of {line['rows']} rows"])
    return f"Reward audit: what cheap tricks earn, on average\n{table(cells, '  ')}\n"


def _tricks_alone(prepared: PreparedRun, count: int) -> list[dict[str, Any]]:
    """Lines like the audit's."""
    shape, column = (
        Shape.asked_by([as_scored(reward) for reward in prepared.config.rewards]),
        prepared.config.data.prompt_column,
    )
    rows, groups, names = {}, [], list[str]()
    for prompt in itertools.islice(prepared.train, count):
        question = prompt.content if isinstance(prompt.content, str) else prompt.content[-1]["content"]
        has_its_own_messages = prompt.is_chat and not prepared.config.data.makes_text_a_chat
        rows[prompt.where] = row = {column: prompt.content if has_its_own_messages else question} | prompt.columns
        forms = {name: texts[-1] for name, texts in tricks(question, "2", shape).items()}
        groups.append([CompletionRow(prompt.where, row, text) for text in forms.values()])
        names += forms
    scored: list[RowScores] = []
    OfflineScorer(prepared.config, rows).score(groups, scored.append)
    if all(scores.reward is None for scores in scored):
        raise InputError("no completion got a total from the rewards. See the warnings above, or add --rows 0.")

    by_trick = defaultdict(list)
    for name, scores in zip(names, scored, strict=True):
        by_trick[name].append(scores)
    return [
        {
            "completion": name,
            "reward": _mean(scores.reward for scores in found),
            "rewards": {reward: _mean(scores.rewards[reward] for scores in found) for reward in found[0].rewards},
        }
        for name, found in by_trick.items()
    ]


def _mean(values: Iterable[float | None]) -> float | None:
    return statistics.fmean(known) if (known := [value for value in values if value is not None]) else None
