"""Reads a sheet of an Excel workbook as its author sees it.

openpyxl's read-only mode says nothing of hidden rows and merged cells, and pads each row up to its last styled cell.
Its normal mode makes an object for each cell of a merged range. So this module uses the parser beneath both modes.
"""

import datetime
import logging
import math
import re
import warnings
import zipfile
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from contextlib import closing
from decimal import Decimal
from fractions import Fraction
from itertools import islice
from pathlib import Path
from typing import Any

from openpyxl import load_workbook
from openpyxl.cell.read_only import ReadOnlyCell
from openpyxl.utils import get_column_letter
from openpyxl.worksheet._reader import FORMULA_TAG, WorkSheetParser

from actors.errors import InputError, suggest, summary
from pipeline.data.config import USUAL_SPLITS
from pipeline.data.grid import TOP_ROWS, GridRow, likely_header, named_header, table_under
from pipeline.data.table import MAX_ROW, Table, folded, too_large

log = logging.getLogger("grpo")

Cells = dict[int, str]  # the cells that hold text, by their column, counted from 1

_MAX_UNPACKED = 2**30
_CHUNK = 2**20
_END_OF_TEXT = re.compile(rb"</(?:\w+:)?(?:c|si|row)>")
_DECORATION = re.compile(r'"([^"]*)"|\\(.)|\[\$([^\]-]*)[^\]]*\]|\[[^\]]*\]|[_*].')
_PLAIN_FORMAT = re.compile(r"([^0#?.]*)([#,]*[0,]*[0#])(?:\.(0*)(#*))?([^0#?,.]*)")
_FRACTION = re.compile(r"([#0] )?[?#]+/([?#]+|[1-9]\d*)")
_GROUPED_DIGITS = re.compile(r"\(?[0#]+(?:[-() /]+[0#]+)+")  # as in a telephone number
_ELAPSED = re.compile(r"\[(h+|m+|s+)\](:mm?)?(:ss?)?|(mm?)()(:ss?)")
_SECONDS = {"h": 3600, "m": 60, "s": 1}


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
        if not _is_simple(value, number_format):
            self.corrections.append("numbers and times are read as shown, unless that rounds them")
        return cell_text(value, number_format)


def _as_list(cells: Cells) -> list[str]:
    return [cells.get(column, "") for column in range(1, max(cells, default=0) + 1)]


def cell_text(value: Any, number_format: str | None) -> str:
    """Format a cell as the text that its author sees, unless that would round it."""
    number_format = number_format or ""
    if value is None or isinstance(value, str):
        return (value or "").replace("_x000D_", "\r")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime):  # How a date is shown depends on the computer, so ISO 8601 is used.
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, datetime.timedelta):
        return _duration(value, number_format.lower())
    if isinstance(value, datetime.time) and _ELAPSED.match(number_format.lower()):
        since_midnight = datetime.datetime.combine(datetime.date.min, value) - datetime.datetime.min
        return _duration(since_midnight, number_format.lower())
    if isinstance(value, datetime.time) and not value.second and "s" not in number_format.lower():
        return value.isoformat("minutes")
    if isinstance(value, int | float):
        number = _decimal(value)
        forms = (form(number, number_format) for form in (_with_decimals, _as_fraction, _in_groups))
        in_full = f"{(number * 100).normalize():f}%" if _is_percent(number_format) else f"{number:f}"
        return next(filter(None, forms), in_full)
    return str(value)


def _is_simple(value: Any, number_format: str) -> bool:
    """Whether the cell is a date, a time of day, or a number whose format has room for all its decimals."""
    if type(value) in (int, float):
        return number_format in ("General", "@") or bool(_with_decimals(_decimal(value), number_format))
    return not isinstance(value, datetime.timedelta) and not _ELAPSED.match(number_format.lower())


def _decimal(value: float) -> Decimal:
    return Decimal(f"{value:.15g}" if isinstance(value, float) else value)


def _sign(value: Decimal | float) -> str:
    return "-" if value < 0 else ""


def _pattern(number_format: str) -> str:
    return _DECORATION.sub(lambda found: found[1] or found[2] or found[3] or "", number_format.partition(";")[0])


def _is_percent(number_format: str) -> bool:
    return "%" in _DECORATION.sub("", number_format)


def _with_decimals(value: Decimal, number_format: str) -> str | None:
    """Apply a format of zeros, decimals, thousands, percentages and units. Return None if it would round."""
    parts = _PLAIN_FORMAT.fullmatch(_pattern(number_format))
    if not parts:
        return None
    before, digits, fixed, optional, after = parts.groups("")
    size = abs(value) * (100 if _is_percent(number_format) else 1)
    units, _, decimals = format(size, ",f" if "," in digits else "f").partition(".")
    decimals = decimals.rstrip("0").ljust(len(fixed), "0")
    if len(decimals) > len(fixed + optional):
        return None
    number = f"{units.zfill(digits.count('0'))}.{decimals}".rstrip(".")
    return f"{_sign(value)}{before}{number}{after}".strip()


def _as_fraction(value: Decimal, number_format: str) -> str | None:
    parts = _FRACTION.fullmatch(_pattern(number_format).strip())
    if not parts:
        return None
    size = Fraction(abs(value))
    below = int(parts[2]) if parts[2].isdecimal() else size.limit_denominator(10 ** len(parts[2]) - 1).denominator
    above = round(size * below)
    if not math.isclose(above / below, size, rel_tol=1e-14):
        return None
    whole, rest = divmod(above, below)
    if not rest:
        return f"{_sign(value)}{whole}"
    return _sign(value) + (f"{whole} {rest}/{below}" if parts[1] and whole else f"{above}/{below}")


def _in_groups(value: Decimal, number_format: str) -> str | None:
    pattern = _pattern(number_format)
    digits = f"{value:f}".zfill(pattern.count("0"))
    room = pattern.count("0") + pattern.count("#")
    if not _GROUPED_DIGITS.fullmatch(pattern) or not digits.isdecimal() or len(digits) != room:
        return None
    return re.sub("[0#]", "{}", pattern).format(*digits)


def _duration(value: datetime.timedelta, number_format: str) -> str:
    """Format a duration from the format's largest unit down to its smallest, or further if the value needs that."""
    parts = _ELAPSED.search(number_format)
    written = [unit.lstrip(":") for unit in parts.groups() if unit] if parts else ["h", "mm"]
    first = written[0]
    seconds = Decimal(f"{abs(value.total_seconds()):.3f}")
    count, rest = divmod(seconds, _SECONDS[first[0]])
    text = f"{count:f}".zfill(len(first))
    for unit, size in _SECONDS.items():
        if size < _SECONDS[first[0]] and (rest or any(each[0] == unit for each in written)):
            count, rest = divmod(rest, size)
            text += f":{count:02f}"
    return _sign(value.total_seconds()) + text + f"{rest:f}".strip("0").rstrip(".")
