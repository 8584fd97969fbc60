"""Lists and objects inside a cell, as Arrow, pandas and text files leave them."""

import ast
import json
import re
import warnings
from collections.abc import Mapping
from typing import Any

# A string is matched first so that nothing inside it is changed.
_NUMPY = re.compile(
    r"""("(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')|(\})(?=\s+\{)|\barray(?=\()|,\s*dtype=object(?=\))""", re.DOTALL
)


def decoded(text: str) -> Any:
    """From JSON, or from what Python or NumPy prints, which pandas and datasets put in a CSV. Raises ValueError."""
    try:
        try:
            return json.loads(text, strict=False)
        except ValueError:
            python = _NUMPY.sub(lambda found: found[1] or ("}," if found[2] else ""), text.strip())
            with warnings.catch_warnings(action="ignore"):  # about backslashes
                return ast.literal_eval(python)
    except (SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise ValueError(str(error)) from None


def without_arrays(value: Any) -> Any:
    """With lists for NumPy's arrays, and Python's numbers for its own."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list):
        return list(map(without_arrays, value))
    if isinstance(value, dict):
        return {key: without_arrays(item) for key, item in value.items()}
    return value


def without_none(value: Any) -> Any:
    """Without the keys that hold None, at any depth."""
    if isinstance(value, list):
        return list(map(without_none, value))
    if isinstance(value, Mapping):
        return {key: without_none(item) for key, item in value.items() if item is not None}
    return value
