"""The process of a row's tests. It alone sees the expected values, and it gives the verdicts."""

import itertools
import marshal
import os
import sys
from collections.abc import Callable
from io import BufferedReader
from types import CoroutineType, ModuleType
from typing import Any

from .channel import Link
from .start import FAILED, LOST, PASSED

_MODULE = "row_tests"


def run(orders: BufferedReader, descriptor: int, names: list[str]) -> None:
    link = _ShowingLink(descriptor, _OPERATIONS)
    tests = sys.modules[_MODULE] = ModuleType(_MODULE)
    solution = sys.modules["solution"] = ModuleType("solution")
    vars(tests).update(__run_function__=_run_function, __run_method__=_run_method)
    while True:
        source = marshal.load(orders)
        try:
            defined = link.ask("names", tuple(names))
            for module in (tests, solution):  # only the names that the tests ask for: `abs` and `math` stay theirs
                vars(module).update({name: defined[name] for name in names if name in defined})
            exec(compile(source, "tests.py", "exec"), vars(tests))
            verdict = PASSED
        except BaseException:
            verdict = FAILED
        os.write(orders.fileno(), LOST if link.lost else verdict)


class _ShowingLink(Link):
    def show(self, printed: str) -> None:
        if sys.stdout is not sys.__stdout__:
            sys.stdout.write(printed)


def _own_field(operation: Callable[..., Any]) -> Callable[..., Any]:
    """Only for public fields of the tests' own classes. Any other attribute could lead to their frames or globals."""

    def guarded(target: object, name: str, *value: object) -> Any:
        if type(target).__module__ != _MODULE or type(name) is not str or name.startswith("_") or _is_case(target):
            raise AttributeError(name)
        return operation(target, name, *value)

    return guarded


def _is_case(target: object) -> bool:
    return "unittest" in sys.modules and isinstance(target, sys.modules["unittest"].TestCase)


# What a solution may do with the callbacks, iterators and objects that a test hands to it.
_OPERATIONS: dict[str, Callable[..., Any]] = {
    "call": lambda function, args, keywords: function(*args, **dict(keywords)),
    "getattr": _own_field(getattr),
    "setattr": _own_field(setattr),
    "eq": lambda left, right: left == right,
    "lt": lambda left, right: left < right,
    "data": lambda value: next(kind(value) for kind in (dict, tuple, list, set) if isinstance(value, kind)),
    "getitem": lambda value, key: value[key],
    **{function.__name__: function for function in (iter, next, len, bool, hash)},
}


def _run_function(test: Callable[..., Any]) -> None:
    """Call a test with every combination of its `pytest.mark.parametrize` cases."""
    tables = [_cases(*mark.args[:2]) for mark in getattr(test, "pytestmark", []) if mark.name == "parametrize"]
    for cases in itertools.product(*tables):
        result = test(**{name: value for case in cases for name, value in case.items()})
        if type(result) is CoroutineType:
            import asyncio

            asyncio.run(result)


def _cases(names: Any, rows: Any) -> list[dict[str, Any]]:
    single = isinstance(names, str) and "," not in names
    names = names.replace(",", " ").split() if isinstance(names, str) else names
    values = (row.values if type(row).__name__ == "ParameterSet" else [row] if single else row for row in rows)
    return [dict(zip(names, row, strict=True)) for row in values]


def _run_method(kind: type, name: str) -> None:
    import unittest

    if issubclass(kind, unittest.TestCase):
        result = unittest.TestSuite([kind(name)]).run(unittest.TestResult())
        assert result.testsRun and result.wasSuccessful() and not result.skipped
        return
    case = kind()
    if setup := getattr(case, "setup_method", None):
        setup(*[getattr(case, name)][: setup.__code__.co_argcount - 1])
    _run_function(getattr(case, name))
