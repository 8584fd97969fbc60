"""Starting and stopping one process of the harness in a bubblewrap sandbox of its own."""

import functools
import marshal
import math
import os
import platform
import shutil
import signal
import site
import socket
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import psutil

from .._failure import Unavailable
from ._harness.start import READY
from .seccomp import MACHINES, syscall_filter

MEMORY_MB, OUTPUT_MB = 1024, 16  # the default caps
MIN_MEMORY_MB = 64  # Python itself needs this much.

_HARNESS_TIMEOUT_S = 20  # This applies only to steps that run none of a completion's code.
_SCRATCH_BYTES = 64 << 20
_HARNESS = Path(__file__).resolve().parent / "_harness"
_INTERPRETER = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
_PYTHON_LIBRARIES = os.path.dirname(os.path.realpath(sysconfig.get_path("stdlib")))
_SYSTEM_LIBRARIES = ("/usr/lib", "/usr/lib64", "/lib", "/lib64", "/etc/ld.so.cache", "/nix/store")
_START = "import sys; sys.path.insert(0, {!r}); from _harness.start import main; main()"


@dataclass(frozen=True)
class SandboxLimits:
    """The caps on one completion, from the options of `code`, or on one call of the Python tool."""

    test_time_s: float
    total_time_s: float
    memory_mb: int
    output_mb: int
    sandboxed: bool


class NotRunError(Exception):
    """The tests could not run because of the machine or the row, and not because of the completion."""


class Sandbox(AbstractContextManager["Sandbox"]):
    """A process that runs the harness module `role`. It starts at once, and is usable after `wait_until_ready`.

    `files` are put in its working folder, by name.
    """

    process: psutil.Process  # This is the innermost process, which runs the job.

    def __init__(
        self,
        role: str,
        limits: SandboxLimits,
        stdin: bytes = b"",
        share: Sequence[int] = (),
        files: Mapping[str, bytes] = {},
    ) -> None:
        self._limits = limits
        self._is_stopped = False
        with ExitStack() as stack:
            source, self._stdout, self._stderr = map(stack.enter_context, map(_anonymous_file, (stdin, b"", b"")))
            home, copies = None, {}
            if limits.sandboxed:  # There is no /proc for /dev/stdin to link to, so it is a copy too.
                contents = {"/dev/stdin": stdin} | {f"/tmp/{name}": data for name, data in files.items()}
                copies = {path: stack.enter_context(_anonymous_file(data)).fileno() for path, data in contents.items()}
            else:
                home = stack.enter_context(tempfile.TemporaryDirectory())
                for name, data in files.items():
                    Path(home, name).write_bytes(data)
            self.control, child_end = map(stack.enter_context, socket.socketpair())
            self.control.settimeout(_HARNESS_TIMEOUT_S)
            self._outer = subprocess.Popen(
                [*start_command(limits.sandboxed, copies), str(child_end.fileno())],
                stdin=source,
                stdout=self._stdout,
                stderr=self._stderr,
                pass_fds=[child_end.fileno(), *copies.values(), *share],
                env=_environment(home or "/tmp"),
                cwd=home or "/",
                start_new_session=True,
            )
            stack.callback(self._stop)
            child_end.close()
            rules = syscall_filter(platform.machine()) if limits.sandboxed else b""
            self.send((role, _resource_limits(limits), rules, _packages()))
            self._stack = stack.pop_all()

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def wait_until_ready(self) -> None:
        if self.receive() != READY:
            self._stop()
            last_error = _contents(self._stderr).decode(errors="replace").strip().rpartition("\n")[2]
            raise NotRunError(last_error or "Python did not start")
        self.process = psutil.Process(self._outer.pid).children(recursive=True)[-1]

    def send(self, message: object) -> None:
        with suppress(OSError):  # If the process has ended, `receive` reports it.
            self.control.sendall(marshal.dumps(message))  # type: ignore[arg-type]

    def receive(self) -> bytes:
        """Return one byte, or no bytes if the process has ended."""
        try:
            return self.control.recv(1)
        except OSError:
            return b""

    def output(self) -> bytes | None:
        """Return what the process printed, or None if it failed or exceeded the cap on output."""
        if not self.succeeded():
            return None
        output = _contents(self._stdout)
        return output if len(output) < self._limits.output_mb << 20 else None

    def succeeded(self) -> bool:
        """Wait for a process that is ending, and return whether it exited with 0."""
        try:
            return self._outer.wait(_HARNESS_TIMEOUT_S) == 0
        except subprocess.TimeoutExpired:
            return False

    def streams(self) -> tuple[bytes, bytes]:
        """Stop the process, and return what it wrote to stdout and to stderr."""
        self._stop()
        return _contents(self._stdout), _contents(self._stderr)

    def _stop(self) -> None:
        if self._is_stopped:  # Its process id may be another's by now.
            return
        self._is_stopped = True
        # Stop the innermost process first, so that each is reaped by its parent. A container's init may reap nothing.
        with suppress(AttributeError, psutil.Error, subprocess.TimeoutExpired):
            self.process.kill()
            self._outer.wait(_HARNESS_TIMEOUT_S)
        if self._outer.poll() is None or not self._limits.sandboxed:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._outer.pid, signal.SIGKILL)
        self._outer.wait()


