"""`grpo score CONFIG --audit`: does a cheap trick earn as much as the gold answer?"""

import json
import logging
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from actors.errors import InputError, suggest
from actors.scoring.built_ins import as_scored, option_value
from actors.scoring.config import RewardConfig
from actors.scoring.loading import traits
from pipeline.commands.tricks import Shape, gold_forms, tricks
from pipeline.config.schema import Config
from pipeline.data.read import read_table
from pipeline.data.table import Rows
from pipeline.driver.score import CompletionRow, OfflineScorer, RowScores
from pipeline.inputs.prompts import is_messages, named_columns, prompt_content

log = logging.getLogger("grpo")

_GOLD = "gold"
_USUAL_COLUMNS = ("answer", "solution", "canonical_solution", "code", "completion")
_ROWS_IF_DEAR = 20


def audit(
    config: Config, write: Callable[[str], None], gold_column: str | None = None, limit: int | None = None
) -> None:
    table = read_table(config.data.train, "train", wanted=[config.data.prompt_column])
    rows = table.also_named([*named_columns(config.rewards), *filter(None, [gold_column])]).by_place()
    bench = OfflineScorer(config, rows)
    rewards = [as_scored(reward) for reward in bench.rewards]
    column = _gold_column(rows, rewards, gold_column)
    golds = {where: text for where, row in rows.items() if (text := _as_text(row[column]))}
    if not golds:
        raise InputError(f"the column {column!r} is empty in every row. Name the gold answers' column with --gold.")
    is_costly = any(traits(reward.fn).costly for reward in rewards)
    count = min(len(golds), limit or (_ROWS_IF_DEAR if is_costly else len(golds)))
    places = list(golds)
    chosen = [places[number * len(places) // count] for number in range(count)]
    more = " --rows sets how many." if count < len(golds) else ""
    log.info("Auditing %d of %d rows, with the gold answers in the column %r.%s", count, len(rows), column, more)

    shape, groups, labels = Shape.asked_by(rewards), [], []
    for where in chosen:
        prompt = _as_text(prompt_content(rows[where].get(config.data.prompt_column), where, config))
        candidates = {_GOLD: gold_forms(golds[where], shape)} | tricks(prompt, golds[where], shape)
        groups.append([CompletionRow(where, rows[where], text) for forms in candidates.values() for text in forms])
        labels += [(name, where) for name, forms in candidates.items() for _ in forms]
    scored: list[RowScores] = []
    bench.score(groups, scored.append)

    best: dict[str, dict[str, RowScores]] = defaultdict(dict)  # of each candidate's forms, by row
    for (name, where), scores in zip(labels, scored, strict=True):
        best[name][where] = max(best[name].get(where, scores), scores, key=_total)
    lines = [_compare(name, by_row, best[_GOLD], bench.rewards) for name, by_row in best.items()]
    for line in lines:
        write(json.dumps(line))
    _tell(lines)


def _gold_column(rows: Rows, rewards: list[RewardConfig], given: str | None) -> str:
    first, columns = next(iter(rows.items()))
    checked = filter(None, (option_value(reward, traits(reward.fn).gold_column) for reward in rewards))
    name = given or next((name for name in (*checked, *_USUAL_COLUMNS) if name in columns), "answer")
    if name not in columns:
        raise InputError(
            f"{first} has no column {name!r}. Name the gold answers' with --gold. {suggest(name, columns)}"
        )
    return name


def _as_text(value: Any) -> str:
    if is_messages(value):
        return value[-1]["content"].strip()
    if isinstance(value, list) and value:  # of accepted answers
        return _as_text(value[0])
    if isinstance(value, dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None or value != value or value == [] else str(value).strip()


def _compare(
    name: str, ours: dict[str, RowScores], gold: dict[str, RowScores], rewards: list[RewardConfig]
) -> dict[str, Any]:
    line: dict[str, Any] = {
        "completion": name,
        "rows": sum(scores.reward is not None for scores in ours.values()),
        "reward": _mean(scores.reward for scores in ours.values()),
        "rewards": {reward.name: _mean(s.rewards[str(reward.name)] for s in ours.values()) for reward in rewards},
    }
    if name == _GOLD:
        return line

    places = [where for where in ours if _as_good(ours[where].reward, gold[where].reward)]
    pairs = {str(r.name): [(ours[w].rewards[str(r.name)], gold[w].rewards[str(r.name)]) for w in ours] for r in rewards}
    by_reward = {
        name: sum(_as_good(*pair, r.weight < 0) for pair in pairs[name]) for name, r in zip(pairs, rewards, strict=True)
    }
    first = {"row": places[0], "rewards": ours[places[0]].rewards, "gold": gold[places[0]].rewards} if places else None
    return line | {"matches_or_beats_gold": len(places), "first": first, "by_reward": by_reward}


def _as_good(score: float | None, gold: float | None, is_penalty: bool = False) -> bool:
    return score is not None and gold is not None and (gold - score if is_penalty else score - gold) > -1e-9


def _tell(lines: list[dict[str, Any]]) -> None:
    gold, *others = lines
    if not gold["rows"]:
        raise InputError("no gold answer got a total, so nothing could be compared. See the warnings above.")
    for name in (name for name, mean in gold["rewards"].items() if mean == 0):
        log.warning("Reward %r gives the gold answers 0, so they may not be in the form that it asks for.", name)
    for line in others:
        if count := line["matches_or_beats_gold"]:
            first = line["first"]
            scores = ", ".join(
                f"{name} {_shown(value)} (gold {_shown(first['gold'][name])})"
                for name, value in first["rewards"].items()
            )
            message = "The trick %r matches or beats the gold answer on %d of %d rows, first on %s: %s."
            log.warning(message, line["completion"], count, line["rows"], first["row"], scores)
    if not any(line["matches_or_beats_gold"] for line in others):
        log.info("No trick matches the gold answer's total, on any row.")


def _shown(score: float | None) -> str:
    return "none" if score is None else f"{score:.3g}"


def _total(scores: RowScores) -> float:
    return -math.inf if scores.reward is None else scores.reward


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else None
