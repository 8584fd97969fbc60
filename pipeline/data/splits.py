"""Reads splits in the notation of datasets: `train`, `train[:5]`, `train[-10%:]`, `train+test`."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass

from actors.errors import InputError, suggest
from pipeline.data.config import USUAL_SPLITS
from pipeline.data.table import Table

_SLICE = re.compile(r"([^\[\]]+)(?:\[(-?\d+%?)?:(-?\d+%?)?\])?")


@dataclass(frozen=True)
class Slice:
    split: str
    start: str | None = None
    stop: str | None = None

    def rows(self, count: int) -> range:
        def index(bound: str | None) -> int | None:
            if bound is None:
                return None
            number = round(int(bound[:-1]) * count / 100) if bound.endswith("%") else int(bound)
            return count if number == 0 and bound.startswith("-") else number

        return range(count)[index(self.start) : index(self.stop)]

    def of(self, table: Table) -> Table:
        return table.take(self.rows(len(table))) if self.start or self.stop else table


def read_splits(text: str | None, names: Collection[str], role: str, read: Callable[[Slice], Table]) -> Table:
    """Read the slices that `text` asks for among the splits in `names`. The default is the role's usual split."""
    usual = USUAL_SPLITS[role]
    slices = []
    for part in (text or next((name for name in usual if name in names), usual[-1])).split("+"):
        found = _SLICE.fullmatch(part.replace(" ", ""))
        if not found:
            raise InputError(f"cannot read the split {text!r}. Write it as train, train[:100] or train[90%:].")
        if found[1] not in names:
            raise InputError(f"there is no split {found[1]!r}; set data.{role}.split. {suggest(found[1], names)}")
        slices.append(Slice(*found.groups()))
    return Table.joined(list(map(read, slices)))
