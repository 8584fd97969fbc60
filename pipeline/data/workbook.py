"""Reads a sheet of an Excel workbook as its author sees it.

openpyxl's read-only mode says nothing of hidden rows and merged cells, and pads each row up to its last styled cell.
Its normal mode makes an object for each cell of a merged range. So this module uses the parser beneath both modes.
"""

import logging
import re
import warnings
import zipfile
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

from openpyxl import load_workbook
from openpyxl.cell.read_only import ReadOnlyCell
from openpyxl.utils import get_column_letter
from openpyxl.worksheet._reader import FORMULA_TAG, WorkSheetParser

from actors.errors import InputError, suggest, summary
from pipeline.data.cells import cell_text, is_simple
from pipeline.data.config import USUAL_SPLITS
from pipeline.data.grid import TOP_ROWS, GridRow, likely_header, named_header, table_under
from pipeline.data.table import MAX_ROW, Table, folded, too_large

log = logging.getLogger("grpo")

Cells = dict[int, str]  # the cells that hold text, by their column, counted from 1

_MAX_UNPACKED = 2**30
_CHUNK = 2**20
_END_OF_TEXT = re.compile(rb"</(?:\w+:)?(?:c|si|row)>")


def read_workbook(path: Path, sheet: str | None, role: str, wanted: Sequence[str]) -> Table:
    try:
        _validate_sizes(path)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="openpyxl")  # It warns of styles that it could not save again.
            return _read(path, sheet, role, wanted)
    except (InputError, OSError):
        raise
    except Exception as error:
        raise InputError(
            f"{path.name} is not a readable workbook ({summary(error)}). Save it as .xlsx, without a password."
        ) from None


def _validate_sizes(path: Path) -> None:
    """Refuse huge cells before openpyxl reads them, because it holds a cell's text several times over."""
    with zipfile.ZipFile(path) as archive:
        if sum(part.file_size for part in archive.infolist()) > _MAX_UNPACKED:
            raise InputError(f"{path.name} unpacks to more than the limit of 1 GiB. Save it as CSV.")
        for part in archive.infolist():
            if part.file_size > MAX_ROW and re.search("sharedStrings|worksheets/", part.filename):
                with archive.open(part) as file:
                    in_one_cell = 0
                    while chunk := file.read(_CHUNK):
                        in_one_cell = 0 if _END_OF_TEXT.search(chunk) else in_one_cell + len(chunk)
                        if in_one_cell > MAX_ROW:
                            raise too_large(f"a cell of {path.name}")


def _read(path: Path, name: str | None, role: str, wanted: Sequence[str]) -> Table:
    with closing(load_workbook(path, read_only=True, data_only=True)) as book:
        sheets = {sheet.title: sheet for sheet in book.worksheets}
        title = _named_sheet(name, sheets, path) if name else _likely_sheet(sheets, path, role, wanted)
        place = f"{path.name} ({title}) row"
        top = _Sheet(sheets[title]).top()
        sheet = _Sheet(sheets[title])
        header = named_header(top, wanted) or likely_header(top) or (0, [])
        table = table_under(header, sheet.records_under(header, place), place)
    return table.corrected(*sheet.corrections)


def _named_sheet(name: str, sheets: dict[str, Any], path: Path) -> str:
    for title in sheets:
        if folded(title) == folded(name):
            return title
    raise InputError(f"{path.name} has no sheet {name!r}. {suggest(name, sheets)}")


def _likely_sheet(sheets: dict[str, Any], path: Path, role: str, wanted: Sequence[str]) -> str:
    """Choose the only visible sheet that has the wanted columns, preferring one that is named like the split."""
    visible = {title: _Sheet(sheet).top() for title, sheet in sheets.items() if sheet.sheet_state == "visible"}
    tops = {title: top for title, top in visible.items() if top}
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


