"""How large and how deep a row may be."""

from collections.abc import Iterator
from typing import Any

from actors.errors import InputError

MAX_ROW = 16 * 2**20  # characters
MAX_DEPTH = 64
MAX_COLUMNS = 4096

Located = Iterator[tuple[int, Any]]  # rows, each after its number
Source = tuple[str, Located]  # and what goes before that number in a message, such as "a.csv line"


def too_large(where: str) -> InputError:
    return InputError(f"{where} is over the limit of {MAX_ROW:,} characters a row. Shorten or remove it.")


def too_deep(where: str) -> InputError:
    return InputError(f"{where} is nested past the limit of {MAX_DEPTH} levels. Flatten or remove it.")


def check_row(row: Any, where: str) -> None:
    size, level = 0, [row]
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
            return
        level = inner
    raise too_deep(where)


def numbered(rows: Any, name: str, first: int = 1) -> Source:
    """For rows that were not measured as they were read."""

    def checked() -> Located:
        for number, row in enumerate(rows, first):
            check_row(row, f"{name} row {number}")
            yield number, row

    return f"{name} row", checked()
