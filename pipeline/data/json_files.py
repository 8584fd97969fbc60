"""JSON and JSON lines. Not through Arrow, which makes dates of text and refuses columns of mixed types."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from actors.errors import InputError
from pipeline.data.limits import MAX_DEPTH, Located, check_row, numbered, too_deep
from pipeline.data.table import Table
from pipeline.data.text import find_encoding, lines
from pipeline.data_config import DataSource

_WRAPPERS = ("data", "rows", "records", "examples", "items")


def read_json(path: Path, source: DataSource, role: str, wanted: Sequence[str]) -> Table:
    """What the file holds decides, because people use the two extensions for each other."""
    encoding = find_encoding(path, source.encoding)
    with path.open(encoding=encoding) as file:
        start = file.read(2**16).lstrip()
    first_line = start.partition("\n")[0].strip()
    is_wrapped = any(first_line[1:].lstrip().startswith(f'"{key}"') for key in _WRAPPERS)
    if start.startswith("[") or first_line == "{" or (is_wrapped and path.suffix.lower() == ".json"):
        rows = None
        with suppress(_MoreThanOne):
            rows = _unwrapped(_parse(path.read_text(encoding), path, 1, whole=is_wrapped), wanted)
        if rows is not None:
            return Table.of(numbered(rows, path.name))
    return Table.of((f"{path.name} line", _by_line(path, encoding)))


class _MoreThanOne(Exception):
    """What looked like one document is several, so perhaps one a line."""


def _unwrapped(document: Any, wanted: Sequence[str]) -> list[Any]:
    if isinstance(document, list):
        return document
    lists = [document[key] for key in _WRAPPERS if isinstance(document.get(key), list)]
    return lists[0] if len(lists) == 1 and not document.keys() & wanted else [document]


def _by_line(path: Path, encoding: str) -> Located:
    for number, line in enumerate(lines(path, encoding), 1):
        if line := line.rstrip().lstrip("\ufeff"):  # joined files have a mark at each seam
            row = _parse(line, path, number)
            if line.count("[") + line.count("{") > MAX_DEPTH:
                check_row(row, f"{path.name} line {number}")
            yield number, row


def _parse(text: str, path: Path, first_line: int, whole: bool = False) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise too_deep(
            f"{path.name}, from line {first_line} on," if "\n" in text else f"{path.name} line {first_line}"
        ) from None
    except ValueError as error:
        line, cause = first_line + getattr(error, "lineno", 1) - 1, getattr(error, "msg", error)
        if cause == "Extra data" and whole:
            raise _MoreThanOne from None
        fix = "Put each row on one line, or all in one list." if cause == "Extra data" else "Correct it."
        raise InputError(f"{path.name} line {line} is not JSON: {cause}. {fix}") from None
