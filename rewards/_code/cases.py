"""Reading a row's tests from the shapes that data sets use, and splitting them into steps that pass or fail singly."""

import ast
import builtins
import json
import symtable
import sys
import textwrap
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from .source import IMPORTS, bound_names, called_names, fenced_blocks, is_main_guard, parse, try_parse

SETUP_COLUMNS = ("test_imports", "test_setup_code")  # MBPP uses these names.
_INPUT_KEYS = ("input", "inputs", "stdin")
_OUTPUT_KEYS = ("output", "outputs", "stdout", "expected_output", "expected")

_MODULES = {name: name for name in (*sys.stdlib_module_names, "pytest", "numpy", "solution")} | {"np": "numpy"}
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


@dataclass(frozen=True)
class ScriptStep:
    """Source that the tester runs as a unit. Only steps of the kind `test` count towards the score."""

    source: str
    kind: Literal["test", "setup", "import"]


@dataclass(frozen=True)
class TestScript:
    steps: tuple[ScriptStep, ...]
    names: tuple[str, ...]  # The tests take these names from the solution.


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
        filled = {key: value for key, value in test.items() if value is not None}
        test = [next((filled[key] for key in keys if key in filled), None) for keys in (_INPUT_KEYS, _OUTPUT_KEYS)]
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


def read_script(tests: str | list[str], setup: str, entry_point: str) -> TestScript:
    """Split tests into steps. Each list item is a test, as is each assert, test function or method in a string."""
    items = [parse(textwrap.dedent(item).strip()).body for item in ([tests] if isinstance(tests, str) else tests)]
    preparation = parse(setup).body
    functions = (node for body in (preparation, *items) for node in body if isinstance(node, _FUNCTIONS))
    helpers = {function.name for function in functions if _asserts(function)}
    steps = [ScriptStep(ast.unparse(node), _setup_kind(node)) for node in preparation]
    for body in items:
        parts = list(_steps(body, helpers, entry_point))
        if isinstance(tests, list) and any(part.kind == "test" for part in parts):
            whole = ScriptStep("\n".join(part.source for part in parts if part.kind != "import"), "test")
            parts = [*(part for part in parts if part.kind == "import"), whole]
        steps += parts
    if not any(step.kind == "test" for step in steps):
        raise ValueError("check(candidate) has no entry point" if "check" in helpers else "there is no assert or test")
    names, imports = _requirements("\n".join(step.source for step in steps), entry_point)
    if not names:
        raise ValueError("they call nothing that a completion could define")
    return TestScript((*imports, *steps), tuple(sorted(names)))


def _steps(body: list[ast.stmt], helpers: set[str], entry_point: str) -> Iterator[ScriptStep]:
    body = [inner for node in body for inner in (node.body if is_main_guard(node) else [node])]  # type: ignore[attr-defined]
    called = {name for node in body for name in called_names(node)}
    calls = []  # Test functions are called last, when everything is defined.
    for node in body:
        match node:
            case ast.Assert(test=ast.Constant()) | ast.Expr(ast.Constant()):
                pass
            case ast.Expr(ast.Call(ast.Attribute(ast.Name("unittest" | "pytest"), "main"))):
                pass
            case ast.Expr(ast.Compare()):
                yield ScriptStep(f"assert {ast.unparse(node)}", "test")
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                yield ScriptStep(ast.unparse(node), "setup")
                calls += _test_calls(node, entry_point) if node.name not in called else []
            case _:
                is_test = _asserts(node) or (called_names(node) & helpers and not isinstance(node, ast.Assign))
                yield ScriptStep(ast.unparse(node), "test" if is_test else _setup_kind(node))
    yield from (ScriptStep(call, "test") for call in calls)


def _test_calls(node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef, entry_point: str) -> list[str]:
    """Return the calls that run the tests which a function or class defines."""
    if isinstance(node, ast.ClassDef):
        is_suite = node.name.startswith("Test") or any("TestCase" in ast.unparse(base) for base in node.bases)
        methods = [item.name for item in node.body if isinstance(item, _FUNCTIONS) and item.name.startswith("test")]
        return [f"__run_method__({node.name}, {name!r})" for name in methods if is_suite]
    if node.name.startswith("test"):
        decorators = "".join(map(ast.unparse, node.decorator_list))
        required = node.args.args[: len(node.args.args) - len(node.args.defaults)]
        if fixtures := [argument.arg for argument in required if argument.arg not in decorators]:
            raise ValueError(f"{node.name} needs the fixture {fixtures[0]}, and fixtures are not supported")
        return [f"__run_function__({node.name})"]
    if node.name == "check" and (entry_point or not node.args.args):
        return [f"check({entry_point if node.args.args else ''})"]
    return []


def _asserts(statement: ast.stmt) -> bool:
    for node in ast.walk(statement):
        match node:
            case ast.Assert() | ast.Raise():
                return True
            case ast.Call(ast.Attribute(attr=name) | ast.Name(name)) if name.startswith("assert") or name == "raises":
                return True
    return False


def _setup_kind(node: ast.stmt) -> Literal["setup", "import"]:
    return "import" if isinstance(node, IMPORTS) and getattr(node, "module", "") != "solution" else "setup"


def _requirements(source: str, entry_point: str) -> tuple[set[str], list[ScriptStep]]:
    """Return the names that only the solution can supply, and imports for modules that the tests assume."""
    tree = parse(source)
    nodes = list(ast.walk(tree))
    free = _global_reads(symtable.symtable(source, "tests", "exec")) - bound_names(tree)
    owners = {(n.value.id, n.attr) for n in nodes if isinstance(n, ast.Attribute) and isinstance(n.value, ast.Name)}
    modules = free & {owner for owner, _ in owners} & _MODULES.keys()
    names = {name for name in free - modules - vars(builtins).keys() if not name.startswith("__")}
    names |= {attribute for owner, attribute in owners if owner == "solution" and attribute not in free}
    imported = (node.names for node in nodes if isinstance(node, ast.ImportFrom) and node.module == "solution")
    names |= {alias.name for aliases in imported for alias in aliases} - {"*"}
    names |= {entry_point} & free
    if not names:  # The task may be named like a built-in, as in `assert sum(10, 15) == 6`.
        built_ins = free & vars(builtins).keys()
        calls = (called_names(node) for node in nodes if isinstance(node, ast.Call))
        names = next((called for called in calls if len(called) == 1 and called <= built_ins), set())
    return names, [ScriptStep(f"import {_MODULES[name]} as {name}", "import") for name in sorted(modules)]


def _global_reads(table: symtable.SymbolTable) -> set[str]:
    names = {symbol.get_name() for symbol in table.get_symbols() if symbol.is_referenced() and symbol.is_global()}
    return names.union(*map(_global_reads, table.get_children()))
