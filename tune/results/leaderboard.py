"""Ranks the trials, says how far the ranking can be trusted, and lays it out as a table."""

import csv
import io
import json
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rich.text import Text

from pipeline.report import cost
from pipeline.run_folder.readers import NOTHING_HELD_OUT
from pipeline.text import table
from tune.results.outcome import Outcome, comparable_outcomes
from tune.results.result import Result
from tune.results.sweep_file import SweepSummary, TrialRecord

Trials = Sequence[tuple[TrialRecord, Outcome]]

_SHORTEST_HEADING = 8


@dataclass(frozen=True)
class LeaderboardRow:
    record: TrialRecord
    outcome: Outcome
    own: Result | None  # of this run alone
    pooled: Result | None  # over this run and its finished repeats
    base: Result | None  # of the model that it started from
    rank: int | None = None
    is_tied: bool = False  # It cannot be told apart from the first row.

    @classmethod
    def of(cls, record: TrialRecord, outcome: Outcome, sign: int, repeats: Sequence[Outcome] = ()) -> "LeaderboardRow":
        at = outcome.evaluated_at
        own = pooled = outcome.result(at, sign) if at else None
        if own and own.runs and repeats:
            pooled = Result.of(None, [each.by_prompt.get(at, {}) for each in (outcome, *repeats)], sign)
        return cls(record, outcome, own, pooled, outcome.result(0, sign))

    @property
    def result(self) -> Result:
        """Only for a row that can be ranked."""
        assert self.pooled
        return self.pooled

    @property
    def seeds(self) -> int:
        return len(self.pooled.runs) if self.pooled else 0

    @property
    def beats_base(self) -> bool:
        return not self.base or self.result.lead_over(self.base) > 0


@dataclass(frozen=True)
class Leaderboard:
    metric: str
    rows: list[LeaderboardRow]  # in order of rank, each trial followed by its repeats
    is_on_training_prompts: bool = False

    @classmethod
    def of(cls, trials: Trials, metric: str, sign: int, with_repeats: bool = True) -> "Leaderboard":
        """Ranks outcomes that already have the same worst score. `of_sweep` gives them that first."""
        repeats = defaultdict(list)  # by the leader's name
        for record, outcome in trials:
            if with_repeats and record.repeats:
                repeats[record.repeats].append((record, outcome))
        rows = []
        for record, outcome in (trial for trial in trials if not trial[0].repeats):
            finished = [each for repeat, each in repeats[record.name] if repeat.status == "completed"]
            rows.append(LeaderboardRow.of(record, outcome, sign, finished))
        ranked = _ranked([row for row in rows if row.pooled and not row.record.has_failed])
        ordered = [
            replace(row, rank=n, is_tied=n > 1 and not ranked[0].result.differs_from(row.result))
            for n, row in enumerate(ranked, 1)
        ]
        names, board = {row.record.name for row in ranked}, cls(metric, [])
        for row in ordered + [row for row in rows if row.record.name not in names]:
            board.rows.extend([row, *(LeaderboardRow.of(*repeat, sign) for repeat in repeats[row.record.name])])
        return board

    @classmethod
    def of_sweep(cls, sweep: SweepSummary, trials: Trials, with_repeats: bool = True) -> "Leaderboard":
        outcomes = comparable_outcomes([outcome for _, outcome in trials], sweep.metric)
        counted = [(record, outcome) for (record, _), outcome in zip(trials, outcomes, strict=True)]
        board = cls.of(counted, sweep.metric.name, sweep.metric.sign, with_repeats)
        return replace(board, is_on_training_prompts=sweep.is_on_training_prompts)

    @property
    def first(self) -> LeaderboardRow | None:
        return self.rows[0] if self.rows and self.rows[0].rank else None

    @property
    def best(self) -> LeaderboardRow | None:
        """The winner, or None if even the first row ended clearly below the base model."""
        first = self.first
        return None if first and first.base and first.result.is_clearly_below(first.base) else first

    def verdict(self) -> str:
        if not self.first:
            return "No trial has a result."
        return " ".join([self._lead(self.first), *self._caveats(self.first)])

    def why_no_result(self) -> str:
        if causes := [row.record.error for row in self.rows if row.record.error]:
            return f"The first cause: {causes[0]}"
        if any(row.outcome.evaluated_at for row in self.rows):
            return f"{self.metric} has no value on any held-out prompt: its reward gives None for all."
        return "Raise tune.time_budget_s, or run the command again."

    def _lead(self, first: LeaderboardRow) -> str:
        name, tied = first.record.name, [row.record.name for row in self.rows if row.is_tied]
        if first.base and not first.beats_base:
            worse = "" if self.best else ", which is clearly worse, so no trial wins"
            return (
                f"No trial beat the base model, whose {self.metric} is {first.base.estimate.mean:.3f}. {name} comes "
                f"first with {first.result.estimate.mean:.3f}{worse}."
            )
        if tied:
            return (
                f"{name} leads, but it cannot be told apart from {', '.join(tied)}: the 95% interval of their "
                "difference on the same prompts includes 0. More held-out prompts or tune.seeds may settle it."
            )
        if sum(bool(row.rank) for row in self.rows) == 1:
            return f"{name} leads, and no other trial has a result."
        luck = "" if first.seeds > 1 else " That leaves out the luck of the seed, which tune.seeds measures."
        was_stopped = any(row.record.status == "stopped" for row in self.rows)
        early = " Stopped trials are ranked by their last result." if was_stopped else ""
        return f"{name} leads every trial by more than the 95% interval of their difference.{luck}{early}"

    def _caveats(self, first: LeaderboardRow) -> Iterator[str]:
        """Yields a sentence for each thing that the leader's figure leaves out."""
        base, at = first.base, first.outcome.evaluated_at
        if base and first.beats_base and not first.result.differs_from(base):
            yield f"Its gain over the base model's {base.estimate.mean:.3f} is within the 95% interval."
        if self.best and any(row.rank and row.outcome.evaluated_at > at for row in self.rows):
            yield f"Its figure is from {at} completions. The trials that ran longer ended lower, and best.yaml may too."
        for record in (row.record for row in self.rows if row.record.repeats == first.record.name and row.record.error):
            yield f"With seed {record.seed} it {record.status} ({record.name}), which its figure leaves out."
        if self.is_on_training_prompts:
            yield NOTHING_HELD_OUT


