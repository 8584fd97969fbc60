"""Importing torch and TRL in less time."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def gc_paused() -> Iterator[None]:
    """These imports make a million objects and no garbage. Searching them for cycles takes a fifth of their time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()  # With the next line, this moves the new objects to the oldest generation without a search.
        gc.unfreeze()
        if was_enabled:
            gc.enable()
