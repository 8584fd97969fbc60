"""Running a completion's code as a script."""

import sys
from io import BufferedReader
from types import ModuleType


def run(control_stream: BufferedReader, pieces: list[tuple[str, bool]]) -> None:
    load("__main__", pieces)


def load(name: str, pieces: list[tuple[str, bool]]) -> ModuleType:
    """Build a module from pieces of source. An error is raised only from a piece that is marked as required."""
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = "solution.py"
    for source, required in pieces:
        try:
            exec(compile(source, module.__file__, "exec"), vars(module))
        except Exception:
            if required:
                raise
    return module
