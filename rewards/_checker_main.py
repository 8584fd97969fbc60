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

_SPARE_MEMORY = 64 << 20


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
        if os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) != -signal.SIGPROF:
            os._exit(0)
        os.write(replies, b"[false, null]\n")
    _cap_memory()
    _serve(functions["check"], replies)
    os._exit(0)


def _cap_memory() -> None:
    with contextlib.suppress(OSError, ValueError):  # only Linux has this file, and only Linux enforces the limit
        limit = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + _SPARE_MEMORY
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


def _serve(check: Callable[..., bool], replies: int) -> None:
    for line in sys.stdin.buffer:
        seconds, arguments = json.loads(line)
        started, passed = time.process_time(), False
        signal.setitimer(signal.ITIMER_PROF, seconds)
        with contextlib.suppress(Exception):
            passed = bool(check(*arguments))
        signal.setitimer(signal.ITIMER_PROF, 0)
        os.write(replies, f"{json.dumps([passed, time.process_time() - started])}\n".encode())


if __name__ == "__main__":
    main(*sys.argv[1:])
