"""Timing a command, and sampling the memory of all its processes.

Memory is PSS, which counts a shared page once, so this needs Linux.
"""

import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

_RSS_EVERY_S, _PSS_EVERY_S = 0.1, 2
_RESERVE = 1.5e9  # bytes that are left to the rest of the machine


class OutOfMemory(SystemExit):
    """Ends the benchmark with its message, unless it is caught."""


@dataclass(frozen=True)
class Usage:
    began: float  # as `time.time` gives it
    seconds: float
    peak_gb: float
    by_title: dict[str, float]  # the peak RSS of single processes, in gigabytes, by the first word of their command


def measure(command: Sequence[object], environment: Mapping[str, str] | None = None) -> tuple[float, float]:
    """Seconds, and peak gigabytes."""
    usage = watch(command, environment)
    return usage.seconds, usage.peak_gb


def watch(command: Sequence[object], environment: Mapping[str, str] | None = None) -> Usage:
    """Its output goes to stderr, and its failure ends the benchmark. It is killed before the machine runs out."""
    words, began, since = [str(word) for word in command], time.time(), time.monotonic()
    with subprocess.Popen(words, env=environment, stdout=sys.stderr) as process:
        with suppress(OSError):  # should it outrun the samples, the kernel takes this process and no other
            Path(f"/proc/{process.pid}/oom_score_adj").write_text("1000")
        tree = _Tree(process.pid)
        while process.poll() is None:
            tree.sample()
            if psutil.virtual_memory().available < _RESERVE:
                tree.kill()
                raise OutOfMemory(f"{' '.join(words):.200} ran out of memory at {tree.peak / 1e9:.1f} GB")
            time.sleep(_RSS_EVERY_S)
    if process.returncode == -9:
        raise OutOfMemory(f"{' '.join(words):.200} was killed, probably for want of memory")
    if process.returncode:
        sys.exit(f"{' '.join(words):.200} failed")
    return Usage(began, time.monotonic() - since, tree.peak / 1e9, tree.by_title)


class _Tree:
    """Reading PSS takes CPU time from what is being timed, so it is read seldom, and RSS shows the changes between."""

    def __init__(self, pid: int) -> None:
        self.peak = 0
        self.by_title: dict[str, float] = {}
        self._root = psutil.Process(pid)
        self._titles: dict[psutil.Process, str] = {}
        self._counted_twice = 0  # RSS less PSS, when both were last read
        self._measured = -float("inf")

    def sample(self) -> None:
        if time.monotonic() - self._measured > _PSS_EVERY_S:
            self._list()
            self._measure_sharing()
        rss = 0
        for process, title in self._titles.items():
            with suppress(psutil.Error):
                own = process.memory_info().rss
                rss += own
                self.by_title[title] = max(self.by_title.get(title, 0), own / 1e9)
        self.peak = max(self.peak, rss - self._counted_twice)

    def kill(self) -> None:
        self._list()
        for process in self._titles:
            with suppress(psutil.Error):
                process.kill()

    def _measure_sharing(self) -> None:
        self._counted_twice, self._measured = 0, time.monotonic()
        for process in self._titles:
            with suppress(psutil.Error):
                memory = process.memory_full_info()
                self._counted_twice += memory.rss - memory.pss

    def _list(self) -> None:
        self._titles = {}
        with suppress(psutil.Error):
            for process in [self._root, *self._root.children(recursive=True)]:
                with suppress(psutil.Error):
                    self._titles[process] = "".join(process.cmdline()[:1])
