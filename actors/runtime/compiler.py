"""Checking that a GPU node can compile Triton's kernels, before the models are loaded and not after."""

import importlib.util
import os
import shutil
import subprocess
import sysconfig

import ray

from actors.errors import RunError


def check_compiler() -> None:
    """Does nothing in an actor without a GPU. vLLM and TRL both use Triton, which builds a C module on first use."""
    if ray.is_initialized() and ray.get_gpu_ids() and importlib.util.find_spec("triton") and (problem := _problem()):
        raise RunError(
            f"the GPU node {ray.util.get_node_ip_address()} cannot compile Triton's kernels: {problem}. Install a C "
            "compiler and Python's headers on every GPU node, as with `apt-get install gcc libc6-dev python3-dev`."
        )


def _problem() -> str | None:
    """Looks for the compiler and the headers where Triton does."""
    compiler = os.environ.get("CC", shutil.which("gcc") or shutil.which("clang"))
    if compiler is None:
        return "neither gcc nor clang is on its PATH, and CC is not set"
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")  # Debian's own names no headers
    command = [compiler, "-fsyntax-only", f"-I{sysconfig.get_path('include', scheme)}", "-x", "c", "-"]
    try:
        result = subprocess.run(command, input="#include <Python.h>\n", capture_output=True, text=True)
    except OSError as error:
        return f"the compiler {compiler!r} does not run ({error.strerror})"
    if not result.returncode:
        return None
    cause = next((line for line in result.stderr.splitlines() if "error" in line), f"exit code {result.returncode}")
    return f"{compiler} cannot compile with Python.h ({cause})"
