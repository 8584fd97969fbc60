"""The leaderboard as rows of cells: for the terminal, the report and `trials.csv`."""

import csv
import io
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

from pipeline.report.intervals import Estimate
from tune.results.leaderboard import Leaderboard


def shown(
    board: Leaderboard, keys: Sequence[str], used: Mapping[str, int] | None = None
) -> tuple[list[str], list[list[str]]]:
    """A header and rows, for people. `used` has newer counts of completions than the last evaluation's."""
    rows = []
    for row in board.rows:
        entry, outcome = row.entry, row.outcome
        rank = f"{row.rank}{'=' * row.is_tied}" if row.rank else ""
        seeds = f" ({len(row.runs)} seeds)" * (len(row.runs) > 1) if entry.seed is None else f" (seed {entry.seed})"
        rows.append(
            [
                rank,
                entry.name + seeds,
                *(as_text(entry.masked_values[key]) for key in keys),
                entry.status,
                str((used or {}).get(entry.name, outcome.used)),
                f"{row.pooled.mean:.3f}" if row.pooled else "",
                _interval(row.pooled),
                "" if outcome.kl is None else f"{outcome.kl:.4f}",
                "" if outcome.length is None else f"{outcome.length:.1f}",
            ]
        )
    return ["rank", "trial", *keys, "status", "completions", board.metric, "95% interval", "KL", "length"], rows


def trials_csv(board: Leaderboard, keys: Sequence[str]) -> str:
    """Each row has its own run's metric. `pooled_` is over a leader's seeds."""
    records = []
    for row in board.rows:
        entry, outcome = row.entry, row.outcome
        record = {"trial": entry.name, "rank": row.rank, **{key: entry.masked_values[key] for key in keys}}
        record |= {"status": entry.status, "completions": outcome.used, "judge_calls": outcome.judge_calls}
        record |= {"metric_name": board.metric, **_numbers(row.own), "evaluated_at": outcome.evaluated_at}
        record |= {"kl": outcome.kl, "length": outcome.length, "tied_with_best": row.is_tied if row.rank else None}
        record |= {"repeat_of": entry.repeats, "repeat_seed": entry.seed}
        record |= {
            f"pooled_{name}": value for name, value in _numbers(row.pooled if len(row.runs) > 1 else None).items()
        }
        records.append(record | {"error": entry.error})
    text = io.StringIO()
    lines = [*([list(records[0])] if records else []), *(record.values() for record in records)]
    csv.writer(text).writerows([_cell(value) for value in line] for line in lines)
    return text.getvalue()


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _interval(found: Estimate | None) -> str:
    return f"{found.low:.3f} to {found.high:.3f}" if found and math.isfinite(found.low) else ""


def _numbers(found: Estimate | None) -> dict[str, float | None]:
    ends = (found.low, found.high) if found and math.isfinite(found.low) else (None, None)
    return {"metric": found.mean if found else None, "ci_low": ends[0], "ci_high": ends[1]}


def _cell(value: Any) -> str:
    """A spreadsheet would run text that opens like a formula."""
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return "" if value is None else as_text(value)
