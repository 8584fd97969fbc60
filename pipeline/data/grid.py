"""Finds the header of a CSV file or a sheet, and names the cells under it."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from actors.errors import InputError
from pipeline.data.table import MAX_COLUMNS, MAX_ROW, Table, folded, too_large

log = logging.getLogger("grpo")

GridRow = tuple[int, list[str]]  # the number of the line on which a row starts, and its cells

TOP_ROWS = 50  # The header must be among this many rows.


def count_filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def is_spaced(header: list[str]) -> bool:
    """Whether the header was typed with a space after each delimiter."""
    return len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])


def named_header(top: Sequence[GridRow], wanted: Sequence[str]) -> GridRow | None:
    """Return the first row that names a wanted column. A row of one cell may be a title, so it is the last choice."""
    names = set(map(folded, wanted))
    found = [record for record in top if any(folded(cell) in names for cell in record[1] if len(cell) < 1000)]
    return min(found, key=lambda record: count_filled(record[1]) < 2, default=None)


def likely_header(top: Sequence[GridRow]) -> GridRow | None:
    """Return the first row that is as wide as most rows, and has more than a title."""
    records = [record for record in top if count_filled(record[1])]
    if not records:
        return None
    width = Counter(len(cells) for _, cells in records).most_common(1)[0][0]
    return next((record for record in records if len(record[1]) == width and count_filled(record[1]) > 1), records[0])


def table_under(header: GridRow, records: Iterable[GridRow], place: str, delimiter: str | None = None) -> Table:
    """Build a table of text, so `007` stays `007`. A sheet has no delimiter, and omits a row's last empty cells."""
    start = header[0]
    names = [cell.strip() for cell in header[1]]
    if len(names) > MAX_COLUMNS:
        raise InputError(f"{place} {start} passes the limit of {MAX_COLUMNS} columns. Remove some.")
    repeated = [name for name, count in Counter(names).items() if name and count > 1]
    if repeated:
        raise InputError(f"{place} {start} names the column {repeated[0]!r} twice. Rename one.")
    keeps_blanks = list(map(folded, names)) == ["completion"]  # An empty completion has to be scored too.
    folded_header = _folded(names)
    longest_header = sum(map(len, header[1])) + 2 * len(names) + 1

    def fitted(number: int, cells: list[str]) -> list[str]:
        if len(cells) == len(names):
            return cells
        if count_filled(cells[len(names) :]) or (delimiter and any(names[len(cells) :])):
            fix = f"Separate cells with {delimiter!r}, and quote text that holds one" if delimiter else "Name them all"
            raise InputError(f"{place} {number} has {len(cells)} cells under a header of {len(names)}. {fix}.")
        return (cells + [""] * len(names))[: len(names)]

    repeats: list[int] = []

    def rows() -> Iterator[tuple[int, dict[str, str]]]:
        for number, cells in records:
            text = "".join(cells)
            if len(text) > MAX_ROW:
                raise too_large(f"{place} {number}")
            if number <= start:
                if number < start and text.strip():
                    log.warning("%s %d is above the header, and is skipped: %.60r", place, number, text)
            elif len(text) < longest_header and _folded(cells) == folded_header:
                repeats.append(number)
            elif text.strip() or (cells and keeps_blanks):
                yield number, dict(zip(names, fitted(number, cells), strict=True))

    table = Table.of(place, rows())
    if repeats:
        log.warning("Lines that repeat the header are skipped: %d, from %s %d on.", len(repeats), place, repeats[0])
        table = table.corrected("lines that repeat the header are skipped")
    spaced = names[1:] if delimiter and is_spaced(header[1]) else []
    tidy = {name: _tidied(cells, name in spaced) for name, cells in table.written.items()}
    if tidy != table.written:
        table = table.corrected("the hash covers cells as they are used, whatever their line ends and padding")
    return replace(table, written=tidy, columns=tidy)


def _folded(cells: list[str]) -> list[str]:
    """Fold the cells, without the byte-order mark that concatenated files have at each seam."""
    return [folded(cell.lstrip("\ufeff")) for cell in cells if cell.strip()]


def _tidied(cells: list[str], has_spaces: bool) -> list[str]:
    """Normalise line ends, and drop the space after each delimiter if the file was typed that way."""
    if has_spaces:
        cells = [cell.removeprefix(" ") for cell in cells]
    if any("\r" in cell for cell in cells):
        cells = [cell.replace("\r\n", "\n").replace("\r", "\n") for cell in cells]
    return cells
