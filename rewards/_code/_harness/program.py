"""Running a completion's code as a script."""

import sys
from io import BufferedReader
from types import ModuleType


def run(orders: BufferedReader, pieces: list[tuple[str, bool]]) -> None:
    load("__main__", pieces)


def load(name: str, pieces: list[tuple[str, bool]]) -> ModuleType:
    """A module made of pieces of source, each marked with whether it has to succeed."""
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = "solution.py"
    for source, required in pieces:
        try:
            exec(compile(source, module.__file__, "exec"), vars(module))
        except Exception:
            if required:
                raise
    return module
