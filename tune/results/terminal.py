"""The leaderboard in a terminal."""

from collections.abc import Sequence

from rich.text import Text

from pipeline.text import table

_SHORTEST_NAME = 8


def live_table(header: Sequence[str], rows: Sequence[Sequence[str]], width: int, height: int) -> Text:
    """To fit, names are cut, and then columns and the last idle trials are left out. No value is broken."""
    room = max(1, height - 3)
    kept = sorted(sorted(range(len(rows)), key=lambda n: "running" not in rows[n])[:room])
    names = [name.removeprefix("eval/rewards/") for name in header]
    last = len(names) - 1
    spare = [last, last - 1, last - 2, last - 4, *range(last - 6, 1, -1)]  # length, KL, interval, completions, keys
    for dropped in range(len(spare) + 1):
        columns = [n for n in range(len(names)) if n not in spare[:dropped]]
        for most in range(max(_SHORTEST_NAME, *map(len, names)), _SHORTEST_NAME - 1, -1):
            cut = [names[n] if len(names[n]) <= most else f"{names[n][: most - 2]}.." for n in columns]
            lines = plain_table(cut, [[rows[row][n] for n in columns] for row in kept]).split("\n")
            if max(map(len, lines)) <= width:
                return _styled(lines, len(rows) - len(kept), width)
    return _styled(lines, len(rows) - len(kept), width)


def plain_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return table([header, *rows], gap=2)


def _styled(lines: list[str], hidden: int, width: int) -> Text:
    lines = [*lines, f"and {hidden} more"] if hidden else lines
    return Text("\n").join(Text(line[:width], style="bold" if " running " in line else "") for line in lines)