def _resource_limits(limits: SandboxLimits) -> dict[str, int]:
    return {
        "AS": limits.memory_mb << 20,
        "FSIZE": limits.output_mb << 20,
        "CPU": math.ceil(limits.total_time_s) + 2,  # This ends the process even if the worker stops watching.
        "STACK": 120 << 20,  # This is for deep recursion. Linux leaves 128 MB for the stack to grow into.
        "NOFILE": 128,
        "CORE": 1,  # Unlike 0, a limit of 1 also stops dumps that are piped to a crash reporter.
    }


def _anonymous_file(contents: bytes) -> IO[bytes]:
    """Open a file for a standard stream. Unlike a pipe, it needs no reader and falls under the cap on file size."""
    file = open(os.memfd_create("stdio"), "w+b") if sys.platform == "linux" else tempfile.TemporaryFile()  # noqa: SIM115
    file.write(contents)
    file.seek(0)
    return file


def _contents(file: IO[bytes]) -> bytes:
    file.seek(0)
    return file.read()


def missing_requirement() -> str | None:
    if shutil.which("bwrap") is None:
        return "bwrap is not on PATH"
    if platform.machine() not in MACHINES:
        return f"its system call filter is for {' and '.join(MACHINES)}, not {platform.machine()}"
    return None


def no_sandbox_error(
    cause: str, user: str = "code", opt_out: str = "set `unsafe_no_sandbox: true` in its args"
) -> Unavailable:
    return Unavailable(
        f"{user} has no working sandbox: {cause}. It needs Linux and bubblewrap (`apt install bubblewrap`) on every "
        "node, with user namespaces allowed; Docker's default profiles and Ubuntu's AppArmor rules can forbid them. "
        f"To let completions run with your files and network instead, {opt_out}"
    )


def start_command(sandboxed: bool, copies: Mapping[str, int] = {}) -> list[str]:
    """`copies` has the paths of files to create in the sandbox, each with the descriptor to fill it from."""
    # -S leaves out .pth files, which lead to the user's own projects.
    python = [_INTERPRETER, "-S", "-P", "-B", "-X", "utf8", "-c"]
    if not sandboxed:
        return [*python, _START.format(str(_HARNESS.parent))]
    if cause := missing_requirement():
        raise no_sandbox_error(cause)
    bwrap = str(shutil.which("bwrap"))
    visible = dict.fromkeys([*_SYSTEM_LIBRARIES, _INTERPRETER, _PYTHON_LIBRARIES, *_packages()])
    return [
        *(bwrap, "--unshare-all", "--hostname", "sandbox", "--cap-drop", "ALL"),
        *("--die-with-parent", "--new-session", "--as-pid-1"),
        *(("--size", str(_SCRATCH_BYTES), "--tmpfs", "/tmp") if _can_cap_scratch(bwrap) else ("--dir", "/tmp")),
        *(argument for path in visible for argument in ("--ro-bind-try", path, path)),
        *("--ro-bind", str(_HARNESS), "/harness/_harness"),
        # The host's /proc and devices stay out, because root owns them and could change them without a capability.
        *("--symlink", "/tmp/.null", "/dev/null"),
        *(argument for path, descriptor in copies.items() for argument in ("--file", str(descriptor), path)),
        *("--remount-ro", "/", "--chdir", "/tmp"),
        *(*python, _START.format("/harness")),
    ]


def _environment(home: str) -> dict[str, str]:
    return {
        "HOME": home,
        "TMPDIR": home,
        "PYTHONHASHSEED": "0",  # The same code must always get the same score.
        "LD_LIBRARY_PATH": _PYTHON_LIBRARIES,  # Without /proc, the loader cannot expand $ORIGIN.
        # Threads and their arenas reserve address space, which is what the memory cap counts.
        "MALLOC_ARENA_MAX": "1",
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
    }


def _packages() -> list[str]:
    """Return the folders of installed packages. The environment around them may be the user's project."""
    return [os.path.realpath(path) for path in site.getsitepackages() if os.path.isdir(path)]


@functools.cache
def _can_cap_scratch(bwrap: str) -> bool:
    """Whether bwrap can limit the size of /tmp. Before version 0.7 it cannot, so /tmp is left read-only."""
    return b"--size" in subprocess.run([bwrap, "--help"], capture_output=True, check=False).stdout
