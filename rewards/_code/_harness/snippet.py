"""Running the code of a call to the Python tool, as a notebook runs a cell.

All that the code prints goes to stdout, in order. Only its error goes to stderr, so that a flood cannot crowd it out.
"""

import ast
import builtins
import io
import linecache
import os
import sys
import traceback
from io import BufferedReader
from types import ModuleType

from .program import open_with_streams

_FILE = "<code>"
_FRAMES = 3
_RESERVE_BYTES = 4 << 20


def run(control_stream: BufferedReader, code: str) -> None:
    errors = os.dup(2)
    os.dup2(1, 2)
    # Nothing is buffered, because what was printed before a time-out is part of the result.
    sys.stdout = sys.stderr = io.TextIOWrapper(
        io.FileIO(1, "w", closefd=False), "utf-8", "backslashreplace", write_through=True
    )
    builtins.open = open_with_streams
    reserve = bytes(_RESERVE_BYTES)  # This leaves room to report a MemoryError.
    try:
        _evaluate(code)
    except BaseException as error:
        del reserve
        if not (isinstance(error, SystemExit) and error.code in (None, 0)):
            os.write(errors, _describe(error).encode(errors="backslashreplace"))


def _evaluate(code: str) -> None:
    module = sys.modules["__main__"] = ModuleType("__main__")
    linecache.cache[_FILE] = (len(code), None, io.StringIO(code, newline=None).readlines(), _FILE)
    tree = ast.parse(code, _FILE)
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    exec(compile(tree, _FILE, "exec"), vars(module))
    if isinstance(last, ast.Expr):
        value = eval(compile(ast.Expression(last.value), _FILE, "eval"), vars(module))
        if value is not None:
            ends_mid_line = os.pread(1, 1, max(0, os.fstat(1).st_size - 1)) not in (b"", b"\n")
            print("\n" * ends_mid_line + repr(value), file=sys.__stdout__, flush=True)


def _describe(error: BaseException) -> str:
    """The error with the last lines of the code that led to it. The frames of libraries and the harness are noise."""
    own = [line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_code.co_filename == _FILE]
    places = dict.fromkeys(f"Line {line}: {linecache.getline(_FILE, line or 0).strip()}\n" for line in own[-_FRAMES:])
    return "".join([*places, *traceback.format_exception_only(error)])
