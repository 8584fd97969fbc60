"""Running one completion against one row's tests, within the time limits."""

import re
import selectors
import socket
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress

import psutil

from ._harness.compare import has_decimals, is_same_output
from ._harness.start import FAILED, PASSED
from .cases import ProgramTests
from .sandbox import NotRunError, Sandbox, SandboxLimits
from .script import ScriptStep, TestScript
from .source import Piece

_TICK_S = 0.02
MAX_THREADS = 64
_MAX_TIMEOUTS = 3
_WALL_FACTOR = 10
_WAITING_FOR_THE_MACHINE = (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
_YES_OR_NO = re.compile(rb"\b(?:yes|no)\b", re.IGNORECASE)
_NOT_A_NUMBER = re.compile(rb"(?<!\S)[-+]?nan(?!\S)", re.IGNORECASE)


class TimeLimiter:
    """Counts the time that a completion computes or sleeps. Waiting for a core is not its fault, and is free."""

    def __init__(self, limits: SandboxLimits) -> None:
        self._limits = limits
        self._left = limits.total_time_s
        self._wall_left = limits.total_time_s * _WALL_FACTOR
        self._timeouts = 0

    @property
    def exhausted(self) -> bool:
        return self._left <= 0 or self._timeouts >= _MAX_TIMEOUTS

    def run(self, sandbox: Sandbox, message: object, others: Sequence[Sandbox] = ()) -> bytes | None:
        """Send a message and return the reply, which is empty if the process ends, or None if it exceeds a cap."""
        processes = [box.process for box in (sandbox, *others)]
        allowed = min(self._limits.test_time_s, self._left)
        cpu = _cpu_times(processes)
        cpu_before = sum(cpu.values())
        asleep = used = 0.0
        last = time.monotonic()
        sandbox.send(message)
        with selectors.DefaultSelector() as selector:
            selector.register(sandbox.control, selectors.EVENT_READ)
            try:
                while True:
                    replied = bool(selector.select(_TICK_S))
                    now = time.monotonic()
                    self._wall_left -= now - last
                    states = [] if replied else _thread_states(processes)
                    if not replied and not any(state in _WAITING_FOR_THE_MACHINE for state in states):
                        asleep += min(now - last, 2 * _TICK_S)  # A late sample says little about the time before it.
                    cpu |= _cpu_times(processes)
                    used = sum(cpu.values()) - cpu_before + asleep
                    last = now
                    if replied:
                        return sandbox.receive()
                    if used >= allowed or len(states) > MAX_THREADS:
                        self._timeouts += used >= allowed
                        return None
                    if self._wall_left <= 0:
                        if sys.platform != "linux":  # Only Linux tells sleeping from waiting for a core.
                            self._left = 0
                            return None
                        raise NotRunError(f"the machine is so busy that the code got under 1/{_WALL_FACTOR} of a core")
            finally:
                self._left -= used


def _cpu_times(processes: list[psutil.Process]) -> dict[int, float]:
    times = {}
    for process in processes:
        with suppress(psutil.Error):
            times[process.pid] = sum(process.cpu_times()[:2])
    return times


def _thread_states(processes: list[psutil.Process]) -> list[str]:
    states = []
    for process in processes:
        with suppress(psutil.Error):
            if sys.platform != "linux" or (count := process.num_threads()) == 1:
                states.append(process.status())
            elif count > MAX_THREADS:
                states += [psutil.STATUS_RUNNING] * count
            else:
                states += [psutil.Process(thread.id).status() for thread in process.threads()]
    return states


def score_pairs(pieces: list[Piece], tests: ProgramTests, limits: SandboxLimits) -> float:
    """Return the share of inputs for which the program prints the expected output. Each gets a new process."""
    limiter, passed = TimeLimiter(limits), 0
    is_real_valued = any(has_decimals(expected) for _, expected in tests.pairs)
    for given, expected in tests.pairs:
        if limiter.exhausted:
            break
        output = _output(pieces, given, limits, limiter)
        if output is None:
            continue
        if tests.checker:
            passed += _is_accepted(tests.checker, given, expected, output, limits, limiter)
            continue
        if tests.yes_in_any_case:
            output, expected = (_YES_OR_NO.sub(lambda word: word[0].upper(), text) for text in (output, expected))
        passed += is_same_output(output, expected, is_real_valued)
    return passed / len(tests.pairs)


def _is_accepted(
    checker: str, given: bytes, expected: bytes, output: bytes, limits: SandboxLimits, limiter: TimeLimiter
) -> bool:
    """Ask a checker about an output. It runs in a sandbox of its own, and prints a score out of 1 or out of 100."""

    def verdict(candidate: bytes, limiter: TimeLimiter) -> bytes | None:
        files = {"input.txt": given, "correct_output.txt": expected, "solution_output.txt": candidate}
        pieces = [(f"__import__('sys').argv += {list(files)}", True), (checker, True)]
        return _output(pieces, b"", limits, limiter, files)

    if is_same_output(output, expected, is_real_valued=False):
        return True
    # A checker that looks for a mistake finds none in an empty output, nor with `abs(nan - expected) > tolerance`.
    if not output.strip() or (_NOT_A_NUMBER.search(output) and not _NOT_A_NUMBER.search(given + b" " + expected)):
        return False
    printed = verdict(output, limiter)
    if printed is None and verdict(expected, TimeLimiter(limits)) is None:
        raise NotRunError("the row's `generated_checker` fails even on the expected output")
    return printed is not None and printed.strip() in (b"1", b"100")


def _output(
    pieces: list[Piece], stdin: bytes, limits: SandboxLimits, limiter: TimeLimiter, files: Mapping[str, bytes] = {}
) -> bytes | None:
    with Sandbox("program", limits, stdin, files=files) as program:
        program.wait_until_ready()
        return program.output() if limiter.run(program, (pieces,)) == b"" else None


def score_script(pieces: list[Piece], script: TestScript, limits: SandboxLimits) -> float:
    """Return the share of tests that pass. Steps share their processes until one hangs or crashes."""
    limiter, passed = TimeLimiter(limits), 0
    waiting = list(reversed(script.steps))
    prepared: list[ScriptStep] = []
    setup_failed = False  # A failed setup step also fails the next test.
    while waiting and not limiter.exhausted:
        with _processes(pieces, script.names, limits, limiter) as run:
            # The empty step waits for the solution to load. The others repeat the setup in the new processes.
            if not all(run(source) == PASSED for source in ["", *(step.source for step in prepared)]):
                break
            verdict: bytes | None = PASSED
            while waiting and verdict in (PASSED, FAILED) and not limiter.exhausted:
                step = waiting.pop()
                verdict = run(step.source)
                if step.kind == "test":
                    if verdict == PASSED and not setup_failed:
                        passed += 1
                    elif script.all_or_nothing:
                        return 0.0
                    setup_failed = False
                elif verdict == PASSED:
                    prepared.append(step)
                else:
                    setup_failed = True
                    if step.kind == "import":
                        _validate_import(step, limits)
    share = passed / sum(step.kind == "test" for step in script.steps)
    return float(share == 1) if script.all_or_nothing else share


def _validate_import(step: ScriptStep, limits: SandboxLimits) -> None:
    """Retry a failed import without the solution, which could otherwise break it on purpose to avoid a zero."""
    with _processes([], (), limits, TimeLimiter(limits)) as run:
        if run(step.source) != PASSED:
            raise NotRunError(
                f"the tests' `{step.source}` fails in the sandbox; install that package or raise the limits"
            )


@contextmanager
def _processes(
    pieces: list[Piece], names: tuple[str, ...], limits: SandboxLimits, limiter: TimeLimiter
) -> Iterator[Callable[[str], bytes | None]]:
    """Start a solution and a tester that are connected, and yield a function that runs one step."""
    with ExitStack() as stack:
        solution_socket, tester_socket = socket.socketpair()
        with solution_socket, tester_socket:
            solution_end, tester_end = solution_socket.fileno(), tester_socket.fileno()
            solution = stack.enter_context(Sandbox("solution", limits, share=[solution_end]))
            tester = stack.enter_context(Sandbox("tester", limits, share=[tester_end]))
        solution.wait_until_ready()
        tester.wait_until_ready()
        tester.send((tester_end, names))
        solution.send((solution_end, pieces))
        yield lambda source: limiter.run(tester, source, [solution])
