"""Formats a workbook's cell as the text that its author sees, unless that would round it."""

import datetime
import math
import re
from decimal import Decimal
from fractions import Fraction
from typing import Any

_DECORATION = re.compile(r'"([^"]*)"|\\(.)|\[\$([^\]-]*)[^\]]*\]|\[[^\]]*\]|[_*].')
_PLAIN_FORMAT = re.compile(r"([^0#?.]*)([#,]*[0,]*[0#])(?:\.(0*)(#*))?([^0#?,.]*)")
_FRACTION = re.compile(r"([#0] )?[?#]+/([?#]+|[1-9]\d*)")
_GROUPED_DIGITS = re.compile(r"\(?[0#]+(?:[-() /]+[0#]+)+")  # as in a telephone number
_ELAPSED = re.compile(r"\[(h+|m+|s+)\](:mm?)?(:ss?)?|(mm?)()(:ss?)")
_SECONDS = {"h": 3600, "m": 60, "s": 1}


def cell_text(value: Any, number_format: str | None) -> str:
    number_format = number_format or ""
    if value is None or isinstance(value, str):
        return (value or "").replace("_x000D_", "\r")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime):  # How a date is shown depends on the computer, so ISO 8601 is used.
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, datetime.timedelta):
        return _duration(value, number_format.lower())
    if isinstance(value, datetime.time) and _ELAPSED.match(number_format.lower()):
        since_midnight = datetime.datetime.combine(datetime.date.min, value) - datetime.datetime.min
        return _duration(since_midnight, number_format.lower())
    if isinstance(value, datetime.time) and not value.second and "s" not in number_format.lower():
        return value.isoformat("minutes")
    if isinstance(value, int | float):
        number = _decimal(value)
        forms = (form(number, number_format) for form in (_with_decimals, _as_fraction, _in_groups))
        in_full = f"{(number * 100).normalize():f}%" if _is_percent(number_format) else f"{number:f}"
        return next(filter(None, forms), in_full)
    return str(value)


def is_simple(value: Any, number_format: str) -> bool:
    """Whether the cell is a date, a time of day, or a number whose format has room for all its decimals."""
    if type(value) in (int, float):
        return number_format in ("General", "@") or bool(_with_decimals(_decimal(value), number_format))
    return not isinstance(value, datetime.timedelta) and not _ELAPSED.match(number_format.lower())


def _decimal(value: float) -> Decimal:
    return Decimal(f"{value:.15g}" if isinstance(value, float) else value)


def _sign(value: Decimal | float) -> str:
    return "-" if value < 0 else ""


def _pattern(number_format: str) -> str:
    return _DECORATION.sub(lambda found: found[1] or found[2] or found[3] or "", number_format.partition(";")[0])


def _is_percent(number_format: str) -> bool:
    return "%" in _DECORATION.sub("", number_format)


def _with_decimals(value: Decimal, number_format: str) -> str | None:
    """Apply a format of zeros, decimals, thousands, percentages and units. Return None if it would round."""
    parts = _PLAIN_FORMAT.fullmatch(_pattern(number_format))
    if not parts:
        return None
    before, digits, fixed, optional, after = parts.groups("")
    size = abs(value) * (100 if _is_percent(number_format) else 1)
    units, _, decimals = format(size, ",f" if "," in digits else "f").partition(".")
    decimals = decimals.rstrip("0").ljust(len(fixed), "0")
    if len(decimals) > len(fixed + optional):
        return None
    number = f"{units.zfill(digits.count('0'))}.{decimals}".rstrip(".")
    return f"{_sign(value)}{before}{number}{after}".strip()


def _as_fraction(value: Decimal, number_format: str) -> str | None:
    parts = _FRACTION.fullmatch(_pattern(number_format).strip())
    if not parts:
        return None
    size = Fraction(abs(value))
    below = int(parts[2]) if parts[2].isdecimal() else size.limit_denominator(10 ** len(parts[2]) - 1).denominator
    above = round(size * below)
    if not math.isclose(above / below, size, rel_tol=1e-14):
        return None
    whole, rest = divmod(above, below)
    if not rest:
        return f"{_sign(value)}{whole}"
    return _sign(value) + (f"{whole} {rest}/{below}" if parts[1] and whole else f"{above}/{below}")


def _in_groups(value: Decimal, number_format: str) -> str | None:
    pattern = _pattern(number_format)
    digits = f"{value:f}".zfill(pattern.count("0"))
    room = pattern.count("0") + pattern.count("#")
    if not _GROUPED_DIGITS.fullmatch(pattern) or not digits.isdecimal() or len(digits) != room:
        return None
    return re.sub("[0#]", "{}", pattern).format(*digits)


def _duration(value: datetime.timedelta, number_format: str) -> str:
    """Format a duration from the format's largest unit down to its smallest, or further if the value needs that."""
    parts = _ELAPSED.search(number_format)
    written = [unit.lstrip(":") for unit in parts.groups() if unit] if parts else ["h", "mm"]
    first = written[0]
    seconds = Decimal(f"{abs(value.total_seconds()):.3f}")
    count, rest = divmod(seconds, _SECONDS[first[0]])
    text = f"{count:f}".zfill(len(first))
    for unit, size in _SECONDS.items():
        if size < _SECONDS[first[0]] and (rest or any(each[0] == unit for each in written)):
            count, rest = divmod(rest, size)
            text += f":{count:02f}"
    return _sign(value.total_seconds()) + text + f"{rest:f}".strip("0").rstrip(".")
