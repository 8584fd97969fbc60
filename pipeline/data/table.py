"""Rows, held by column, which takes far less memory than a dict each."""

from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from actors.errors import InputError, suggest
from pipeline.data.limits import MAX_COLUMNS, Source

Columns = dict[str, list[Any]]


def folded(name: object) -> str:
    """What is left of a name without its letter case and stray spaces."""
    return " ".join(str(name).split()).lower()


@dataclass(frozen=True)
class Table:
    place: str
    numbers: Sequence[int]
    written: Columns  # as the source has them, which is what a run's digest covers
    columns: Columns  # as they are used. Names for one column share its list.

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
        return cls(place, numbers, columns, columns)

    def __len__(self) -> int:
        return len(self.numbers)

    def where(self, index: int) -> str:
        return f"{self.place} {self.numbers[index]}"

    def row(self, index: int) -> dict[str, Any]:
        return {name: values[index] for name, values in self.columns.items()}

    def by_place(self) -> Mapping[str, dict[str, Any]]:
        """A view, which makes each row when it is asked for."""
        return _ByPlace(self)

    def take(self, indices: Sequence[int]) -> "Table":
        lists = {id(values): values for values in (*self.written.values(), *self.columns.values())}
        taken = {key: [values[index] for index in indices] for key, values in lists.items()}
        written, columns = (
            {name: taken[id(values)] for name, values in each.items()} for each in (self.written, self.columns)
        )
        return Table(self.place, array("q", (self.numbers[index] for index in indices)), written, columns)

    def also_named(self, wanted: Iterable[str]) -> "Table":
        """A column keeps its name, and also answers to it in lower case and as `wanted` spells it."""
        columns = {name: values for name, values in self.columns.items() if name != "" or any(values)}
        alike: dict[str, dict[int, list[Any]]] = defaultdict(dict)
        for name, values in columns.items():
            alike[folded(name)][id(values)] = values
        for name in (*alike, *wanted):
            if folded(name) in alike and (values := _as_one(list(alike[folded(name)].values()))):
                columns[name] = values
        return replace(self, columns=columns)

    def column(self, name: str, key: str) -> list[Any]:
        """`key` is the option that names it."""
        if name in self.columns:
            return self.columns[name]
        if alike := [repr(other) for other in self.written if folded(other) == folded(name)]:
            raise InputError(f"{self.where(0)}: {name!r} could be {' or '.join(alike)}. Set {key} to one of them.")
        advice = suggest(name, map(str, self.written))
        raise InputError(f"{self.where(0)} has no column {name!r}; set {key}. {advice}")


class _ByPlace(Mapping[str, dict[str, Any]]):
    def __init__(self, table: Table) -> None:
        self._table = table

    def __len__(self) -> int:
        return len(self._table)

    def __iter__(self) -> Iterator[str]:
        return map(self._table.where, range(len(self)))

    def __getitem__(self, where: str) -> dict[str, Any]:
        return self._table.row(bisect_left(self._table.numbers, int(where.rpartition(" ")[2])))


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
