"""One process of the harness in a sandbox of its own, from its start to its certain end."""

import marshal
import math
import os
import platform
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import IO, Self

import psutil

from . import bubblewrap
from ._harness.start import READY
from .seccomp import syscall_filter

_PATIENCE_S = 20  # for steps that run none of a completion's code


@dataclass(frozen=True)
class Limits:
    test_time_s: float
    total_time_s: float
    memory_mb: int
    output_mb: int
    sandboxed: bool


class NotRun(Exception):
    """The machine or the row, not the completion, kept the tests from running."""


class Sandbox:
    """`role` names the module of the harness that runs. It starts at once, and is of use after `wait_until_ready`."""

    process: psutil.Process  # the one that runs the job

    def __init__(self, role: str, limits: Limits, stdin: bytes = b"", share: Sequence[int] = ()) -> None:
        command = bubblewrap.command(limits.sandboxed)
        self._limits = limits
        with ExitStack() as stack:
            source, self._stdout, self._stderr = (stack.enter_context(_nameless_file()) for _ in range(3))
            source.write(stdin)
            source.seek(0)
            home = None if limits.sandboxed else stack.enter_context(tempfile.TemporaryDirectory())
            self.control, theirs = map(stack.enter_context, socket.socketpair())
            self.control.settimeout(_PATIENCE_S)
            self._outer = subprocess.Popen(
                [*command, str(theirs.fileno())],
                stdin=source,
                stdout=self._stdout,
                stderr=self._stderr,
                pass_fds=[theirs.fileno(), *share],
                env=bubblewrap.environment(home or "/tmp"),
                cwd=home or "/",
                start_new_session=True,
            )
            stack.callback(self._end)
            theirs.close()
            rules = syscall_filter(platform.machine()) if limits.sandboxed else b""
            self.send((role, _resource_limits(limits), rules, bubblewrap.packages()))
            self._stack = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def wait_until_ready(self) -> None:
        if self.receive() != READY:
            self._end()
            complaint = _contents(self._stderr).decode(errors="replace").strip().rpartition("\n")[2]
            raise NotRun(complaint or "Python did not start")
        self.process = psutil.Process(self._outer.pid).children(recursive=True)[-1]

    def send(self, order: object) -> None:
        with suppress(OSError):  # `receive` reports its end
            self.control.sendall(marshal.dumps(order))  # type: ignore[arg-type]

    def receive(self) -> bytes:
        """One byte, or none if the process has ended."""
        try:
            return self.control.recv(1)
        except OSError:
            return b""

    def output(self) -> bytes | None:
        """What it printed, if it has ended well and within its cap."""
        try:
            succeeded = self._outer.wait(_PATIENCE_S) == 0
        except subprocess.TimeoutExpired:
            return None
        output = _contents(self._stdout)
        return output if succeeded and len(output) < self._limits.output_mb << 20 else None

    def _end(self) -> None:
        # From the inside out, so that each process is reaped by its parent: a container's init may reap nothing.
        with suppress(AttributeError, psutil.Error, subprocess.TimeoutExpired):
            self.process.kill()
            self._outer.wait(_PATIENCE_S)
        if self._outer.poll() is None or not self._limits.sandboxed:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._outer.pid, signal.SIGKILL)
        self._outer.wait()


def _resource_limits(limits: Limits) -> dict[str, int]:
    return {
        "AS": limits.memory_mb << 20,
        "FSIZE": limits.output_mb << 20,
        "CPU": math.ceil(limits.total_time_s) + 2,  # in case the worker stops watching
        "NOFILE": 128,
        "CORE": 1,  # unlike 0, this also stops dumps that are piped to a crash reporter
    }


def _nameless_file() -> IO[bytes]:
    """Unlike a pipe, it needs no reader and falls under the cap on file size."""
    return open(os.memfd_create("stdio"), "w+b") if sys.platform == "linux" else tempfile.TemporaryFile()


def _contents(file: IO[bytes]) -> bytes:
    file.seek(0)
    return file.read()
