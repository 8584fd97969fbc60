"""Reading a row's tests from the shapes that data sets store them in."""

import ast
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from .source import IMPORTS, fenced_blocks, parse, try_parse
from .steps import TestScript, read_script

SETUP_COLUMNS = ("test_imports", "test_setup_code")  # MBPP uses these names.
_INPUT_KEYS = ("input", "inputs", "stdin")
_OUTPUT_KEYS = ("output", "outputs", "stdout", "expected_output", "expected")


@dataclass(frozen=True)
class RowTests:
    """A row's tests, which are either a script or pairs of input and output."""

    script: TestScript | None = None
    pairs: tuple[tuple[str, str], ...] = ()
    starter: str = ""  # This is the prompt's code, if it ends in a function to complete.
    shared: tuple[str, ...] = ()  # The solution may use these imports and classes of the setup.

    @property
    def count(self) -> int:
        """The number of steps that are timed separately, including the setup."""
        return len(self.script.steps if self.script else self.pairs)


def read_tests(row: Mapping[str, Any], column: str, setup_column: str | None, entry_point_column: str) -> RowTests:
    """Read a row's tests, or raise a ValueError that says why they cannot be used."""
    try:
        tests = _decode_cell(row.get(column))
        if not tests or not isinstance(tests, str | list | Mapping):
            raise ValueError("the cell is empty, or holds neither text nor a list")
        if isinstance(tests, Mapping) or not all(isinstance(test, str) for test in tests):
            return RowTests(pairs=_pairs(tests))
        setup_columns = [setup_column] if setup_column else SETUP_COLUMNS
        setup = "\n".join(_lines(_decode_cell(row.get(name))) for name in setup_columns)
        entry_point = _lines(row.get(entry_point_column)).strip()
        starter, helpers = _starter(row.get("prompt"), entry_point)
        shared = (ast.unparse(node) for node in parse(setup).body if isinstance(node, (*IMPORTS, ast.ClassDef)))
        return RowTests(read_script(tests, f"{helpers}\n{setup}", entry_point), starter=starter, shared=tuple(shared))
    except (SyntaxError, ValueError, RecursionError) as error:
        cause = f"they are not valid Python ({error.msg})" if isinstance(error, SyntaxError) else error
        raise ValueError(f"the tests in column {column!r} cannot be used: {cause}") from error


def _decode_cell(cell: Any) -> Any:
    """Turn a cell into plain Python values. A CSV cell holds a list as JSON, or as Python prints it."""
    if isinstance(cell, str) and cell.lstrip()[:1] in ("[", "{"):
        with suppress(ValueError):
            return json.loads(cell)
        with suppress(SyntaxError, ValueError, TypeError):
            return ast.literal_eval(ast.unparse(parse(cell.strip())))
    if isinstance(cell, tuple):
        return list(cell)
    return cell.tolist() if hasattr(cell, "tolist") else cell


def _lines(value: object) -> str:
    if isinstance(value, list):
        return "\n".join(map(str, value))
    return value if isinstance(value, str) else ""


def _pairs(tests: Any) -> tuple[tuple[str, str], ...]:
    if isinstance(tests, Mapping):
        inputs, outputs = _input_and_output(tests)
        if not (isinstance(inputs, list) and isinstance(outputs, list)):
            inputs, outputs = [inputs], [outputs]
        if not inputs or len(inputs) != len(outputs):
            raise ValueError(f"there are {len(inputs)} inputs and {len(outputs)} outputs")
        tests = list(zip(inputs, outputs, strict=True))
    return tuple((_as_stream(given), _as_stream(expected)) for given, expected in map(_input_and_output, tests))


def _input_and_output(test: Any) -> tuple[Any, Any]:
    if isinstance(test, Mapping):
        if test.get("fn_name") or test.get("testtype") == "functional":
            raise ValueError("they hold a function's arguments, not a program's input; write them as asserts")
        test = [
            next((test[key] for key in keys if test.get(key) is not None), None) for keys in (_INPUT_KEYS, _OUTPUT_KEYS)
        ]
    if not isinstance(test, list | tuple) or len(test) != 2 or test[1] is None:
        raise ValueError("each must be Python source, or a pair with the keys `input` and `output`")
    return test[0], test[1]


def _as_stream(value: object) -> str:
    return str(value) if isinstance(value, int | float) else _lines(value)


def _starter(prompt: Any, entry_point: str) -> tuple[str, str]:
    """Return a HumanEval prompt's code, and the helpers above the function to complete, which tests may call."""
    text = prompt[-1].get("content") if isinstance(prompt, list) and prompt else prompt
    if not entry_point or not isinstance(text, str):
        return "", ""
    for source in [text, *fenced_blocks(text)]:
        match try_parse(source):
            case ast.Module([*above, ast.FunctionDef(name=name, body=body)]) if name == entry_point and _is_stub(body):
                return source, "\n".join(map(ast.unparse, above))
    return "", ""


def _is_stub(body: list[ast.stmt]) -> bool:
    return all(
        isinstance(node, (ast.Pass, *IMPORTS)) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))
        for node in body
    )
