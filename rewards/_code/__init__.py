"""A reward for Python code that passes a row's tests.

rows        finds a row's tests in the columns and shapes that data sets use
script      splits tests that are written in Python into steps
cases       reads tests that are inputs and outputs, of a program or of a function
leetcode    supplies the names that LeetCode imports, and reads tests of a `class Solution`
source      finds the code in a completion, and parses Python without running it
runner      runs the tests, keeps the time limits and computes the score
sandbox     starts one process, isolated by bubblewrap, and stops it
seccomp     lists the system calls that the process may not make
_harness    is the code that runs inside the sandbox
"""

import dataclasses
import functools
import math
import pickle
from collections.abc import Mapping, Sequence
from typing import Any

from .._failure import Failed, Unavailable
from .._text import Completion, FinishReasons, cut_off, final_turns, text_of
from .._traits import Traits
from .leetcode import assumed_imports
from .rows import TEST_COLUMNS, Columns, RowTests, read_tests
from .runner import score_pairs, score_script
from .sandbox import (
    MEMORY_MB,
    MIN_MEMORY_MB,
    OUTPUT_MB,
    NotRunError,
    Sandbox,
    SandboxLimits,
    no_sandbox_error,
    start_command,
)
from .source import extract_answer, module_pieces, program_pieces

_LIMIT_OPTIONS = ("test_time_s", "total_time_s", "memory_mb", "output_mb", "unsafe_no_sandbox")
_TEST_TIME_S = 2.0
_START_S = 1.0  # No cap counts the time to start and stop a test's sandboxes, so the deadline allows for it.


@Traits(costly=True, checks_answer=True)
def code(
    completions: Sequence[Completion],
    prompts: Sequence[Completion] | None = None,
    finish_reasons: FinishReasons = None,
    *,
    column: str | None = None,
    setup_column: str | None = None,
    entry_point_column: str = "entry_point",
    answer_tag: str = "answer",
    test_time_s: float | None = None,
    total_time_s: float | None = None,
    memory_mb: int = MEMORY_MB,
    output_mb: int = OUTPUT_MB,
    unsafe_no_sandbox: bool = False,
    **columns: Any,
) -> list[float | None]:
    """The share of the row's tests that the completion's Python passes, in a sandbox. None without tests.

    Tests are asserts, test functions, `check(candidate)`, or inputs and outputs of a program or of a function. Without
    `column`, they are looked for under the names that public data sets use. Code that crashes or passes a cap fails
    that test, and after three timeouts the rest fail too. The time caps count computing and sleeping, but not waiting
    for a core. Unless `test_time_s` is given, a test has 2 s, or the row's `time_limit` if that is longer. Unless
    `total_time_s` is given, the whole has time for every test.
    """
    names = _columns(column, setup_column, entry_point_column, test_time_s)
    _require_columns(list(columns), names)
    limits = _limits(test_time_s, total_time_s, memory_mb, output_mb, unsafe_no_sandbox)
    _require_sandbox(limits, tuple(start_command(limits.sandboxed)))
    score = functools.cache(functools.partial(_score, answer_tag=answer_tag, limits=limits))
    scores: list[float | None] = []
    cut = cut_off(finish_reasons, len(completions))
    for index, completion in enumerate(final_turns(completions, finish_reasons)):
        row = {name: columns[name][index] for name in names.read if name in columns}
        tests = _usable_tests(pickle.dumps((row, prompts[index] if prompts else None)), names)
        scores.append(None if tests is None else score(text_of(completion), cut[index], tests))
    return scores


@functools.lru_cache(maxsize=1)
def _usable_tests(row_and_prompt: bytes, names: Columns) -> RowTests | None:
    """The completions of a group share a row, so its tests are read once. The row is pickled to serve as the key."""
    row, prompt = pickle.loads(row_and_prompt)
    try:
        return read_tests(row, names, prompt)
    except ValueError:
        return None


def _score(text: str, is_cut: bool, tests: RowTests, answer_tag: str, limits: SandboxLimits) -> float:
    limits = _for_row(limits, tests)
    answer = extract_answer(text, answer_tag, is_cut, bool(tests.starter))
    try:
        if tests.program:
            pieces = program_pieces(answer)
            return score_pairs(pieces, tests.program, limits) if pieces else 0.0
        names = tests.scripts[0].names
        pieces = module_pieces(answer, names, tests.starter)
        if not pieces:
            return 0.0
        given = [*assumed_imports(pieces, names), *tests.shared]
        return max(score_script([(source, False) for source in given] + pieces, each, limits) for each in tests.scripts)
    except (NotRunError, OSError) as error:
        return Failed(f"the code could not be run: {error}")


