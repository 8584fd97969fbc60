"""Time limits for checks that may never end, and a subprocess that enforces them.

Signals reach only the main thread and do not interrupt big-integer arithmetic, so a check cannot be stopped in-process.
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


class CpuBudget:
    """The processor time left for one completion's checks. Sharing it would make a score depend on the others."""

    def __init__(self) -> None:
        self.seconds = SECONDS


def seconds_needed(*_: object, **__: object) -> float:
    """Tell the reward pool how long one completion can take, so that its deadline allows for a whole group."""
    return SECONDS


class Checker:
    """Runs the function `check` of `script` in a subprocess, which starts with the first check and is reused."""

    _process: "subprocess.Popen[bytes] | None"

    def __init__(self, script: Path) -> None:
        self._files = [str(Path(__file__).with_name("_checker_main.py")), str(script)]
        self._reset()
        os.register_at_fork(after_in_child=self._reset)
        atexit.register(self._stop)

    def passes(self, budget: CpuBudget, *arguments: str) -> bool:
        """Return the check's result. A check that raises, or runs out of time or memory, does not pass."""
        if budget.seconds <= 0:
            return False
        with self._lock:
            for _ in range(2):  # The process may have been killed while it was idle.
                try:
                    reply = self._request(json.dumps([budget.seconds, arguments]))
                except BaseException:
                    self._stop()  # Otherwise the next check would read this check's reply.
                    raise
                if reply:
                    passed, seconds = json.loads(reply)
                    budget.seconds -= budget.seconds if seconds is None else seconds
                    return bool(passed)
                self._stop()
            return False

    def _request(self, request: str) -> bytes:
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
        # Threads do not survive its forks, and a fixed hash seed makes every worker take the same steps.
        environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "PYTHONHASHSEED": "0"}
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
        assert self._process.stdout
        if not self._process.stdout.readline():
            raise RuntimeError(f"{self._files[1]} did not start; its error is on stderr. Are all dependencies there?")
        return self._process

    def _stop(self) -> None:
        process, self._process = self._process, None
        if process:
            with contextlib.suppress(BrokenPipeError), process:  # Closing the pipes ends its fork too.
                process.kill()

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._process = None
