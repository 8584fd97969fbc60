"""The leaderboard as rows of cells: for the terminal, the report and `trials.csv`."""

import csv
import io
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

from rich.text import Text

from pipeline.report.intervals import Estimate
from pipeline.text import table
from tune.results.leaderboard import Leaderboard

_SHORTEST_HEADING = 8


def leaderboard_cells(
    board: Leaderboard, keys: Sequence[str], used: Mapping[str, int] | None = None
) -> tuple[list[str], list[list[str]]]:
    """Returns the header and the rows as text. `used` holds completion counts newer than the last evaluation."""
    rows = []
    for row in board.rows:
        record, outcome = row.record, row.outcome
        rank = str(row.rank or "") + ("=" if row.is_tied else "")
        seeds = f" ({len(row.runs)} seeds)" if len(row.runs) > 1 else ""
        if record.seed is not None:
            seeds = f" (seed {record.seed})"
        rows.append(
            [
                rank,
                record.name + seeds,
                *(as_text(record.masked_values[key]) for key in keys),
                record.status,
                str((used or {}).get(record.name, outcome.used)),
                f"{row.pooled.mean:.3f}" if row.pooled else "",
                _interval(row.pooled),
                "" if outcome.kl is None else f"{outcome.kl:.4f}",
                "" if outcome.length is None else f"{outcome.length:.1f}",
            ]
        )
    return ["rank", "trial", *keys, "status", "completions", board.metric, "95% interval", "KL", "length"], rows


def live_table(header: Sequence[str], rows: Sequence[Sequence[str]], width: int, height: int) -> Text:
    """Fits the table to the terminal, with running trials in bold. The last idle trials are left out if need be."""
    running_first = sorted(range(len(rows)), key=lambda n: "running" not in rows[n])
    kept = [rows[n] for n in sorted(running_first[: max(1, height - 3)])]
    lines = _narrowed([name.removeprefix("eval/rewards/") for name in header], kept, width)
    if len(kept) < len(rows):
        lines.append(f"and {len(rows) - len(kept)} more")
    return Text("\n").join(Text(line[:width], style="bold" if " running " in line else "") for line in lines)


def _narrowed(names: list[str], rows: Sequence[Sequence[str]], width: int) -> list[str]:
    """Shortens the headings, and then drops columns, until the lines fit. A value is never cut."""
    last = len(names) - 1
    spare = [last, last - 1, last - 2, last - 4, *range(last - 6, 1, -1)]  # length, KL, interval, completions, keys
    for dropped in range(len(spare) + 1):
        columns = [n for n in range(len(names)) if n not in spare[:dropped]]
        for most in range(max(_SHORTEST_HEADING, *map(len, names)), _SHORTEST_HEADING - 1, -1):
            cut = [names[n] if len(names[n]) <= most else f"{names[n][: most - 2]}.." for n in columns]
            lines = table([cut, *([row[n] for n in columns] for row in rows)], gap=2).split("\n")
            if max(map(len, lines)) <= width:
                return lines
    return lines


def trials_csv(board: Leaderboard, keys: Sequence[str]) -> str:
    """Each row has the metric of its own run. The `pooled_` columns combine a leader's seeds."""
    lines = []
    for row in board.rows:
        record, outcome = row.record, row.outcome
        pooled = _numbers(row.pooled if len(row.runs) > 1 else None)
        line = {"trial": record.name, "rank": row.rank, **{key: record.masked_values[key] for key in keys}}
        line |= {"status": record.status, "completions": outcome.used, "judge_calls": outcome.judge_calls}
        line |= {"metric_name": board.metric, **_numbers(row.own), "evaluated_at": outcome.evaluated_at}
        line |= {"kl": outcome.kl, "length": outcome.length, "tied_with_best": row.is_tied if row.rank else None}
        line |= {"repeat_of": record.repeats, "repeat_seed": record.seed}
        line |= {f"pooled_{name}": value for name, value in pooled.items()}
        lines.append(line | {"error": record.error})
    text = io.StringIO()
    if lines:
        csv.writer(text).writerows(map(_cell, cells) for cells in [lines[0], *(line.values() for line in lines)])
    return text.getvalue()


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _interval(found: Estimate | None) -> str:
    return f"{found.low:.3f} to {found.high:.3f}" if found and math.isfinite(found.low) else ""


def _numbers(found: Estimate | None) -> dict[str, float | None]:
    ends = (found.low, found.high) if found and math.isfinite(found.low) else (None, None)
    return {"metric": found.mean if found else None, "ci_low": ends[0], "ci_high": ends[1]}


def _cell(value: Any) -> str:
    """Formats a CSV cell, and quotes text that a spreadsheet would run as a formula."""
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return "" if value is None else as_text(value)
