"""Reads JSON and JSON Lines. Arrow is not used, because it turns text into dates and refuses columns of mixed types."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from actors.errors import InputError
from pipeline.data.config import DataSource
from pipeline.data.encodings import encoding_of, lines
from pipeline.data.table import MAX_DEPTH, Table, too_deep, validate_row

_WRAPPERS = ("data", "rows", "records", "examples", "items")


def read_json(path: Path, source: DataSource, role: str, wanted: Sequence[str]) -> Table:
    """Read one document or one row per line. The content decides, because people mix up the two extensions."""
    encoding = encoding_of(path.read_bytes(), path.name, source.encoding)
    with path.open(encoding=encoding) as file:
        start = file.read(2**16).lstrip()
    first_line = start.partition("\n")[0].strip()
    has_several_rows = re.search(r"\}\s*\n\s*\{", start)
    may_be_one = first_line.startswith("{") and path.suffix.lower() == ".json" and not has_several_rows
    if start.startswith("[") or first_line == "{" or may_be_one:
        with suppress(_MoreThanOne):
            document = _parse(path.read_text(encoding), path, 1, may_be_lines=may_be_one and first_line != "{")
            return Table.of_unchecked(path.name, _unwrapped(document, wanted))
    return Table.of(f"{path.name} line", _by_line(path, encoding))


class _MoreThanOne(Exception):
    """The text looked like one document but holds several, so it may be JSON Lines."""


class _RepeatedKey(Exception):
    """Its arguments are the repeated key and the object that has it."""


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        raise _RepeatedKey(Counter(key for key, _ in pairs).most_common(1)[0][0], values)
    return values


_DECODER = json.JSONDecoder(object_pairs_hook=_object)


def _unwrapped(document: Any, wanted: Sequence[str]) -> list[Any]:
    if isinstance(document, list):
        return document
    rows = _as_pandas_writes(document) or _by_column(document, wanted)
    if rows:
        return rows
    lists = [document[key] for key in _WRAPPERS if isinstance(document.get(key), list)]
    return lists[0] if len(lists) == 1 and not document.keys() & wanted else [document]


def _as_pandas_writes(document: dict[str, Any]) -> list[Any]:
    """Return the rows that pandas wrote with `orient` "split", "columns" (its default) or "index"."""
    names, cells, values = document.get("columns"), document.get("data"), list(document.values())
    if isinstance(names, list) and isinstance(cells, list) and _are_lists_of_one_length([names, *cells]):
        return [dict(zip(map(str, names), row, strict=True)) for row in cells]
    if not values or not all(isinstance(each, dict) and each.keys() == values[0].keys() for each in values):
        return []
    if all(map(str.isdecimal, values[0])):
        return [{name: column[index] for name, column in document.items()} for index in values[0]]
    return values if all(map(str.isdecimal, document)) else []


def _by_column(document: dict[str, Any], wanted: Sequence[str]) -> list[Any]:
    """Return the rows that `Dataset.to_dict` wrote. A list of messages is one prompt, not a column."""
    if not _are_lists_of_one_length(list(document.values())):
        return []
    if not any(isinstance(value, str | list) for name in wanted for value in document.get(name, ())):
        return []
    return [dict(zip(document, row, strict=True)) for row in zip(*document.values(), strict=True)]


def _are_lists_of_one_length(values: list[Any]) -> bool:
    return all(isinstance(each, list) and len(each) == len(values[0]) for each in values)


def _by_line(path: Path, encoding: str) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(lines(path, encoding), 1):
        line = line.rstrip().lstrip("\ufeff")  # Concatenated files have a byte-order mark at each seam.
        if line:
            row = _parse(line, path, number)
            if line.count("[") + line.count("{") > MAX_DEPTH:
                validate_row(row, f"{path.name} line {number}")
            yield number, row


def _parse(text: str, path: Path, first_line: int, may_be_lines: bool = False) -> Any:
    try:
        return _DECODER.decode(text)
    except (_RepeatedKey, RecursionError) as error:
        where = path.name if "\n" in text else f"{path.name} line {first_line}"
        if isinstance(error, RecursionError):
            raise too_deep(where) from None
        key, values = error.args
        raise InputError(f"{where} gives the key {key!r} twice in {values!r:.80}. Remove one.") from None
    except ValueError as error:
        line = first_line + getattr(error, "lineno", 1) - 1
        cause = getattr(error, "msg", error)
        fix = "Correct it: JSON has no comments, no single quotes and no comma before a closing bracket."
        if cause == "Extra data":
            if may_be_lines:
                raise _MoreThanOne from None
            fix = "Put each row on one line, or all in one list."
        raise InputError(f"{path.name} line {line} is not JSON: {cause}. {fix}") from None
