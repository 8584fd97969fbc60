"""Excel workbooks."""

import logging
import re
import warnings
import zipfile
from collections.abc import Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

from actors.errors import InputError, suggest, summary
from pipeline.data.config import USUAL_SPLITS, DataSource
from pipeline.data.grid import TOP, Record, likely_header, named_header, table_under
from pipeline.data.limits import MAX_ROW, too_large
from pipeline.data.table import Table, folded

log = logging.getLogger("grpo")

_MAX_UNPACKED = 2**30
_CHUNK = 2**20
_END_OF_TEXT = re.compile(rb"</(?:\w+:)?(?:c|si|row)>")


def read_workbook(path: Path, source: DataSource, role: str, wanted: Sequence[str]) -> Table:
    try:
        _check_sizes(path)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="openpyxl")  # about styles and extensions that it would not save
            return _read(path, source.sheet, role, wanted)
    except (InputError, OSError):
        raise
    except Exception as error:
        raise InputError(
            f"{path.name} is not a readable workbook ({summary(error)}). Save it as .xlsx, without a password."
        ) from None


def _check_sizes(path: Path) -> None:
    """Before openpyxl, which holds a cell's text several times over."""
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
    from openpyxl import load_workbook

    from pipeline.data.sheet import Sheet

    with closing(load_workbook(path, read_only=True, data_only=True)) as book:
        sheets = {sheet.title: sheet for sheet in book.worksheets}
        title = _named(name, sheets, path) if name else _likely(sheets, path, role, wanted)
        top, sheet, place = _top(sheets[title]), Sheet(sheets[title]), f"{path.name} ({title}) row"
        header = named_header(top, wanted) or likely_header(top) or (0, [])
        table = table_under(header, sheet.records_under(header, place), place)
    return table.corrected(*sheet.corrections)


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
    from pipeline.data.sheet import Sheet

    return list(islice(Sheet(sheet).records(), TOP))
