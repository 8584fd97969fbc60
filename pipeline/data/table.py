"""Rows, held by column, which takes far less memory than a dict each."""

from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from actors.errors import InputError, suggest
from pipeline.data.limits import MAX_COLUMNS, Source
from pipeline.data.nested import decoded

Columns = dict[str, list[Any]]

_PER_PLACE = 2**40  # more than any file has lines
_ABSENT = object()


def folded(name: object) -> str:
    """What is left of a name without its letter case and stray spaces."""
    return " ".join(str(name).split()).lower()


@dataclass(frozen=True)
class Table:
    places: tuple[str, ...]  # one for each file, such as "a.csv line"
    numbers: Sequence[int]  # each row's number in its place, plus `_PER_PLACE` for each earlier place
    written: Columns  # under the names that the source gives them, which is what a run's digest covers
    columns: Columns  # under every name that they answer to. Names for one column share its list.
    corrections: tuple[str, ...] = ()  # what the readers of version 1 digests got wrong in these rows
    has_filled_keys: bool = False  # Arrow gives every nested object the keys of all the others, with None

    @classmethod
    def of(cls, source: Source) -> "Table":
        """Every row gets every column, with None where it had no value."""
        (place, rows), numbers = source, array("q")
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
    def joined(cls, tables: Sequence["Table"]) -> "Table":
        """One after another. Rows get None in the columns that their own table lacks."""
        if len(tables) == 1:
            return tables[0]
        places, numbers = list[str](), array("q")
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

    def by_place(self) -> Mapping[str, dict[str, Any]]:
        """A view, which makes each row when it is asked for."""
        return _ByPlace(self)

    def corrected(self, *corrections: str) -> "Table":
        return replace(self, corrections=tuple(dict.fromkeys((*self.corrections, *corrections))))

    def take(self, indices: Sequence[int]) -> "Table":
        lists = {id(values): values for values in (*self.written.values(), *self.columns.values())}
        taken = {key: [values[index] for index in indices] for key, values in lists.items()}
        written, columns = (
            {name: taken[id(values)] for name, values in each.items()} for each in (self.written, self.columns)
        )
        numbers = array("q", (self.numbers[index] for index in indices))
        return replace(self, numbers=numbers, written=written, columns=columns)

    def also_named(self, wanted: Sequence[str]) -> "Table":
        """A column keeps its name, and also answers to it in lower case and as `wanted` spells it.

        A wanted name with dots makes a column of what stands there, inside another.
        """
        columns = {name: values for name, values in self.columns.items() if name != "" or any(values)}
        alike: dict[str, dict[int, list[Any]]] = defaultdict(dict)
        for name, values in columns.items():
            alike[folded(name)][id(values)] = values
        for name in (*alike, *wanted):
            if folded(name) in alike and (values := _as_one(list(alike[folded(name)].values()))):
                columns[name] = values
        for name in wanted:
            if name not in columns and (values := _nested(columns, name)):
                columns[name] = values
        return replace(self, columns=columns)

    def column(self, name: str, key: str) -> list[Any]:
        """`key` is the option that names it."""
        if name in self.columns:
            return self.columns[name]
        if alike := [repr(other) for other in self.written if folded(other) == folded(name)]:
            raise InputError(f"{self.where(0)}: {name!r} could be {' or '.join(alike)}. Set {key} to one of them.")
        objects = {outer: values[0] for outer, values in self.written.items() if isinstance(values[0], dict)}
        inner = [f"{outer}.{each}" for outer, value in objects.items() for each in value]
        advice = suggest(name, [*map(str, self.written), *inner])
        raise InputError(f"{self.where(0)} has no column {name!r}; set {key}. {advice}")


class _ByPlace(Mapping[str, dict[str, Any]]):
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


def _as_one(columns: list[list[Any]]) -> list[Any]:
    """Rows of JSON may each spell a name their own way. Empty if some row gives two values."""
    if len(columns) == 1:
        return columns[0]
    merged = []
    for cells in zip(*columns, strict=True):
        given = [cell for cell in cells if cell is not None]
        if any(cell is not given[0] for cell in given):
            return []
        merged.append(given[0] if given else None)
    return merged


def _nested(columns: Columns, name: str) -> list[Any]:
    """Empty if no row has anything under that dotted name."""
    parts = name.split(".")
    for depth in range(len(parts) - 1, 0, -1):
        outer = ".".join(parts[:depth])
        values = [_inside(cell, parts[depth:]) for cell in columns.get(outer) or columns.get(folded(outer)) or ()]
        if any(value is not _ABSENT for value in values):
            return [None if value is _ABSENT else value for value in values]
    return []


def _inside(value: Any, keys: Iterable[str]) -> Any:
    for key in keys:
        if isinstance(value, str):
            with suppress(ValueError):
                value = decoded(value)
        if isinstance(value, Mapping):
            value = value[key] if key in value else {folded(k): v for k, v in value.items()}.get(folded(key), _ABSENT)
        elif isinstance(value, list | tuple) and key.isdecimal() and int(key) < len(value):
            value = value[int(key)]
        else:
            return _ABSENT
    return value
