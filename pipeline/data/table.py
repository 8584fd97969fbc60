"""The table that every reader returns, the lists and objects inside its cells, and the limits on a row's size."""

import ast
import json
import re
import warnings
from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from actors.errors import InputError, suggest

Columns = dict[str, list[Any]]
Rows = Mapping[str, dict[str, Any]]  # each row, by where it stands, such as "a.csv line 3"

MAX_ROW = 16 * 2**20  # characters
MAX_DEPTH = 64
MAX_COLUMNS = 4096
_PER_PLACE = 2**40  # more than any file has lines
_ABSENT = object()
# Matches what NumPy prints and Python cannot parse. Strings are matched first, so that nothing inside them changes.
_NUMPY = re.compile(
    r"""("(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')|(\})(?=\s+\{)|\barray(?=\()|,\s*dtype=object(?=\))""", re.DOTALL
)


def folded(name: object) -> str:
    """Return text in lower case and without stray spaces, for comparing names."""
    return " ".join(str(name).split()).lower()


@dataclass(frozen=True)
class Table:
    """Rows, held by column, which takes far less memory than a dict per row."""

    places: tuple[str, ...]  # what precedes a row's number in messages, such as "a.csv line", for each file
    numbers: Sequence[int]  # each row's number in its place, plus `_PER_PLACE` for each earlier place
    written: Columns  # the columns under their names in the source, which is what a run's digest covers
    columns: Columns  # the columns under those names and their aliases, which share the column's list
    corrections: tuple[str, ...] = ()  # how these rows are now read differently than for a digest of version 1
    has_filled_keys: bool = False  # Arrow gives every nested object the keys of all the others, set to None.

    @classmethod
    def of(cls, place: str, rows: Iterable[tuple[int, Any]]) -> "Table":
        """Build a table from numbered rows. A row gets None in the columns for which it has no value."""
        numbers = array("q")
        columns: Columns = {}
        for number, row in rows:
            if type(row) is not dict and not isinstance(row, Mapping):
                raise InputError(f'{place} {number} is not a row of named columns, such as {{"prompt": "…"}}.')
            if not row.keys() <= columns.keys():
                if len(row.keys() | columns.keys()) > MAX_COLUMNS:
                    raise InputError(f"{place} {number} passes the limit of {MAX_COLUMNS} columns. Remove some.")
                columns |= {name: [None] * len(numbers) for name in row if name not in columns}
            for name, values in columns.items():
                values.append(row.get(name))
            numbers.append(number)
        return cls((place,), numbers, columns, columns)

    @classmethod
    def of_unchecked(cls, name: str, rows: Iterable[Any], first: int = 1, has_filled_keys: bool = False) -> "Table":
        """Build a table from rows that have no line numbers, and whose size was not checked as they were read."""
        checked = ((number, validate_row(row, f"{name} row {number}")) for number, row in enumerate(rows, first))
        return replace(cls.of(f"{name} row", checked), has_filled_keys=has_filled_keys)

    @classmethod
    def joined(cls, tables: Sequence["Table"]) -> "Table":
        """Concatenate tables. Rows get None in the columns that their own table lacks."""
        if len(tables) == 1:
            return tables[0]
        places: list[str] = []
        numbers = array("q")
        columns: Columns = {name: [] for table in tables for name in table.written}
        for table in tables:
            numbers.extend(number + len(places) * _PER_PLACE for number in table.numbers)
            for place in table.places:
                places.append(f"(part {len(places) + 1}) {place}" if place in places else place)
            for name, values in columns.items():
                values += table.written.get(name) or [None] * len(table)
        whole = cls(tuple(places), numbers, columns, columns, (), any(table.has_filled_keys for table in tables))
        return whole.corrected(*(correction for table in tables for correction in table.corrections))

    def __len__(self) -> int:
        return len(self.numbers)

    def where(self, index: int) -> str:
        place, number = divmod(self.numbers[index], _PER_PLACE)
        return f"{self.places[place]} {number}"

    def row(self, index: int) -> dict[str, Any]:
        return {name: values[index] for name, values in self.columns.items()}

    def by_place(self) -> Rows:
        """Return a view that builds each row when it is asked for."""
        return _ByPlace(self)

    def corrected(self, *corrections: str) -> "Table":
        """Note how these rows are now read differently, so that a resumed run can explain its changed digest."""
        return replace(self, corrections=tuple(dict.fromkeys((*self.corrections, *corrections))))

    def take(self, indices: Sequence[int]) -> "Table":
        lists = {id(values): values for values in (*self.written.values(), *self.columns.values())}
        taken = {key: [values[index] for index in indices] for key, values in lists.items()}
        written = {name: taken[id(values)] for name, values in self.written.items()}
        columns = {name: taken[id(values)] for name, values in self.columns.items()}
        numbers = array("q", (self.numbers[index] for index in indices))
        return replace(self, numbers=numbers, written=written, columns=columns)

    def also_named(self, wanted: Sequence[str]) -> "Table":
        """Alias each column in lower case and as `wanted` spells it. A dotted name reaches inside another column."""
        columns = {name: values for name, values in self.columns.items() if name != "" or any(values)}
        alike: dict[str, dict[int, list[Any]]] = defaultdict(dict)
        for name, values in columns.items():
            alike[folded(name)][id(values)] = values
        for name in (*alike, *wanted):
            if folded(name) in alike and (values := _merge_columns(list(alike[folded(name)].values()))):
                columns[name] = values
        for name in wanted:
            if name not in columns and (values := _nested_column(columns, name)):
                columns[name] = values
        return replace(self, columns=columns)

    def prompts(self, name: str) -> list[Any]:
        """Return the prompt column, or say which column may have been meant."""
        if name in self.columns:
            return self.columns[name]
        alike = " or ".join(repr(other) for other in self.written if folded(other) == folded(name))
        if alike:
            raise InputError(f"{self.where(0)}: {name!r} could be {alike}. Set data.prompt_column to one of them.")
        objects = {outer: values[0] for outer, values in self.written.items() if isinstance(values[0], dict)}
        inner = [f"{outer}.{each}" for outer, value in objects.items() for each in value]
        advice = suggest(name, [*map(str, self.written), *inner])
        raise InputError(f"{self.where(0)} has no column {name!r}; set data.prompt_column. {advice}")


