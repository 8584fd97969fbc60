"""Units of measure, by the names that are written after a number."""

import re

_NAMES = (
    "mm millimeter millimetre, cm centimeter centimetre, m meter metre, km kilometer kilometre, in inch inches, "
    "ft foot feet, yd yard, mi mile, mg milligram, g gram, kg kilogram, lb pound, oz ounce, l liter litre, "
    "ml milliliter millilitre, gal gallon, s sec second, min minute, h hr hour, day, week, month, yr year, "
    "dollar usd, cent, euro eur, ° degree deg, c celsius, f fahrenheit, unit, ² square sq squared, ³ cubic cubed"
)
UNITS = {name + s: names[0] for names in map(str.split, _NAMES.split(",")) for name in names for s in ("", "s")}
UNITS |= {"ms": "ms", "cs": "cs", "fs": "fs"}  # not plurals
_WORD = re.compile(r"[°²³]|[^\W\d_²³]+")
_END = re.compile(r"[^\w °/*$]|\b(?:in \w|(?:for|from|of|on|at|to|and|or|each|every|total|altogether|left|is|are)\b)")


def unit_of(after: str) -> frozenset[str]:
    """The words that follow a number, each under one name: `square meters` and `m²` are the same."""
    words = _WORD.findall(_END.split(after[:60].lower(), maxsplit=1)[0])
    return frozenset(UNITS.get(word, word.removesuffix("s")) for word in words if word != "per")


def is_conversion(one: frozenset[str], other: frozenset[str]) -> bool:
    """Whether both are known units, and different: `120 minutes or 2 hours` is no hedge."""
    one, other = one.intersection(UNITS.values()), other.intersection(UNITS.values())
    return bool(one and other and one != other)
