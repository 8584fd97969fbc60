"""Excel workbooks."""

import logging
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

from actors.errors import InputError, suggest, summary
from pipeline.data.cells import shown
from pipeline.data.grid import TOP, Record, likely_header, named_header, table_under
from pipeline.data.table import Table, folded
from pipeline.data_config import USUAL_SPLITS, DataSource

log = logging.getLogger("grpo")

_MAX_UNPACKED = 2**30


def read_workbook(path: Path, source: DataSource, role: str, wanted: Sequence[str]) -> Table:
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(part.file_size for part in archive.infolist()) > _MAX_UNPACKED:
                raise InputError(f"{path.name} unpacks to more than the limit of 1 GiB. Save it as CSV.")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="openpyxl")  # about styles and extensions that it would not save
            return _read(path, source.sheet, role, wanted)
    except (InputError, OSError):
        raise
    except Exception as error:
        raise InputError(
            f"{path.name} is not a readable workbook ({summary(error)}). Save it as .xlsx, without a password."
        ) from None


def _read(path: Path, name: str | None, role: str, wanted: Sequence[str]) -> Table:
    from openpyxl import load_workbook

    with closing(load_workbook(path, read_only=True, data_only=True)) as book:
        sheets = {sheet.title: sheet for sheet in book.worksheets}
        title = _named(name, sheets, path) if name else _likely(sheets, path, role, wanted)
        top, place = _top(sheets[title]), f"{path.name} ({title})"
        header = named_header(top, wanted) or likely_header(top) or (0, [])
        faults: dict[tuple[int, int], Any] = {}
        table = table_under(header, _records(sheets[title], faults), f"{place} row")
    faults = {at: cell for at, cell in faults.items() if at[0] >= header[0]}
    if cell := next((cell for cell in faults.values() if cell.value), None):
        raise InputError(f"{place} row {cell.row}: cell {cell.coordinate} holds the error {cell.value}. Correct it.")
    if faults:  # only another reading tells an empty cell from a formula that was never calculated
        with closing(load_workbook(path, read_only=True)) as book:
            for cell in (cell for row in _cells(book[title]) for cell in row if cell.data_type == "f"):
                if (cell.row, cell.column) in faults:
                    raise InputError(
                        f"{place} row {cell.row}: cell {cell.coordinate} holds a formula with no saved result. Open "
                        "the workbook in a spreadsheet program and save it, or store the cell as text."
                    )
    return table


def _named(name: str, sheets: dict[str, Any], path: Path) -> str:
    if title := next((title for title in sheets if folded(title) == folded(name)), None):
        return title
    raise InputError(f"{path.name} has no sheet {name!r}. {suggest(name, sheets)}")


def _likely(sheets: dict[str, Any], path: Path, role: str, wanted: Sequence[str]) -> str:
    tops = {title: top for title, sheet in sheets.items() if sheet.sheet_state == "visible" and (top := _top(sheet))}
    fitting = [title for title, top in tops.items() if named_header(top, wanted)] or list(tops)
    usual = [title for title in fitting if folded(title) in (role, *USUAL_SPLITS[role])]
    if len(usual or fitting) > 1:
        raise InputError(
            f"{path.name} has several sheets that could be meant: {', '.join(map(repr, usual or fitting))}. Name one, "
            "as in {path: …, sheet: …}, or save it as a file of its own."
        )
    title = (usual or fitting or list(sheets))[0]
    if len(tops) > 1:
        log.info("Reading the sheet %r of %s.", title, path.name)
    return title


def _top(sheet: Any) -> list[Record]:
    return list(islice((record for record in _records(sheet, {}) if record[1]), TOP))


def _cells(sheet: Any) -> Iterator[Sequence[Any]]:
    sheet.reset_dimensions()  # some programs state them wrongly, and rows would be lost
    return sheet.iter_rows()


def _records(sheet: Any, faults: dict[tuple[int, int], Any]) -> Iterator[Record]:
    """`faults` gets the cells that hold an error, and those that are stored without a value."""
    for number, row in enumerate(_cells(sheet), 1):
        for cell in row:
            if cell.data_type == "e" or (cell.value is None and cell.data_type == "n" and hasattr(cell, "row")):
                faults[cell.row, cell.column] = cell
        texts = [shown(cell.value, cell.number_format) for cell in row]
        while texts and not texts[-1]:
            texts.pop()
        yield number, texts