def _for_row(limits: SandboxLimits, tests: RowTests) -> SandboxLimits:
    """Fit the time caps to the row's own limit and to its steps. Loading the solution counts as one more step."""
    test_time_s = max(limits.test_time_s, tests.time_limit_s)
    total_time_s = min(limits.total_time_s, test_time_s * (tests.count + 1))
    return dataclasses.replace(limits, test_time_s=test_time_s, total_time_s=total_time_s)


def _columns(tests: str | None, setup: str | None, entry_point: str, test_time_s: float | None) -> Columns:
    return Columns(tests, setup, entry_point, time_limit="time_limit" if test_time_s is None else None)


def _require_columns(columns: list[str], names: Columns) -> None:
    def missing(name: str, holds: str, option: str) -> ValueError:
        return ValueError(f"the data has no column {name!r}; name the one with the {holds} in args.{option}")

    if set(columns).isdisjoint([names.tests] if names.tests else TEST_COLUMNS):
        raise missing(names.tests or "tests", "tests", "column")
    if names.setup == "prompt" and "prompt" not in columns:
        raise ValueError("rewards never get 'prompt'. Rename it, or remove args.setup_column, as for LeetCodeDataset")
    if names.setup and names.setup not in columns:
        raise missing(names.setup, "tests' setup", "setup_column")
    if names.entry_point not in (*columns, "entry_point"):
        raise missing(names.entry_point, "function's name", "entry_point_column")


def _limits(
    test_time_s: float | None, total_time_s: float | None, memory_mb: int, output_mb: int, unsafe: bool
) -> SandboxLimits:
    test_time_s = _TEST_TIME_S if test_time_s is None else test_time_s
    if not 0 < test_time_s < math.inf or not (total_time_s is None or 0 < total_time_s < math.inf):
        raise ValueError("test_time_s and total_time_s must be numbers of seconds above 0")
    if memory_mb < MIN_MEMORY_MB or output_mb < 1:
        raise ValueError(
            f"memory_mb must be at least {MIN_MEMORY_MB}, which Python itself needs, and output_mb at least 1"
        )
    return SandboxLimits(test_time_s, total_time_s or math.inf, memory_mb, output_mb, sandboxed=unsafe is not True)


@functools.cache
def _require_sandbox(limits: SandboxLimits, command: tuple[str, ...]) -> None:
    """Start an empty sandbox. `command` is only part of the cache key, so that another bwrap is probed again."""
    try:
        with Sandbox("program", _for_row(limits, RowTests())) as sandbox:
            sandbox.wait_until_ready()
    except (NotRunError, OSError) as error:
        if limits.sandboxed:
            raise no_sandbox_error(str(error)) from error
        raise Unavailable(f"code cannot run Python: {error}") from error


def _options(args: dict[str, Any]) -> tuple[Columns, SandboxLimits]:
    options = (code.__kwdefaults__ or {}) | args
    names = _columns(options["column"], options["setup_column"], options["entry_point_column"], options["test_time_s"])
    return names, _limits(*(options[name] for name in _LIMIT_OPTIONS))


def _check(columns: list[str], **args: Any) -> None:
    names, limits = _options(args)
    _require_columns(columns, names)
    try:
        _require_sandbox(limits, tuple(start_command(limits.sandboxed)))
    except Unavailable as error:
        raise ValueError(str(error)) from error


def _check_row(row: Mapping[str, Any], **args: Any) -> str | None:
    names, _ = _options(args)
    try:
        read_tests(row, names)
    except ValueError as error:
        return str(error)
    return None


def _seconds_needed(row: Mapping[str, Any], **args: Any) -> float:
    """Return the longest time that one completion of this row can take if it has a core to itself."""
    names, limits = _options(args)
    tests = _usable_tests(pickle.dumps(({name: row[name] for name in names.read if name in row}, None)), names)
    if tests is None:
        return 0.0
    return (_for_row(limits, tests).total_time_s + _START_S * tests.count) * max(1, len(tests.scripts))


code.seconds_needed = _seconds_needed  # type: ignore[attr-defined]
code.check = _check  # type: ignore[attr-defined]
code.check_row = _check_row  # type: ignore[attr-defined]
