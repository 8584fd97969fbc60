"""One sheet of a workbook, as its author sees it.

openpyxl's quick mode tells nothing of hidden rows and merged cells, and pads each row up to its last styled cell. Its
other mode makes an object for each cell of a merged range. So this uses the parser that is under both.
"""

import logging
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from typing import Any

from openpyxl.cell.read_only import ReadOnlyCell
from openpyxl.utils import get_column_letter
from openpyxl.worksheet._reader import FORMULA_TAG, WorkSheetParser

from actors.errors import InputError
from pipeline.data.cells import is_simple, shown
from pipeline.data.grid import Record

log = logging.getLogger("grpo")

Cells = dict[int, str]  # those with text, by column, from 1


class _Parser(WorkSheetParser):
    def parse_cell(self, element: Any) -> dict[str, Any]:
        """Only here can an empty cell be told from a formula that was never calculated."""
        cell = super().parse_cell(element)
        if cell["value"] is None and cell["data_type"] == "n" and element.find(FORMULA_TAG) is not None:
            cell["data_type"] = "f"
        return cell


class Sheet:
    """It is read once."""

    def __init__(self, sheet: Any) -> None:
        self.corrections: list[str] = []
        self._sheet = sheet
        self._hidden: set[int] = set()
        self._merged: list[Any] = []
        self._faults: dict[int, str] = {}  # by row

    def records(self) -> Iterator[Record]:
        """The rows that hold text, with no regard to what is hidden or merged."""
        return ((number, _as_list(cells)) for number, cells in self._rows() if cells)

    def records_under(self, header: Record, place: str) -> Iterator[Record]:
        rows, (start, names) = dict(self._rows()), header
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
        """A row with no text of its own is only the lower part of a tall one, so it stays empty."""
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
        value, name = cell["value"], f"cell {get_column_letter(cell['column'])}{cell['row']}"
        if cell["data_type"] == "e" and value:
            self._faults.setdefault(cell["row"], f"{name} holds the error {value}. Correct it.")
        elif cell["data_type"] == "f":
            fix = "Open the workbook in a spreadsheet program and save it, or store the cell as text."
            self._faults.setdefault(cell["row"], f"{name} holds a formula with no saved result. {fix}")
        if value is None or isinstance(value, str):
            return shown(value, None)
        number_format = ReadOnlyCell(self._sheet, **cell).number_format
        if not is_simple(value, number_format):
            self.corrections.append("numbers and times are read as shown, unless that rounds them")
        return shown(value, number_format)


def _as_list(cells: Cells) -> list[str]:
    return [cells.get(column, "") for column in range(1, max(cells, default=0) + 1)]
