"""Parses lists and objects inside a cell, as Arrow, pandas and text files leave them."""

import ast
import json
import re
import warnings
from collections.abc import Mapping
from typing import Any

# Matches what NumPy prints and Python cannot parse. Strings are matched first, so that nothing inside them changes.
_NUMPY = re.compile(
    r"""("(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')|(\})(?=\s+\{)|\barray(?=\()|,\s*dtype=object(?=\))""", re.DOTALL
)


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
