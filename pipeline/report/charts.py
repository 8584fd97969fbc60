"""Charts as inline SVG."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from markupsafe import Markup

from pipeline.report import axes
from pipeline.report.axes import is_number, number
from pipeline.report.page import macro

_MOST_POINTS = 400  # of a series
_MOST_DOTS = 40  # that are visible without hovering

Pair = tuple[float, float | None]


@dataclass(frozen=True)
class Series:
    name: str
    points: Sequence[Pair]  # by rising x; a y of None is a gap
    dashed: bool = False


@dataclass(frozen=True)
class Point:
    x: Any
    y: float | None
    label: str = ""
    interval: tuple[float, float] | None = None  # of y
    highlight: bool = False


def line_chart(title: str, series: Sequence[Series], x_label: str) -> Markup:
    thinned = [(one, _thinned(one.points)) for one in series]
    known = [(x, y) for _, points in thinned for x, y in points if y is not None]
    if not known:
        return macro("empty_chart", title)
    x_axis, y_axis = axes.linear([x for x, _ in known], padded=False), axes.linear([y for _, y in known])
    lines = []
    for one, points in thinned:
        runs = [list(run) for is_gap, run in itertools.groupby(points, lambda pair: pair[1] is None) if not is_gap]
        if runs:
            lines.append({"name": one.name, "dashed": one.dashed, "runs": runs, "dots": len(points) <= _MOST_DOTS})
    return macro("line_chart", title, x_label, x_axis, y_axis, lines)


def scatter_chart(
    title: str, points: Sequence[Point], x_label: str, x_scale: Literal["linear", "log", "categorical"] = "linear"
) -> Markup:
    """Values that do not suit `x_scale` get the next simpler one."""
    if not (points := [point for point in points if is_number(point.y)]):
        return macro("empty_chart", title)
    xs = [point.x for point in points]
    if x_scale == "categorical" or not all(map(is_number, xs)):
        x_axis = axes.categorical(xs)
    else:
        x_axis = axes.logarithmic(xs) if x_scale == "log" and min(xs) > 0 else axes.linear(xs)
    intervals = [p.interval if p.interval and all(map(is_number, p.interval)) else () for p in points]
    y_axis = axes.linear([*(point.y or 0 for point in points), *itertools.chain(*intervals)])
    marks = []
    for index, (point, interval) in enumerate(zip(points, intervals, strict=True)):
        peers = xs.count(point.x)  # set side by side, or their intervals would hide each other
        nudge = (xs[:index].count(point.x) - (peers - 1) / 2) * min(7, 28 / peers)
        x = number(point.x) if is_number(point.x) else str(point.x)
        marks.append({"point": point, "interval": interval, "nudge": nudge, "x": x})
    return macro("scatter_chart", title, x_label, x_axis, y_axis, marks)


def _thinned(points: Sequence[Pair]) -> list[Pair]:
    """Of each stretch the lowest and the highest point are kept, so that a spike stays in view."""
    pairs = [(x, y if is_number(y) else None) for x, y in points]
    if len(pairs) <= _MOST_POINTS:
        return pairs
    size, kept = math.ceil(2 * len(pairs) / _MOST_POINTS), {0, len(pairs) - 1}
    for start in range(0, len(pairs), size):
        known = [(y, index) for index, (_, y) in enumerate(pairs[start : start + size], start) if y is not None]
        kept |= {min(known)[1], max(known)[1]} if known else {start}
    return [pairs[index] for index in sorted(kept)]
