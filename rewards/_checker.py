"""Running a check that may never end in a process of its own.

Signals reach only the main thread and do not interrupt big-integer arithmetic, so nothing in this process can bound it.
"""

import atexit
import contextlib
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

SECONDS = 3.0


class Budget:
    """Each completion has its own, so that its score does not depend on how slow the others were to check."""

    def __init__(self) -> None:
        self.seconds = SECONDS  # what is left

    def spend(self, seconds: float) -> None:
        self.seconds -= seconds


def seconds_needed(*_: object, **__: object) -> float:
    """For the reward pool, whose deadline has to hold a group in which every completion uses up its time."""
    return SECONDS


class Checker:
    """Calls `check` in `script`. The process starts with the first check and is reused."""

    _process: "subprocess.Popen[bytes] | None"

    def __init__(self, script: Path) -> None:
        self._files = [str(Path(__file__).with_name("_checker_main.py")), str(script)]
        self._forget()
        os.register_at_fork(after_in_child=self._forget)
        atexit.register(self._stop)

    def passes(self, budget: Budget, *arguments: str) -> bool:
        """False also if the check raises, or runs out of time or memory."""
        if budget.seconds <= 0:
            return False
        with self._lock:
            for _ in range(2):  # the process may have been killed while it was idle
                try:
                    reply = self._ask(json.dumps([budget.seconds, arguments]))
                except BaseException:
                    self._stop()  # or the reply would be taken for that of the next check
                    raise
                if reply:
                    passed, seconds = json.loads(reply)
                    budget.spend(budget.seconds if seconds is None else seconds)
                    return bool(passed)
                self._stop()
            return False

    def _ask(self, request: str) -> bytes:
        process = self._process or self._start()
        assert process.stdin and process.stdout
        try:
            process.stdin.write(f"{request}\n".encode())
            process.stdin.flush()
        except BrokenPipeError:
            return b""
        return process.stdout.readline()

    def _start(self) -> "subprocess.Popen[bytes]":
        command = [sys.executable, "-P", *self._files, *map(str, sys.path)]
        environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}  # it forks
        environment["PYTHONHASHSEED"] = "0"  # so that every worker takes the same steps
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
        assert self._process.stdout
        if not self._process.stdout.readline():
            raise RuntimeError(f"{self._files[1]} did not start; its error is on stderr. Are all dependencies there?")
        return self._process

    def _stop(self) -> None:
        process, self._process = self._process, None
        if process:
            with contextlib.suppress(BrokenPipeError), process:  # closes the pipes, which ends its child too
                process.kill()

    def _forget(self) -> None:
        self._lock = threading.Lock()
        self._process = None
