"""Optuna's search over a space."""

import math
from collections.abc import Sequence
from typing import Any

import optuna
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from ray.tune.search.optuna import OptunaSearch

from tune.definition.config import TuneConfig
from tune.definition.space import Choice, Dimension, Point, Space, identity


class OptunaSearcher(OptunaSearch):
    """Suggests the `earlier` points again, whose results are on disk, and then new points. None comes twice."""

    def __init__(self, space: Space, tune: TuneConfig, count: int, earlier: Sequence[Point]) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._sweep_space = space
        self._draw_seed = tune.seed
        self._tried: set[str] = set()
        # Optuna starts with ten random trials by default, which would be most of a typical sweep.
        sampler = optuna.samplers.TPESampler(
            seed=(tune.seed + len(earlier)) % 2**32, n_startup_trials=min(10, max(3, count // 3))
        )
        distributions = {str(n): _distribution(each) for n, each in enumerate(space.dimensions.values())}
        super().__init__(distributions, "score", tune.mode, [self._encoded(point) for point in earlier], sampler)

    def suggest(self, trial_id: str) -> Any:
        point = self._decoded(super().suggest(trial_id))
        if identity(point) in self._tried:
            untried = (each for each in self._sweep_space.draws(self._draw_seed) if identity(each) not in self._tried)
            fresh = next(untried, None)
            if fresh is None:
                return self.FINISHED
            self._ot_study.tell(self._ot_trials.pop(trial_id), state=optuna.trial.TrialState.FAIL)
            self._ot_study.enqueue_trial(self._encoded(fresh))
            point = self._decoded(super().suggest(trial_id))
        self._tried.add(identity(point))
        return {"values": list(point.values())}

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        """Reports a trial without a score as pruned, which steers the search away from its point."""
        super().on_trial_complete(trial_id, result if result and not math.isnan(result["score"]) else None, error)

    def _encoded(self, point: Point) -> dict[str, Any]:
        """Replaces each value from a list with its index, because Optuna accepts only plain values."""
        return {
            str(n): each.index(point[key]) if isinstance(each, Choice) else point[key]
            for n, (key, each) in enumerate(self._sweep_space.dimensions.items())
        }

    def _decoded(self, suggested: dict[str, Any]) -> Point:
        return {
            key: each.values[suggested[str(n)]] if isinstance(each, Choice) else each.rounded(suggested[str(n)])
            for n, (key, each) in enumerate(self._sweep_space.dimensions.items())
        }


def _distribution(dimension: Dimension) -> Any:
    if isinstance(dimension, Choice):
        return CategoricalDistribution(range(len(dimension.values)))
    if dimension.kind == "randint":
        return IntDistribution(int(dimension.low), int(dimension.high) - 1)
    return FloatDistribution(dimension.low, dimension.high, log=dimension.kind == "loguniform")
