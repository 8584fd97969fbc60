"""JSON and JSON lines. Not through Arrow, which makes dates of text and refuses columns of mixed types."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from actors.errors import InputError
from pipeline.data.config import DataSource
from pipeline.data.encodings import encoding_of, lines
from pipeline.data.limits import MAX_DEPTH, Located, check_row, numbered, too_deep
from pipeline.data.table import Table

_WRAPPERS = ("data", "rows", "records", "examples", "items")


def read_json(path: Path, source: DataSource, role: str, wanted: Sequence[str]) -> Table:
    """What the file holds decides, because people use the two extensions for each other."""
    encoding = encoding_of(path.read_bytes(), path.name, source.encoding)
    with path.open(encoding=encoding) as file:
        start = file.read(2**16).lstrip()
    first_line = start.partition("\n")[0].strip()
    may_be_one = first_line.startswith("{") and path.suffix.lower() == ".json" and not _has_several_rows(start)
    if start.startswith("[") or first_line == "{" or may_be_one:
        rows = None
        with suppress(_MoreThanOne):
            rows = _unwrapped(_parse(path.read_text(encoding), path, 1, whole=may_be_one and first_line != "{"), wanted)
        if rows is not None:
            return Table.of(numbered(rows, path.name))
    return Table.of((f"{path.name} line", _by_line(path, encoding)))


def _has_several_rows(start: str) -> bool:
    return re.search(r"\}\s*\n\s*\{", start) is not None


class _MoreThanOne(Exception):
    """What looked like one document is several, so perhaps one a line."""


class _RepeatedKey(Exception):
    """With the key, and the object that has it."""


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        raise _RepeatedKey(Counter(key for key, _ in pairs).most_common(1)[0][0], values)
    return values


_DECODER = json.JSONDecoder(object_pairs_hook=_object)


def _unwrapped(document: Any, wanted: Sequence[str]) -> list[Any]:
    if isinstance(document, list):
        return document
    if rows := _as_pandas_writes(document) or _by_column(document, wanted):
        return rows
    lists = [document[key] for key in _WRAPPERS if isinstance(document.get(key), list)]
    return lists[0] if len(lists) == 1 and not document.keys() & wanted else [document]


def _as_pandas_writes(document: dict[str, Any]) -> list[Any]:
    """With `orient` split, columns, which is its default, or index."""
    names, cells, values = document.get("columns"), document.get("data"), list(document.values())
    if isinstance(names, list) and isinstance(cells, list) and _are_lists_of_one_length([names, *cells]):
        return [dict(zip(map(str, names), row, strict=True)) for row in cells]
    if not values or not all(isinstance(each, dict) and each.keys() == values[0].keys() for each in values):
        return []
    if all(map(str.isdecimal, values[0])):
        return [{name: column[index] for name, column in document.items()} for index in values[0]]
    return values if all(map(str.isdecimal, document)) else []


def _by_column(document: dict[str, Any], wanted: Sequence[str]) -> list[Any]:
    """As `Dataset.to_dict` gives them. A list of messages is one prompt, and no column."""
    if not _are_lists_of_one_length(list(document.values())):
        return []
    if not any(isinstance(value, str | list) for name in wanted for value in document.get(name, ())):
        return []
    return [dict(zip(document, row, strict=True)) for row in zip(*document.values(), strict=True)]


def _are_lists_of_one_length(values: list[Any]) -> bool:
    return all(isinstance(each, list) and len(each) == len(values[0]) for each in values)


def _by_line(path: Path, encoding: str) -> Located:
    for number, line in enumerate(lines(path, encoding), 1):
        if line := line.rstrip().lstrip("\ufeff"):  # joined files have a mark at each seam
            row = _parse(line, path, number)
            if line.count("[") + line.count("{") > MAX_DEPTH:
                check_row(row, f"{path.name} line {number}")
            yield number, row


def _parse(text: str, path: Path, first_line: int, whole: bool = False) -> Any:
    try:
        return _DECODER.decode(text)
    except _RepeatedKey as error:
        where = path.name if "\n" in text else f"{path.name} line {first_line}"
        raise InputError(
            f"{where} gives the key {error.args[0]!r} twice in {error.args[1]!r:.80}. Remove one."
        ) from None
    except RecursionError:
        raise too_deep(
            f"{path.name}, from line {first_line} on," if "\n" in text else f"{path.name} line {first_line}"
        ) from None
    except ValueError as error:
        line, cause = first_line + getattr(error, "lineno", 1) - 1, getattr(error, "msg", error)
        if cause == "Extra data" and whole:
            raise _MoreThanOne from None
        fix = "Correct it: JSON has no comments, no single quotes and no comma before a closing bracket."
        if cause == "Extra data":
            fix = "Put each row on one line, or all in one list."
        raise InputError(f"{path.name} line {line} is not JSON: {cause}. {fix}") from None
