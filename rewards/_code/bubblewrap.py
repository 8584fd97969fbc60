"""The command that starts the harness in bubblewrap, and the files and variables that the harness can see."""

import functools
import os
import platform
import shutil
import site
import subprocess
import sys
import sysconfig
from pathlib import Path

from .._failure import Unavailable
from .seccomp import MACHINES

_SCRATCH_BYTES = 64 << 20
_HARNESS = Path(__file__).resolve().parent / "_harness"
_INTERPRETER = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
_PYTHON_LIBRARIES = os.path.dirname(os.path.realpath(sysconfig.get_path("stdlib")))
_SYSTEM_LIBRARIES = ("/usr/lib", "/usr/lib64", "/lib", "/lib64", "/etc/ld.so.cache", "/nix/store")
_START = "import sys; sys.path.insert(0, {!r}); from _harness.start import main; main()"


def no_sandbox_error(cause: str) -> Unavailable:
    return Unavailable(
        f"code has no working sandbox: {cause}. It needs Linux and bubblewrap (`apt install bubblewrap`) on every "
        "node, with user namespaces allowed; Docker's default profiles and Ubuntu's AppArmor rules can forbid them. "
        "To let completions run with your files and network instead, set `unsafe_no_sandbox: true` in its args"
    )


def command(sandboxed: bool) -> list[str]:
    # -S leaves out .pth files, which lead to the user's own projects.
    python = [_INTERPRETER, "-S", "-P", "-B", "-X", "utf8", "-c"]
    if not sandboxed:
        return [*python, _START.format(str(_HARNESS.parent))]
    bwrap = shutil.which("bwrap")
    if bwrap is None:
        raise no_sandbox_error("bwrap is not on PATH")
    if platform.machine() not in MACHINES:
        raise no_sandbox_error(f"its system call filter is for {' and '.join(MACHINES)}, not {platform.machine()}")
    visible = dict.fromkeys([*_SYSTEM_LIBRARIES, _INTERPRETER, _PYTHON_LIBRARIES, *packages()])
    return [
        *(bwrap, "--unshare-all", "--hostname", "sandbox", "--cap-drop", "ALL"),
        *("--die-with-parent", "--new-session", "--as-pid-1"),
        *(("--size", str(_SCRATCH_BYTES), "--tmpfs", "/tmp") if _can_cap_scratch(bwrap) else ("--dir", "/tmp")),
        *(argument for path in visible for argument in ("--ro-bind-try", path, path)),
        *("--ro-bind", str(_HARNESS), "/harness/_harness"),
        # The host's /proc and devices stay out, because root owns them and could change them without a capability.
        *("--symlink", "/tmp/.null", "/dev/null", "--remount-ro", "/", "--chdir", "/tmp"),
        *(*python, _START.format("/harness")),
    ]


def environment(home: str) -> dict[str, str]:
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


def packages() -> list[str]:
    """Return the folders of installed packages. The environment around them may be the user's project."""
    return [os.path.realpath(path) for path in site.getsitepackages() if os.path.isdir(path)]


@functools.cache
def _can_cap_scratch(bwrap: str) -> bool:
    """Whether bwrap can limit the size of /tmp. Before version 0.7 it cannot, so /tmp is left read-only."""
    return b"--size" in subprocess.run([bwrap, "--help"], capture_output=True, check=False).stdout
