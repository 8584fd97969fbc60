"""A workbook's cell as the text that its author sees."""

import datetime
import re
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction
from typing import Any

_DECORATION = re.compile(r'"([^"]*)"|\\(.)|\[\$([^\]-]*)[^\]]*\]|\[[^\]]*\]|[_*].')
_PLAIN_FORMAT = re.compile(r"([^0#?.]*)([#,]*[0,]*[0#])(?:\.(0*)(#*))?([^0#?,.]*)")
_FRACTION = re.compile(r"(# )?\?+/(\?+|\d+)")


def shown(value: Any, number_format: str | None) -> str:
    if value is None or isinstance(value, str):
        return (value or "").replace("_x000D_", "\r")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime):  # how a date is shown depends on the computer, so it is ISO 8601 here
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, datetime.time) and not value.second and "s" not in (number_format or "").lower():
        return value.isoformat("minutes")
    if isinstance(value, int | float):
        return _number(Decimal(f"{value:.15g}" if isinstance(value, float) else value), number_format or "")
    return str(value)


def _number(value: Decimal, number_format: str) -> str:
    """Zeros, decimals, thousands, percentages, units and fractions. Any other format gives the number itself."""
    pattern = _DECORATION.sub(lambda found: found[1] or found[2] or found[3] or "", number_format.partition(";")[0])
    sign = "-" * (value < 0)
    if parts := _FRACTION.fullmatch(pattern.strip()):
        most = int(parts[2].replace("?", "9")) or 1
        fraction = Fraction(abs(value)).limit_denominator(most)
        whole, rest = divmod(fraction, 1)
        return sign + (f"{whole} {rest}" if parts[1] and whole and rest else str(fraction))
    if not (parts := _PLAIN_FORMAT.fullmatch(pattern)):
        return f"{value:f}"
    before, digits, fixed, optional, after = parts.groups("")
    value = abs(value) * (100 if re.search(r'%(?=(?:[^"]*"[^"]*")*[^"]*$)', number_format.replace("\\%", "")) else 1)
    rounded = value.quantize(Decimal(10) ** -len(fixed + optional), ROUND_HALF_UP, Context(prec=1000))
    units, _, decimals = f"{rounded:{',' * (',' in digits)}f}".partition(".")
    decimals = decimals.rstrip("0").ljust(len(fixed), "0")
    return f"{sign}{before}{units.zfill(digits.count('0'))}{'.' * bool(decimals)}{decimals}{after}".strip()
