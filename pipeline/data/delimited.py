"""Reads CSV and TSV files, as spreadsheets in any country save them."""

import csv
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from actors.errors import InputError
from pipeline.data.config import DataSource
from pipeline.data.encodings import encoding_of, lines
from pipeline.data.grid import TOP_ROWS, GridRow, count_filled, is_spaced, likely_header, named_header, table_under
from pipeline.data.table import MAX_ROW, Table, too_large

log = logging.getLogger("grpo")

_QUOTED = re.compile(r'"(?:[^"]|"")*+"')
_QUOTED_FOR_NOTHING = re.compile(r'"[^",;]+"')


def read_delimited(path: Path, source: DataSource, role: str, wanted: Sequence[str]) -> Table:
    csv.field_size_limit(max(MAX_ROW, csv.field_size_limit()))
    encoding = encoding_of(path.read_bytes(), path.name, source.encoding)
    stated = re.fullmatch(r'"?sep=([^"\r\n])"?[,;\t]*\s*', next(lines(path, encoding), ""), re.IGNORECASE)
    usual = "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"
    delimiters = stated[1] if stated else usual  # Excel may state the delimiter on the first line.

    def records(delimiter: str, **dialect: Any) -> Iterator[GridRow]:
        return _records(path, encoding, 1 if stated else 0, delimiter=delimiter, **dialect)

    delimiter, header = _layout({delimiter: _top(records(delimiter)) for delimiter in delimiters}, wanted)
    start, names = header or (0, [])
    place = f"{path.name} line"
    if delimiter == "\t" and _quotes_are_text((start, names), records("\t", quotechar=None), records("\t"), place):
        table = table_under((start, names), records(delimiter, quotechar=None), place, delimiter)
        return table.corrected("the quotes in a TSV file that does not use quoting are text")
    if is_spaced(names) and any(f'{delimiter} "' in line for line in lines(path, encoding)):
        header = next(record for record in records(delimiter, skipinitialspace=True) if record[0] >= start)
        table = table_under(header, records(delimiter, skipinitialspace=True), place, delimiter)
        return table.corrected("a quote after a delimiter and a space opens a cell")
    return table_under((start, names), records(delimiter), place, delimiter)


def _quotes_are_text(header: GridRow, plain: Iterator[GridRow], quoted: Iterator[GridRow], place: str) -> bool:
    """Whether a TSV file's quotes are text. Spreadsheets and pandas quote cells as in CSV, but most programs do not."""
    start, names = header
    with_quotes: dict[tuple[int, int], str] = {}  # the cells that hold a quote, by line and column
    bare_columns: set[int] = set()  # the columns that have a cell without quotes
    is_indented = False  # whether a line starts with a tab after a quote has been seen
    for number, cells in plain:
        if number < start or not count_filled(cells):
            continue
        if len(cells) < len(names) or count_filled(cells[len(names) :]) or (number == start and cells != names):
            return False  # A cell holds a tab or a line end, or the header is quoted.
        is_indented |= bool(with_quotes and names[0] and not cells[0])
        with_quotes |= {(number, column): cell for column, cell in enumerate(cells) if '"' in cell}
        bare_columns.update(column for column, cell in enumerate(cells) if cell and '"' not in cell and number > start)
    if all(map(_QUOTED.fullmatch, with_quotes.values())):
        needless = [_QUOTED_FOR_NOTHING.fullmatch(cell) and at[1] in bare_columns for at, cell in with_quotes.items()]
        return bool(needless) and all(needless)
    try:
        spanning = [number for number, cells in quoted if re.search(r"[\r\n]", "".join(cells))]
    except InputError:
        return True
    if not spanning:
        return any(cell.startswith('"') for cell in with_quotes.values())
    if len(names) == 1 or is_indented:  # A quoted cell with indented code looks like this.
        return False
    log.warning("%s %d: each line is a whole row, so the quote there is read as text.", place, spanning[0])
    return True


def _layout(tops: dict[str, list[GridRow]], wanted: Sequence[str]) -> tuple[str, GridRow | None]:
    """Choose the delimiter and the header. A tie goes to the delimiter that the file's extension implies."""
    named = [(delimiter, header) for delimiter, top in tops.items() if (header := named_header(top, wanted))]
    if named:
        return min(named, key=lambda reading: (count_filled(reading[1][1]) < 2, reading[1][0]))

    def rows_that_fit(delimiter: str) -> int:
        _, names = likely_header(tops[delimiter]) or (0, [])
        return sum(len(cells) == len(names) > 1 for _, cells in tops[delimiter])

    delimiter = max(tops, key=rows_that_fit)
    return delimiter, likely_header(tops[delimiter])


def _top(records: Iterator[GridRow]) -> list[GridRow]:
    top = []
    with suppress(InputError):  # The delimiter may be wrong. If it is right, the error is raised again later.
        for record in islice((record for record in records if count_filled(record[1])), TOP_ROWS):
            top.append(record)
    return top


def _records(path: Path, encoding: str, skipped: int, **dialect: Any) -> Iterator[GridRow]:
    reader = csv.reader(islice(lines(path, encoding), skipped, None), strict=True, **dialect)
    line = skipped + 1
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + skipped + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_large(f"{path.name} line {line}, which may leave a quote open,") from None
        fix = 'Check its quotes: a cell that starts with one ends with one, and has "" for each inside.'
        raise InputError(f"{path.name} line {line}: {error}. {fix}") from None