class _ByPlace(Rows):
    def __init__(self, table: Table) -> None:
        self._table = table
        self._starts = {place: index * _PER_PLACE for index, place in enumerate(table.places)}

    def __len__(self) -> int:
        return len(self._table)

    def __iter__(self) -> Iterator[str]:
        return map(self._table.where, range(len(self)))

    def __getitem__(self, where: str) -> dict[str, Any]:
        place, _, number = where.rpartition(" ")
        return self._table.row(bisect_left(self._table.numbers, self._starts[place] + int(number)))


def too_large(where: str) -> InputError:
    return InputError(f"{where} is over the limit of {MAX_ROW:,} characters a row. Shorten or remove it.")


def too_deep(where: str) -> InputError:
    return InputError(f"{where} is nested past the limit of {MAX_DEPTH} levels. Flatten or remove it.")


def validate_row(row: Any, where: str) -> Any:
    """Return the row, unless it is too large or too deeply nested."""
    size = 0
    level = [row]
    for _ in range(MAX_DEPTH + 1):
        inner: list[Any] = []
        for value in level:
            if isinstance(value, str | bytes):
                size += len(value)
            elif isinstance(value, dict | list | tuple):
                size += len(value)
                inner += value.values() if isinstance(value, dict) else value
            if size > MAX_ROW:
                raise too_large(where)
        if not inner:
            return row
        level = inner
    raise too_deep(where)


def _merge_columns(columns: list[list[Any]]) -> list[Any]:
    """Merge columns whose names differ in case, as in rows of JSON. The result is empty if a row fills two of them."""
    if len(columns) == 1:
        return columns[0]
    merged = []
    for cells in zip(*columns, strict=True):
        given = [cell for cell in cells if cell is not None]
        if any(cell is not given[0] for cell in given):
            return []
        merged.append(given[0] if given else None)
    return merged


def _nested_column(columns: Columns, name: str) -> list[Any]:
    """Return each row's value under a dotted name, or an empty list if no row has one."""
    parts = name.split(".")
    for depth in range(len(parts) - 1, 0, -1):
        outer = ".".join(parts[:depth])
        values = [_value_at(cell, parts[depth:]) for cell in columns.get(outer) or columns.get(folded(outer)) or ()]
        if any(value is not _ABSENT for value in values):
            return [None if value is _ABSENT else value for value in values]
    return []


def _value_at(value: Any, keys: Iterable[str]) -> Any:
    for key in keys:
        if isinstance(value, str):
            with suppress(ValueError):
                value = parse_nested(value)
        if isinstance(value, Mapping):
            value = value[key] if key in value else {folded(k): v for k, v in value.items()}.get(folded(key), _ABSENT)
        elif isinstance(value, list | tuple) and key.isdecimal() and int(key) < len(value):
            value = value[int(key)]
        else:
            return _ABSENT
    return value


def parse_nested(text: str) -> Any:
    """Parse JSON, or the Python or NumPy text that pandas and datasets write to a CSV file. Raises ValueError."""
    try:
        try:
            return json.loads(text, strict=False)
        except ValueError:
            python = _NUMPY.sub(lambda found: found[1] or ("}," if found[2] else ""), text.strip())
            with warnings.catch_warnings(action="ignore"):  # Python warns of unknown backslash escapes.
                return ast.literal_eval(python)
    except (SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise ValueError(str(error)) from None


def without_arrays(value: Any) -> Any:
    """Replace NumPy's arrays and numbers with Python's lists and numbers."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list):
        return list(map(without_arrays, value))
    if isinstance(value, dict):
        return {key: without_arrays(item) for key, item in value.items()}
    return value


def without_none(value: Any) -> Any:
    """Drop the keys that hold None, at any depth."""
    if isinstance(value, list):
        return list(map(without_none, value))
    if isinstance(value, Mapping):
        return {key: without_none(item) for key, item in value.items() if item is not None}
    return value
