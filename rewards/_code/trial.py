"""Running one completion against one row's tests."""

import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from ._harness.start import FAILED, PASSED
from .clock import Clock
from .sandbox import Limits, NotRun, Sandbox
from .solution import Piece
from .steps import Script, Step


def share_of_pairs(pieces: list[Piece], pairs: tuple[tuple[str, str], ...], limits: Limits) -> float:
    """Each pair gets a new process."""
    clock, passed = Clock(limits), 0
    for given, expected in pairs:
        if clock.spent:
            break
        with Sandbox("program", limits, stdin=given.encode(errors="replace")) as program:
            program.wait_until_ready()
            output = program.output() if clock.run(program, (pieces,)) == b"" else None
        passed += output is not None and _words(output) == _words(expected.encode(errors="replace"))
    return passed / len(pairs)


def _words(output: bytes) -> list[bytes]:
    return [b" ".join(line.split()) for line in output.strip().splitlines()]


def share_of_script(pieces: list[Piece], script: Script, limits: Limits) -> float:
    """Steps share their processes, as they would in one file. After a hang or a crash, the rest get new ones."""
    clock, passed = Clock(limits), 0
    waiting = list(reversed(script.steps))
    prepared: list[Step] = []
    spoiled = False  # by a step that failed to prepare the next test
    while waiting and not clock.spent:
        with _processes(pieces, script.names, limits, clock) as run:
            if not all(run(source) == PASSED for source in ["", *(step.source for step in prepared)]):
                break  # the first of them waits for the solution to load
            verdict: bytes | None = PASSED
            while waiting and verdict in (PASSED, FAILED) and not clock.spent:
                step = waiting.pop()
                verdict = run(step.source)
                if step.kind == "test":
                    passed, spoiled = passed + (verdict == PASSED and not spoiled), False
                elif verdict == PASSED:
                    prepared.append(step)
                else:
                    spoiled = True
                    if step.kind == "import":
                        _blame_the_row_unless_it_imports(step, limits)
    return passed / sum(step.kind == "test" for step in script.steps)


def _blame_the_row_unless_it_imports(step: Step, limits: Limits) -> None:
    """Tried again with no solution, which could otherwise trade a zero for a failure by breaking the step."""
    with _processes([], (), limits, Clock(limits)) as run:
        if run(step.source) != PASSED:
            raise NotRun(f"the tests' `{step.source}` fails in the sandbox; install that package or raise the limits")


@contextmanager
def _processes(
    pieces: list[Piece], names: tuple[str, ...], limits: Limits, clock: Clock
) -> Iterator[Callable[[str], bytes | None]]:
    with ExitStack() as stack:
        one, other = socket.socketpair()
        with one, other:
            solution_end, tester_end = one.fileno(), other.fileno()
            solution = stack.enter_context(Sandbox("solution", limits, share=[solution_end]))
            tester = stack.enter_context(Sandbox("tester", limits, share=[tester_end]))
        solution.wait_until_ready()
        tester.wait_until_ready()
        tester.send((tester_end, names))
        solution.send((solution_end, pieces))
        yield lambda source: clock.run(tester, source, [solution])
