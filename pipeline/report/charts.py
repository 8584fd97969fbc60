"""Charts as inline SVG."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from markupsafe import Markup

from pipeline.report.page import is_number, macro, number

_TICKS = 5  # the number to aim for on an axis
_MAX_POINTS = 400  # per series
_MAX_DOTS = 40  # a longer series shows its points only on hovering

Pair = tuple[float, float | None]
Scale = Literal["linear", "log", "categorical"]


@dataclass(frozen=True)
class Series:
    name: str
    points: Sequence[Pair]  # sorted by x; a y of None leaves a gap
    dashed: bool = False


@dataclass(frozen=True)
class Point:
    x: Any
    y: float | None
    label: str = ""
    interval: tuple[float, float] | None = None  # of y
    highlight: bool = False


@dataclass(frozen=True)
class Axis:
    share: Callable[[Any], float]  # from a value to its position along the axis, between 0 and 1
    ticks: list[tuple[Any, str]]


def line_chart(title: str, series: Sequence[Series], x_label: str) -> Markup:
    thinned = [(one, _thinned(one.points)) for one in series]
    known = [(x, y) for _, points in thinned for x, y in points if y is not None]
    if not known:
        return macro("empty_chart", title)
    x_axis = _linear_axis([x for x, _ in known], padded=False)
    y_axis = _linear_axis([y for _, y in known])
    lines = []
    for one, points in thinned:
        runs = [list(run) for is_gap, run in itertools.groupby(points, lambda pair: pair[1] is None) if not is_gap]
        if runs:
            lines.append({"name": one.name, "dashed": one.dashed, "runs": runs, "dots": len(points) <= _MAX_DOTS})
    return macro("line_chart", title, x_label, x_axis, y_axis, lines)


def scatter_chart(title: str, points: Sequence[Point], x_label: str, x_scale: Scale = "linear") -> Markup:
    """Draw points with their intervals. If the values do not suit `x_scale`, a simpler scale is used."""
    points = [point for point in points if is_number(point.y)]
    if not points:
        return macro("empty_chart", title)
    xs = [point.x for point in points]
    if x_scale == "categorical" or not all(map(is_number, xs)):
        x_axis = _categorical_axis(xs)
    else:
        x_axis = _log_axis(xs) if x_scale == "log" and min(xs) > 0 else _linear_axis(xs)
    intervals = [p.interval if p.interval and all(map(is_number, p.interval)) else () for p in points]
    y_axis = _linear_axis([*(point.y or 0 for point in points), *itertools.chain(*intervals)])
    marks = []
    for index, (point, interval) in enumerate(zip(points, intervals, strict=True)):
        peers = xs.count(point.x)  # points with the same x are spread, or their intervals would overlap
        nudge = (xs[:index].count(point.x) - (peers - 1) / 2) * min(7, 28 / peers)
        x = number(point.x) if is_number(point.x) else str(point.x)
        marks.append({"point": point, "interval": interval, "nudge": nudge, "x": x})
    return macro("scatter_chart", title, x_label, x_axis, y_axis, marks)


def _thinned(points: Sequence[Pair]) -> list[Pair]:
    """Thin a long series to the lowest and the highest point of each stretch, so that a spike stays in view."""
    pairs = [(x, y if is_number(y) else None) for x, y in points]
    if len(pairs) <= _MAX_POINTS:
        return pairs
    size = math.ceil(2 * len(pairs) / _MAX_POINTS)
    kept = {0, len(pairs) - 1}
    for start in range(0, len(pairs), size):
        known = [(y, index) for index, (_, y) in enumerate(pairs[start : start + size], start) if y is not None]
        kept |= {min(known)[1], max(known)[1]} if known else {start}
    return [pairs[index] for index in sorted(kept)]


def _linear_axis(values: Sequence[float], padded: bool = True) -> Axis:
    """Return a linear axis. If it is `padded`, it begins and ends on a tick."""
    low, high = min(values), max(values)
    if high - low <= max(1e-6 * max(abs(low), abs(high)), 1e-30):
        margin = abs(low) / 2 if abs(low) > 1e-30 else 1
        low, high = low - margin, high + margin
    rough = (high - low) / _TICKS
    unit = 10.0 ** math.floor(math.log10(rough))
    step = next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor >= rough)
    if padded:
        low, high = min(low, math.floor(low / step + 1e-9) * step), max(high, math.ceil(high / step - 1e-9) * step)
    elif all(float(value).is_integer() for value in values):
        step = max(step, 1)
    ticks = [n * step for n in range(math.ceil(low / step - 1e-6), math.floor(high / step + 1e-6) + 1)]
    return Axis(lambda value: (value - low) / (high - low), [(tick, f"{tick:.8g}") for tick in ticks])


def _log_axis(values: Sequence[float]) -> Axis:
    low, high = math.floor(math.log10(min(values))), math.ceil(math.log10(max(values)))
    high = max(high, low + 1)
    ticks = [10.0**power for power in range(low, high + 1, math.ceil((high - low) / _TICKS))]
    return Axis(lambda value: (math.log10(value) - low) / (high - low), [(tick, f"{tick:g}") for tick in ticks])


def _categorical_axis(values: Sequence[Any]) -> Axis:
    """Return an axis with the numbers first and sorted, and the other values in the order given."""
    names = list(dict.fromkeys(map(str, [*sorted(filter(is_number, values)), *values])))
    return Axis(lambda value: (names.index(str(value)) + 0.5) / len(names), [(name, name) for name in names])
