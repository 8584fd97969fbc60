"""Plain text for stdout."""

from collections.abc import Sequence

from pipeline.text import printable


def escaped(text: str) -> str:
    """Text from a model or from data must not be able to steer the terminal."""
    return printable(text, keep="\n\t\u00a0\u200c\u200d\u3000")  # the last are part of ordinary writing


def table(rows: Sequence[Sequence[str]], indent: str = "") -> str:
    cells = [[escaped(" ".join(cell.split())) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join((indent + "   ".join(map(str.ljust, row, widths))).rstrip() for row in cells)
