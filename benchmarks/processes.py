"""Timing a command, and sampling the memory of all its processes.

Memory is PSS, which counts a shared page once, so this needs Linux.
"""

import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

import psutil


def measure(command: Sequence[object], environment: Mapping[str, str] | None = None) -> tuple[float, float]:
    """Seconds, and peak gigabytes. Its output goes to stderr, and its failure ends the benchmark."""
    began, peak = time.monotonic(), 0
    with subprocess.Popen([str(word) for word in command], env=environment, stdout=sys.stderr) as process:
        while process.poll() is None:
            peak = max(peak, _memory(process.pid))
            with suppress(subprocess.TimeoutExpired):
                process.wait(5)
    if process.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed")
    return time.monotonic() - began, peak / 1e9


def _memory(pid: int) -> int:
    total = 0
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.Error):
                total += process.memory_full_info().pss
    return total
