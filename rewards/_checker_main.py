"""The process behind a `Checker`: a line of JSON in, a line out. It ends with its input, and so with its parent.

Checks run in a fork, which the kernel kills when one has used its processor time. Waiting for a busy machine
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

_SPARE_MEMORY = 64 << 20  # for one check
_MOST_GROWTH = 32 << 20  # by what earlier checks left in caches
_OUTGROWN = 3  # an exit code


def main(script: str, *search_path: str) -> None:
    replies = os.dup(1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # what a library prints is no reply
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
        ending = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if ending == -signal.SIGPROF:
            os.write(replies, b"[false, null]\n")
        elif ending != _OUTGROWN:
            os._exit(0)
    _serve(functions["check"], replies)
    os._exit(0)


def _memory() -> int:
    with contextlib.suppress(OSError):  # only Linux has this file, and only Linux enforces the limit
        return int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    return 0


def _serve(check: Callable[..., bool], replies: int) -> None:
    """A fork that has grown gives way to a new one, so that no check lacks memory because of earlier ones."""
    if at_first := _memory():
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_AS, (at_first + _MOST_GROWTH + _SPARE_MEMORY,) * 2)
    for line in sys.stdin.buffer:
        seconds, arguments = json.loads(line)
        started, passed = time.process_time(), False
        signal.setitimer(signal.ITIMER_PROF, seconds)
        with contextlib.suppress(Exception):
            passed = bool(check(*arguments))
        signal.setitimer(signal.ITIMER_PROF, 0)
        os.write(replies, f"{json.dumps([passed, time.process_time() - started])}\n".encode())
        if _memory() > at_first + _MOST_GROWTH:
            os._exit(_OUTGROWN)


if __name__ == "__main__":
    main(*sys.argv[1:])
