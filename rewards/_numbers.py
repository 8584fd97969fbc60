"""Numbers as people and models write them."""

import re
from fractions import Fraction

_MAX_DIGITS = 1000  # longer runs are no answer, and int() refuses them

_DECIMAL = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+)"
_NUMBER = re.compile(
    # A hyphen after a word, digit or bracket is a dash or a subtraction, not a sign.
    rf"(?P<sign>(?<![\w)\]])-[$€£¥]?)?(?<![\d.])(?P<top>{_DECIMAL})(?:[eE](?P<power>[+-]?\d{{1,3}})(?!\d))?"
    rf"(?: ?/ ?(?P<bottom>{_DECIMAL}))?",
    re.ASCII,
)
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(-?[\d.,]{1,40})\}\{([\d.,]{1,40})\}")
_SPELLINGS = {"\N{MINUS SIGN}": "-", "{,}": ",", ",\\!": ",", "\\$": "$", "\\%": "%", "...": " "}


def numbers_in(text: str) -> list[Fraction]:
    """Every number in the text, in order: `1,000`, `-$3`, `18.0`, `1e3`, `1/2` and `\\frac{1}{2}` are one each."""
    values = (_value(match) for match in _NUMBER.finditer(_plain(text)))
    return [value for value in values if value is not None]


def without_numbers(text: str) -> str:
    """What is left of the text when its numbers are taken out."""
    return _NUMBER.sub(" ", _plain(text))


def _plain(text: str) -> str:
    for spelling, plain in _SPELLINGS.items():
        text = text.replace(spelling, plain)
    return _LATEX_FRACTION.sub(r"\1/\2", text)


def _value(match: re.Match[str]) -> Fraction | None:
    if len(match[0]) > _MAX_DIGITS:
        return None
    top, bottom = (Fraction(digits.replace(",", "")) for digits in (match["top"], match["bottom"] or "1"))
    if not bottom:
        return None
    return (-top if match["sign"] else top) * Fraction(10) ** int(match["power"] or 0) / bottom
