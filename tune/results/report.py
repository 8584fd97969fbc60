"""A sweep's `report.html`."""

from typing import Any, Literal

from pipeline.report.charts import Point, Series, line_chart, scatter_chart
from pipeline.report.page import Link, Section, figures, grid, render, table
from tune.definition.space import Choice, Dimension
from tune.definition.spec import SweepSpec
from tune.results.leaderboard import Leaderboard, LeaderboardRow
from tune.results.tables import as_text, shown

_MOST_CURVES = 12


def report_html(spec: SweepSpec, board: Leaderboard) -> str:
    header, cells = shown(board, list(spec.keys))
    linked: list[list[Any]] = [
        [line[0], Link(line[1], f"{row.entry.name}/report.html") if row.outcome.used else line[1], *line[2:]]
        for row, line in zip(board.rows, cells, strict=True)
    ]
    ranking = table(header, linked, highlight=0 if board.best else None)
    errors = [(row.entry.name, row.entry.status, row.entry.error) for row in board.rows if row.entry.error]
    sections = [
        Section("Leaderboard", [_summary(spec, board), board.verdict(), ranking]),
        Section("Learning curves", _curves(board)),
        Section(f"{board.metric} against each key", _by_key(spec, board)),
        Section("Faults", [table(["trial", "status", "cause"], errors)] if errors else []),
    ]
    return render(f"Sweep {spec.folder.name}", sections, spec.base.model)


def _summary(spec: SweepSpec, board: Leaderboard) -> Any:
    best, used = board.best, sum(row.outcome.used for row in board.rows)
    start = board.first.outcome.held_out.get(0) if board.first else None
    values = {
        "Best": best.entry.name if best else None,
        board.metric: best.pooled.mean if best and best.pooled else None,
        "Before training": start,
        "Trials": len(board.rows),
        "Completions used": f"{used} of {spec.budget.total * len(board.rows)}",
    }
    calls = sum(row.outcome.judge_calls for row in board.rows)
    return figures(values | ({"Judge calls": calls} if calls else {}))


def _curves(board: Leaderboard) -> list[Any]:
    rows = [row for row in board.rows if row.outcome.used]

    def series(curve: str) -> list[Series]:
        return [
            Series(row.entry.name, list(getattr(row.outcome, curve).items()), dashed=row.entry.status != "completed")
            for row in rows[:_MOST_CURVES]
        ]

    prompts = "On training prompts" if board.is_on_training_prompts else "Held out"
    charts = [
        line_chart(f"{prompts}: {board.metric}", series("held_out"), "completions sampled"),
        line_chart("Training reward, which ranks nothing", series("training"), "completions sampled"),
    ]
    some = f" These are the first {_MOST_CURVES} of the leaderboard." if len(rows) > _MOST_CURVES else ""
    return [grid(charts), f"A dashed trial did not run to the end.{some}"] if rows else []


def _by_key(spec: SweepSpec, board: Leaderboard) -> list[Any]:
    ranked = [row for row in board.rows if row.rank]

    def point(row: LeaderboardRow, key: str, is_category: bool) -> Point:
        assert row.pooled
        value, label = row.entry.masked_values[key], f"{row.entry.name}, at {row.outcome.evaluated_at} completions"
        x = as_text(value) if is_category and not isinstance(value, int | float) else value
        return Point(x, row.pooled.mean, label, (row.pooled.low, row.pooled.high), highlight=row is board.best)

    charts = [
        scatter_chart(key, [point(row, key, _scale(each) == "categorical") for row in ranked], key, _scale(each))
        for key, each in spec.space.dimensions.items()
    ]
    note = "Each trial at its last evaluation, with its 95% interval. One that was stopped had fewer completions."
    return [grid(charts), note] if ranked else []


def _scale(dimension: Dimension) -> Literal["linear", "log", "categorical"]:
    if isinstance(dimension, Choice):
        return "categorical"
    return "log" if dimension.kind == "loguniform" else "linear"
