"""The leaderboard in a terminal."""

from collections.abc import Sequence

from rich.text import Text

from pipeline.terminal_text import printable

_SHORTEST_NAME = 8
_SPARE_COLUMNS = 3  # the interval, KL and length


def live_table(header: Sequence[str], rows: Sequence[Sequence[str]], width: int, height: int) -> Text:
    """To fit, names are cut, and then the last columns and the last idle trials are left out. No value is broken."""
    room = max(1, height - 3)
    kept = sorted(sorted(range(len(rows)), key=lambda n: "running" not in rows[n])[:room])
    names = [name.removeprefix("eval/rewards/") for name in header]
    for columns in range(len(names), len(names) - _SPARE_COLUMNS - 1, -1):
        for most in range(max(_SHORTEST_NAME, *map(len, names)), _SHORTEST_NAME - 1, -1):
            cut = [name if len(name) <= most else f"{name[: most - 2]}.." for name in names[:columns]]
            lines = plain_table(cut, [rows[n][:columns] for n in kept]).split("\n")
            if max(map(len, lines)) <= width:
                return _styled(lines, len(rows) - len(kept), width)
    return _styled(lines, len(rows) - len(kept), width)


def plain_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [[printable(cell) for cell in line] for line in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _styled(lines: list[str], hidden: int, width: int) -> Text:
    lines = [*lines, f"and {hidden} more"] if hidden else lines
    return Text("\n").join(Text(line[:width], style="bold" if " running " in line else "") for line in lines)
