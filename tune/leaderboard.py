"""Ranking the trials, and saying how far the ranking can be trusted."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from pipeline.intervals import Estimate, difference, estimate_over_runs
from tune.config import TuneConfig
from tune.ledger import Entry
from tune.outcome import Outcome


@dataclass(frozen=True)
class Row:
    entry: Entry
    outcome: Outcome
    own: Estimate | None  # of this run alone
    runs: Sequence[dict[int, float]]  # its values by prompt, and those of its finished repeats
    pooled: Estimate | None = None  # over those runs
    rank: int | None = None
    is_tied: bool = False  # it cannot be told from the best

    @classmethod
    def of(cls, entry: Entry, outcome: Outcome, repeats: Sequence[Outcome] = ()) -> "Row":
        if not outcome.by_prompt:
            return cls(entry, outcome, None, [])
        runs = [each.by_prompt for each in (outcome, *repeats) if each.by_prompt.keys() & outcome.by_prompt.keys()]
        own = estimate_over_runs(_aligned(runs[:1]))
        return cls(entry, outcome, own, runs, estimate_over_runs(shared) if (shared := _aligned(runs))[0] else own)


@dataclass(frozen=True)
class Leaderboard:
    metric: str
    rows: list[Row]  # the best first, and each trial's repeats after it

    @classmethod
    def of(cls, trials: Sequence[tuple[Entry, Outcome]], tune: TuneConfig, with_repeats: bool = True) -> "Leaderboard":
        """Trials are compared only at equal numbers of completions, so one that was stopped comes after the rest."""

        repeated = [(entry, outcome) for entry, outcome in trials if with_repeats and entry.repeats]

        def repeats(entry: Entry) -> list[tuple[Entry, Outcome]]:
            return [(other, outcome) for other, outcome in repeated if other.repeats == entry.name]

        def merit(row: Row) -> tuple[int, float, float]:
            assert row.pooled
            signed = row.pooled.mean if tune.mode == "max" else -row.pooled.mean
            return row.outcome.evaluated_at, signed, -(math.inf if row.outcome.kl is None else row.outcome.kl)

        rows = [
            Row.of(entry, outcome, [each for other, each in repeats(entry) if other.status == "completed"])
            for entry, outcome in trials
            if not entry.repeats
        ]
        sound = [row for row in rows if row.pooled and row.entry.status not in ("failed", "diverged")]
        ranked = sorted(sound, key=merit, reverse=True)
        ordered = [replace(row, rank=n, is_tied=n > 1 and _tied(ranked[0], row)) for n, row in enumerate(ranked, 1)]
        names = {row.entry.name for row in ranked}
        ordered += [row for row in rows if row.entry.name not in names]
        return cls(tune.metric, [each for row in ordered for each in (row, *(Row.of(*r) for r in repeats(row.entry)))])

    @property
    def best(self) -> Row | None:
        return self.rows[0] if self.rows and self.rows[0].rank else None

    def verdict(self) -> str:
        if not (best := self.best):
            return "No trial has a result."
        return " ".join([self._lead(best), *self._doubts(best)])

    def why_no_result(self) -> str:
        if causes := [row.entry.error for row in self.rows if row.entry.error]:
            return f"The first cause: {causes[0]}"
        if any(row.outcome.evaluated_at for row in self.rows):
            return f"{self.metric} has no value on any held-out prompt. See the failures in a trial's completions/."
        return "Raise tune.time_budget_s, or run the command again."

    def _doubts(self, best: Row) -> Iterator[str]:
        """What the best one's figure leaves out."""
        count, most = len(best.outcome.by_prompt), max(len(row.outcome.by_prompt) for row in self.rows)
        if count < most:
            yield f"Its metric covers {count} prompts, and another trial's {most}: a reward failed or gave None."
        for entry in (row.entry for row in self.rows if row.entry.repeats == best.entry.name and row.entry.error):
            yield f"With seed {entry.seed} it {entry.status} ({entry.name}), which its figure leaves out."

    def _lead(self, best: Row) -> str:
        name, tied = best.entry.name, [row.entry.name for row in self.rows if row.is_tied]
        rivals = [
            r for r in self.rows if r.rank and r is not best and r.outcome.evaluated_at == best.outcome.evaluated_at
        ]
        luck = "" if len(best.runs) > 1 else " That leaves out the luck of the seed, which tune.seeds measures."
        if tied:
            return (
                f"{name} leads, but it cannot be told apart from {', '.join(tied)}: the 95% interval of their "
                "difference on the same prompts holds 0. More held-out prompts or tune.seeds may settle it."
            )
        if not rivals:
            return f"{name} leads, and no other trial was evaluated at {best.outcome.evaluated_at} completions."
        return f"{name} leads every trial that ran as far by more than the 95% interval of their difference.{luck}"


def _tied(best: Row, other: Row) -> bool:
    if other.outcome.evaluated_at != best.outcome.evaluated_at:
        return False
    runs = _aligned([*best.runs, *other.runs])
    return not runs[0] or not difference(runs[: len(best.runs)], runs[len(best.runs) :]).excludes_zero


def _aligned(runs: Sequence[dict[int, float]]) -> list[list[float]]:
    """On the prompts that all of them have a value for."""
    shared = sorted(set.intersection(*map(set, runs)))
    return [[run[position] for position in shared] for run in runs]
