"""The time that one completion has left."""

import selectors
import sys
import time
from collections.abc import Sequence
from contextlib import suppress

import psutil

from .sandbox import Limits, NotRun, Sandbox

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
