"""Spending less time on garbage collection."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def rare_gc() -> Iterator[None]:
    """For work that makes many objects and few cycles, such as importing torch or routing groups."""
    before = gc.get_threshold()
    gc.set_threshold(100_000)
    try:
        yield
    finally:
        gc.set_threshold(*before)
