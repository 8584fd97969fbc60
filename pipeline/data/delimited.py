"""CSV and TSV, as spreadsheets in any country save them."""

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from actors.errors import InputError
from pipeline.data.grid import TOP, Record, filled, likely_header, named_header, table_under
from pipeline.data.limits import MAX_ROW, too_large
from pipeline.data.table import Table
from pipeline.data.text import find_encoding, lines
from pipeline.data_config import DataSource


def read_delimited(path: Path, source: DataSource, role: str, wanted: Sequence[str]) -> Table:
    csv.field_size_limit(max(MAX_ROW, csv.field_size_limit()))
    encoding = find_encoding(path, source.encoding)
    stated = re.fullmatch(r'"?sep=([^"\r\n])"?[,;\t]*\s*', next(lines(path, encoding), ""), re.IGNORECASE)
    delimiters = stated[1] if stated else "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"

    def records(delimiter: str) -> Iterator[Record]:
        return _records(path, encoding, delimiter, skipped=int(bool(stated)))

    delimiter, header = _layout({delimiter: _top(records(delimiter)) for delimiter in delimiters}, wanted)
    return table_under(header or (0, []), records(delimiter), f"{path.name} line", delimiter)


def _layout(tops: dict[str, list[Record]], wanted: Sequence[str]) -> tuple[str, Record | None]:
    """The delimiter and the header. Of readings that are equally good, the first is the extension's own."""
    named = [(delimiter, header) for delimiter, top in tops.items() if (header := named_header(top, wanted))]
    if named:
        return min(named, key=lambda reading: (filled(reading[1][1]) < 2, reading[1][0]))

    def rows_that_fit(delimiter: str) -> int:
        _, names = likely_header(tops[delimiter]) or (0, [])
        return sum(len(cells) == len(names) > 1 for _, cells in tops[delimiter])

    delimiter = max(tops, key=rows_that_fit)
    return delimiter, likely_header(tops[delimiter])


def _top(records: Iterator[Record]) -> list[Record]:
    top = []
    with suppress(InputError):  # the delimiter may be the wrong one. If not, the error comes again.
        for record in islice((record for record in records if filled(record[1])), TOP):
            top.append(record)
    return top


def _records(path: Path, encoding: str, delimiter: str, skipped: int) -> Iterator[Record]:
    reader = csv.reader(islice(lines(path, encoding), skipped, None), delimiter=delimiter, strict=True)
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
