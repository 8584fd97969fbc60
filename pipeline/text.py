"""Showing text that comes from models, rewards and data."""

from collections.abc import Sequence

_HARMLESS = "\u00a0\u2009\u202f\u3000\u200c\u200d"  # spaces and joiners that ordinary writing needs


def printable(text: str, keep: str = "\n") -> str:
    """Characters that could steer a terminal, or reorder the text around them, are spelled out."""
    return "".join(c if c.isprintable() or c in keep or c in _HARMLESS else repr(c)[1:-1] for c in text)


def shortened(text: str, most: int) -> str:
    """Without its middle, because a question or an answer tends to come last."""
    return text if len(text) <= most else f"{text[: most // 2]} […] {text[-(most // 2) :]}"


def escaped(text: str) -> str:
    """Text from a model or from data must not be able to steer the terminal."""
    return printable(text, keep="\n\t\u00a0\u200c\u200d\u3000")  # the last are part of ordinary writing


def table(rows: Sequence[Sequence[str]], indent: str = "") -> str:
    cells = [[escaped(" ".join(cell.split())) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join((indent + "   ".join(map(str.ljust, row, widths))).rstrip() for row in cells)