class _Parser(WorkSheetParser):
    def parse_cell(self, element: Any) -> dict[str, Any]:
        """Only here can an empty cell be told from a formula that was never calculated."""
        cell = super().parse_cell(element)
        if cell["value"] is None and cell["data_type"] == "n" and element.find(FORMULA_TAG) is not None:
            cell["data_type"] = "f"
        return cell


class _Sheet:
    """One sheet's cells as text. An instance can be read only once."""

    def __init__(self, sheet: Any) -> None:
        self.corrections: list[str] = []
        self._sheet = sheet
        self._hidden: set[int] = set()
        self._merged: list[Any] = []
        self._faults: dict[int, str] = {}  # error messages, by row

    def top(self) -> list[GridRow]:
        """Return the first rows that hold text, whether or not they are hidden or merged."""
        return list(islice(((number, _as_list(cells)) for number, cells in self._rows() if cells), TOP_ROWS))

    def records_under(self, header: GridRow, place: str) -> Iterator[GridRow]:
        rows = dict(self._rows())
        start, names = header
        hidden = [number for number, cells in rows.items() if number > start and number in self._hidden and cells]
        for number, fault in self._faults.items():
            if number >= start and number not in self._hidden:
                raise InputError(f"{place} {number}: {fault}")
        self._fill_merged(rows, start, {column for column, name in enumerate(names, 1) if name.strip()}, place)
        if hidden:
            log.warning("Hidden rows are left out: %d, from %s %d on.", len(hidden), place, hidden[0])
            self.corrections.append("hidden rows are left out")
        for number in hidden:
            rows.pop(number, None)
        return ((number, _as_list(cells)) for number, cells in rows.items())

    def _fill_merged(self, rows: dict[int, Cells], start: int, named: set[int], place: str) -> None:
        """Copy a merged cell's text to all its cells. Empty rows are skipped, because they only make a row taller."""
        numbers = sorted(number for number, cells in rows.items() if cells)
        for area in self._merged:
            text = rows.get(area.min_row, {}).get(area.min_col)
            if area.min_row <= start or not text:
                continue
            columns = {column for column in named if area.min_col <= column <= area.max_col}
            if len(named) > 1 and columns == named:
                log.warning("%s %d is a heading across all columns, and is skipped: %.60r", place, area.min_row, text)
                rows[area.min_row] = {}
            else:
                for number in numbers[bisect_left(numbers, area.min_row) : bisect_right(numbers, area.max_row)]:
                    rows[number] |= dict.fromkeys(columns, text)
            self.corrections.append("merged cells are filled")

    def _rows(self) -> Iterator[tuple[int, Cells]]:
        sheet, book = self._sheet, self._sheet.parent
        with sheet._get_source() as source:
            parser = _Parser(
                source, sheet._shared_strings, True, book.epoch, book._date_formats, book._timedelta_formats
            )
            for number, cells in parser.parse():
                if parser.row_dimensions.pop(str(number), {}).get("hidden") in ("1", "true"):
                    self._hidden.add(number)
                texts = {cell["column"]: self._text(cell) for cell in cells}
                yield number, {column: text for column, text in texts.items() if text}
        self._merged = parser.merged_cells.mergeCell if parser.merged_cells else []

    def _text(self, cell: dict[str, Any]) -> str:
        value = cell["value"]
        name = f"cell {get_column_letter(cell['column'])}{cell['row']}"
        if cell["data_type"] == "e" and value:
            self._faults.setdefault(cell["row"], f"{name} holds the error {value}. Correct it.")
        elif cell["data_type"] == "f":
            fix = "Open the workbook in a spreadsheet program and save it, or store the cell as text."
            self._faults.setdefault(cell["row"], f"{name} holds a formula with no saved result. {fix}")
        if value is None or isinstance(value, str):
            return cell_text(value, None)
        number_format = ReadOnlyCell(self._sheet, **cell).number_format
        if not is_simple(value, number_format):
            self.corrections.append("numbers and times are read as shown, unless that rounds them")
        return cell_text(value, number_format)


def _as_list(cells: Cells) -> list[str]:
    return [cells.get(column, "") for column in range(1, max(cells, default=0) + 1)]
