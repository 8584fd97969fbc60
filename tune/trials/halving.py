"""Successive halving: which trials train on, and how far.

The answer follows from the trials' results alone. It is the same after a restart, and whatever order they came in.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from tune.definition.rungs import Rung
from tune.results.outcome import Outcome
from tune.results.result import Result
from tune.results.sweep_file import TrialRecord


@dataclass(frozen=True, eq=False)
class _Entrant:
    """A trial as it stood at a rung."""

    record: TrialRecord
    outcome: Outcome
    at: int
    result: Result | None
    earlier: list[Result]  # oldest first, without the starting model's

    @classmethod
    def of(cls, record: TrialRecord, outcome: Outcome, rung: Rung, sign: int) -> "_Entrant":
        """A trial that passed the rung before the sweep had it there enters with its next evaluation."""
        at = outcome.first_evaluation_from(rung.at)
        earlier = [outcome.result(used, sign) for used in outcome.held_out if 0 < used < at]
        return cls(record, outcome, at, outcome.result(at, sign), [result for result in earlier if result])

    def rise(self) -> tuple[float, ...]:
        """Orders tied trials: by gain in the metric, in held-out reward and in training reward, then by learning rate.

        Early in a run, the metric has often not moved for any trial, while a reward that gives partial credit has.
        If nothing has moved, the higher learning rate goes on, because it will show its effect sooner.
        """
        assert self.result
        previous = self.earlier[-1] if self.earlier else self.outcome.result(0, self.result.sign)
        values = self.record.values
        return (
            self.result.lead_over(previous) if previous else self.result.merit,
            _growth(self._so_far(self.outcome.held_out_reward)[-2:]),
            _growth(self._so_far(self.outcome.training)),
            float(values.get("learning_rate") or values.get("trl.learning_rate") or 0),
        )

    def _so_far(self, curve: dict[int, float | None]) -> list[float]:
        return [value for used, value in curve.items() if used <= self.at and value is not None]

    def has_collapsed(self, waiting: Sequence[tuple[int, Result]]) -> bool:
        """Whether it has fallen far from its own best, or is now clearly below a trial that it was preferred to."""
        result = self.result
        if not result:
            return False
        has_fallen = any(best.lead_over(result) > 0 and best.differs_from(result) for best in self.earlier)
        return has_fallen or any(result.is_clearly_below(other) for at, other in waiting if at <= self.at)


def due_trials(
    trials: Sequence[tuple[TrialRecord, Outcome]], rungs: Sequence[Rung], sign: int
) -> tuple[list[TrialRecord], int]:
    """Returns the trials that have to reach a rung before the next decision, best first, and that rung's completions.

    A trial that fails or collapses gives up its place at every rung, and the choices are made again without it.
    Trials compete only with those that entered a rung after as much training. They all have, unless the rungs changed.
    """
    remaining = [(record, outcome) for record, outcome in trials if not record.has_failed]
    while True:
        placed = remaining
        waiting: list[tuple[int, Result]] = []  # the best result that each choice left behind, with its completions
        for rung, following in zip(rungs, [*rungs[1:], None], strict=True):
            if behind := [record for record, outcome in placed if outcome.evaluated_at < rung.at]:
                return behind, rung.at
            entrants = [_Entrant.of(record, outcome, rung, sign) for record, outcome in placed]
            collapsed = {each.record.name for each in entrants if waiting and each.has_collapsed(waiting)}
            if collapsed or not following:
                break
            placed = []
            for at in sorted({each.at for each in entrants}):
                ranked = list(_ranked([each for each in entrants if each.at == at], following.places))
                placed += [(each.record, each.outcome) for each in ranked[: following.places]]
                if left := [each.result for each in ranked[following.places :] if each.result]:
                    waiting.append((at, max(left, key=lambda result: result.merit)))
        if not collapsed:
            return [], rungs[-1].at
        remaining = [(record, outcome) for record, outcome in remaining if record.name not in collapsed]


def _growth(values: Sequence[float]) -> float:
    """Returns the later half's mean minus the earlier half's. It is rounded, so that equal gains compare as equal."""
    half = len(values) // 2
    return round(fmean(values[half:]) - fmean(values[:half]), 9) if half else 0


def _ranked(entrants: Sequence[_Entrant], places: int) -> Iterator[_Entrant]:
    """Sorts by result. Those that tie with the last one to get a place are sorted by how much they are rising."""
    scored = sorted(((each.result, each) for each in entrants if each.result), key=lambda pair: -pair[0].merit)
    above, tied, below = [], [], []
    for result, each in scored:
        last = scored[min(places, len(scored)) - 1][0]
        if last.is_clearly_below(result):
            above.append(each)
        elif result.is_clearly_below(last):
            below.append(each)
        else:
            tied.append(each)
    yield from above
    yield from sorted(tied, key=_Entrant.rise, reverse=True)
    yield from below
    yield from (each for each in entrants if not each.result)
