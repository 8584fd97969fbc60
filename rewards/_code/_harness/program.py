"""Running a completion's code as a script."""

import builtins
import io
import os
import sys
from io import BufferedReader
from types import ModuleType
from typing import Any

_DESCRIPTORS = {"/dev/stdout": 1, "/dev/stderr": 2}


def run(control_stream: BufferedReader, pieces: list[tuple[str, bool]]) -> None:
    builtins.open = open_with_streams
    load("__main__", pieces)


def open_with_streams(file: Any, *args: Any, **keywords: Any) -> Any:
    """The sandbox has no /proc, through which the paths of the standard streams lead."""
    return io.open(os.dup(_DESCRIPTORS[file]) if file in _DESCRIPTORS else file, *args, **keywords)  # noqa: UP020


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
