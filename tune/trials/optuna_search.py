"""Optuna's search over a space, through Ray Tune's searcher."""

from collections.abc import Sequence
from typing import Any

import optuna
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from ray.tune.search.optuna import OptunaSearch

from tune.definition.config import TuneConfig
from tune.definition.space import Choice, Dimension, Point, Space, identity

Tried = tuple[Point, float | None, bool]  # a point, its score if it has one yet, and whether it failed


def suggest(space: Space, tune: TuneConfig, count: int, tried: Sequence[Tried]) -> Point | None:
    """Returns a point that is not among `tried`, if there is one. It keeps no state, so a restart changes nothing."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    # Optuna starts with ten random trials by default, which would be most of a typical sweep.
    sampler = optuna.samplers.TPESampler(
        seed=(tune.seed + len(tried)) % 2**32, n_startup_trials=min(10, max(3, count // 3))
    )
    distributions = {str(n): _distribution(each) for n, each in enumerate(space.dimensions.values())}
    search = OptunaSearch(distributions, "score", tune.mode, sampler=sampler)
    for point, score, has_failed in tried:
        if point in space and (has_failed or score is not None):  # A pruned point steers the search away from it.
            search.add_evaluated_point(_encoded(space, point), score, pruned=has_failed)

    seen = {identity(point) for point, _, _ in tried}
    point = _decoded(space, search.suggest("next"))
    if identity(point) not in seen:
        return point
    return next((each for each in space.draws(tune.seed) if identity(each) not in seen), None)


def _encoded(space: Space, point: Point) -> dict[str, Any]:
    """Replaces each value from a list with its index, because Optuna accepts only plain values."""
    return {
        str(n): each.index(point[key]) if isinstance(each, Choice) else point[key]
        for n, (key, each) in enumerate(space.dimensions.items())
    }


def _decoded(space: Space, suggested: Any) -> Point:
    return {
        key: each.values[suggested[str(n)]] if isinstance(each, Choice) else each.rounded(suggested[str(n)])
        for n, (key, each) in enumerate(space.dimensions.items())
    }


def _distribution(dimension: Dimension) -> Any:
    if isinstance(dimension, Choice):
        return CategoricalDistribution(range(len(dimension.values)))
    if dimension.kind == "randint":
        return IntDistribution(int(dimension.low), int(dimension.high) - 1)
    return FloatDistribution(dimension.low, dimension.high, log=dimension.kind == "loguniform")