def _ranked(rows: Sequence[LeaderboardRow]) -> list[LeaderboardRow]:
    """Sorts by last result. The trial that ran longest is surer, so it leads unless another is clearly better."""

    def order(row: LeaderboardRow) -> tuple[float, int, float]:
        kl = math.inf if row.outcome.kl is None else row.outcome.kl
        return row.result.merit, row.outcome.evaluated_at, -kl

    ranked = sorted(rows, key=order, reverse=True)
    best_by_length = {row.outcome.evaluated_at: row for row in reversed(ranked)}
    for _, row in sorted(best_by_length.items(), reverse=True):
        is_as_good = row.beats_base or not ranked[0].beats_base
        if is_as_good and not any(row.result.is_clearly_below(other.result) for other in ranked):
            return [row, *(other for other in ranked if other is not row)]
    return ranked


def leaderboard_cells(
    board: Leaderboard, keys: Sequence[str], used: Mapping[str, int] | None = None
) -> tuple[list[str], list[list[str]]]:
    """Returns the header and the rows as text. `used` holds completion counts newer than the last evaluation."""
    rows = []
    for row in board.rows:
        record, outcome, pooled = row.record, row.outcome, row.pooled.estimate if row.pooled else None
        rank = str(row.rank or "") + ("=" if row.is_tied else "")
        name = f"{record.name} ({row.seeds} seeds)" if row.seeds > 1 else record.name
        if record.seed is not None:
            name = f"{record.name} (seed {record.seed})"
        values = [as_text(record.masked_values[key]) for key in keys]
        completions = str((used or {}).get(record.name, outcome.used))
        mean = f"{pooled.mean:.3f}" if pooled else ""
        interval = f"{pooled.low:.3f} to {pooled.high:.3f}" if pooled and math.isfinite(pooled.low) else ""
        kl = "" if outcome.kl is None else f"{outcome.kl:z.4f}"
        length = "" if outcome.length is None else f"{outcome.length:.1f}"
        rows.append([rank, name, *values, record.status, completions, mean, interval, kl, length])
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
        pooled = _numbers(row.pooled if row.seeds > 1 else None)
        line = {"trial": record.name, "rank": row.rank, **{key: record.masked_values[key] for key in keys}}
        line |= {"status": record.status, "completions": outcome.used, "judge_calls": outcome.judge_calls}
        line |= {"metric_name": board.metric, **_numbers(row.own), "evaluated_at": outcome.evaluated_at}
        line |= {"kl": outcome.kl, "length": outcome.length, "tied_with_best": row.is_tied if row.rank else None}
        line |= {"repeat_of": record.repeats, "repeat_seed": record.seed}
        line |= {f"pooled_{name}": value for name, value in pooled.items()}
        counts = {kind: f"{count:.12g}" for kind, count in outcome.judge_counts.items()}
        line |= {f"judge_{kind}": counts.get(kind) for kind in cost.KINDS if kind != "calls"}
        line |= {"prompts": len(row.own.runs[0]) if row.own and row.own.runs else None}
        lines.append(line | {"error": record.error})
    text = io.StringIO()
    if lines:
        csv.writer(text).writerows(map(_cell, cells) for cells in [lines[0], *(line.values() for line in lines)])
    return text.getvalue()


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _numbers(result: Result | None) -> dict[str, float | None]:
    found = result.estimate if result else None
    ends = (found.low, found.high) if found and math.isfinite(found.low) else (None, None)
    return {"metric": found.mean if found else None, "ci_low": ends[0], "ci_high": ends[1]}


def _cell(value: Any) -> str:
    """Formats a CSV cell, and quotes text that a spreadsheet would run as a formula."""
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return "" if value is None else as_text(value)
