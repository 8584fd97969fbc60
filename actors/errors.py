"""The two errors that reach a user as a message rather than a traceback."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """The config, data, rewards or hardware cannot work. Raised before any model loads; the command exits 2."""


class RunError(RuntimeError):
    """A run that had started cannot go on. The command exits 1."""


def suggest(name: str, valid: Iterable[str]) -> str:
    """A sentence that offers the nearest valid name, or lists them all if none is near."""
    names = sorted(valid)
    if nearest := difflib.get_close_matches(name, names, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(names)}." if names else "It takes none."


def summary(error: BaseException) -> str:
    """An exception on one line."""
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text[:400]}" if text else type(error).__name__


def sentence(error: BaseException) -> str:
    """An exception's message, ending in a full stop or a question mark."""
    return str(error) if str(error).endswith((".", "?")) else f"{error}."
