"""The subprocess of a `Checker`. It answers each line of JSON with another, and exits when its input closes.

Checks run in a fork, which the kernel kills when a check has used up its processor time. Waiting for a busy machine
therefore costs a check nothing, and the next fork is ready at once.
"""

import contextlib
import json
import os
import resource
import runpy
import signal
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path

_SPARE_MEMORY = 64 << 20  # One check may allocate this much.
_MAX_GROWTH = 32 << 20  # Earlier checks may leave this much in caches.
_EXIT_OUTGROWN = 3


def main(script: str, *search_path: str) -> None:
    replies = os.dup(1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # What a library prints must not be read as a reply.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for number in (signal.SIGPROF, signal.SIGCHLD, signal.SIGPIPE):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    warnings.simplefilter("ignore")
    sys.path += [folder for folder in search_path if folder not in sys.path]
    functions = runpy.run_path(script)
    functions["warm_up"]()
    os.write(replies, b"ready\n")
    while child := os.fork():
        exit_code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if exit_code == -signal.SIGPROF:
            os.write(replies, b"[false, null]\n")
        elif exit_code != _EXIT_OUTGROWN:
            os._exit(0)
    _serve(functions["check"], replies)
    os._exit(0)


def _memory() -> int:
    with contextlib.suppress(OSError):  # Only Linux has this file, and only Linux enforces the limit.
        return int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    return 0


def _serve(check: Callable[..., bool], replies: int) -> None:
    """Answer requests. Exit once this fork has grown, so that no check lacks memory because of earlier checks."""
    if baseline := _memory():
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_AS, (baseline + _MAX_GROWTH + _SPARE_MEMORY,) * 2)
    for line in sys.stdin.buffer:
        seconds, arguments = json.loads(line)
        started = time.process_time()
        passed = False
        signal.setitimer(signal.ITIMER_PROF, seconds)
        with contextlib.suppress(Exception):
            passed = bool(check(*arguments))
        signal.setitimer(signal.ITIMER_PROF, 0)
        os.write(replies, f"{json.dumps([passed, time.process_time() - started])}\n".encode())
        if _memory() > baseline + _MAX_GROWTH:
            os._exit(_EXIT_OUTGROWN)


if __name__ == "__main__":
    main(*sys.argv[1:])
