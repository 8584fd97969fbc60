"""Where a value lies along an axis, and which values are labelled."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

_TICKS = 5  # about


@dataclass(frozen=True)
class Axis:
    share: Callable[[Any], float]  # of the axis's length, from 0 to 1
    ticks: list[tuple[Any, str]]


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e300  # nor is NaN


def number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value + 0:.4g}"


def linear(values: Sequence[float], padded: bool = True) -> Axis:
    """A `padded` one begins and ends on a tick."""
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


def logarithmic(values: Sequence[float]) -> Axis:
    low, high = math.floor(math.log10(min(values))), math.ceil(math.log10(max(values)))
    high = max(high, low + 1)
    ticks = [10.0**power for power in range(low, high + 1, math.ceil((high - low) / _TICKS))]
    return Axis(lambda value: (math.log10(value) - low) / (high - low), [(tick, f"{tick:g}") for tick in ticks])


def categorical(values: Sequence[Any]) -> Axis:
    """Numbers come first and in order, and the rest as they were met."""
    names = list(dict.fromkeys(map(str, [*sorted(filter(is_number, values)), *values])))
    return Axis(lambda value: (names.index(str(value)) + 0.5) / len(names), [(name, name) for name in names])
