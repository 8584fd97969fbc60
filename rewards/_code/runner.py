"""Running one completion against one row's tests."""

import selectors
import socket
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

import psutil

from ._harness.start import FAILED, PASSED
from .sandbox import Limits, NotRun, Sandbox
from .solution import Piece
from .steps import Script, Step

_TICK_S = 0.02
_MAX_THREADS = 64
_MAX_TIMEOUTS = 3
_WALL_FACTOR = 10
_WAITING_FOR_THE_MACHINE = (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)


class Clock:
    """Counts time spent computing or asleep. Time spent waiting for a core is the machine's fault, and is free."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._left = limits.total_time_s
        self._wall_left = limits.total_time_s * _WALL_FACTOR
        self._timeouts = 0

    @property
    def spent(self) -> bool:
        return self._left <= 0 or self._timeouts >= _MAX_TIMEOUTS

    def run(self, sandbox: Sandbox, order: object, others: Sequence[Sandbox] = ()) -> bytes | None:
        """Send one order and wait for the reply, which is empty if the process ends. None if it passes a cap."""
        processes = [each.process for each in (sandbox, *others)]
        allowed = min(self._limits.test_time_s, self._left)
        cpu = _cpu_times(processes)
        cpu_before, asleep, used, last = sum(cpu.values()), 0.0, 0.0, time.monotonic()
        sandbox.send(order)
        with selectors.DefaultSelector() as selector:
            selector.register(sandbox.control, selectors.EVENT_READ)
            try:
                while True:
                    replied = bool(selector.select(_TICK_S))
                    now = time.monotonic()
                    self._wall_left -= now - last
                    states = [] if replied else _thread_states(processes)
                    if not replied and not any(state in _WAITING_FOR_THE_MACHINE for state in states):
                        asleep += min(now - last, 2 * _TICK_S)  # a late look says little about the time before it
                    cpu |= _cpu_times(processes)
                    used, last = sum(cpu.values()) - cpu_before + asleep, now
                    if replied:
                        return sandbox.receive()
                    if used >= allowed or len(states) > _MAX_THREADS:
                        self._timeouts += used >= allowed
                        return None
                    if self._wall_left <= 0:
                        if sys.platform != "linux":  # elsewhere, sleeping and waiting for a core look alike
                            self._left = 0
                            return None
                        raise NotRun(f"the machine is so busy that the code got under 1/{_WALL_FACTOR} of a core")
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
            elif count > _MAX_THREADS:
                states += [psutil.STATUS_RUNNING] * count
            else:
                states += [psutil.Process(thread.id).status() for thread in process.threads()]
    return states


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
