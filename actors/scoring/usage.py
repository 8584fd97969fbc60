"""Watching workers from outside, which also works for one that is stuck inside C."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import psutil
from ray._common.utils import get_system_memory
from ray._private.utils import get_used_memory


@dataclass(frozen=True)
class Usage:
    """Of a process and its descendants."""

    memory: int  # bytes that are its own
    computing: bool  # running or ready to, so a crowded machine does not make it look idle


@dataclass(frozen=True)
class NodeUsage:
    total_memory: int
    free_memory: int
    processes: dict[int, Usage]


def own_memory(process: psutil.Process) -> int:
    memory = process.memory_info()
    return memory.rss - getattr(memory, "shared", 0)


def is_stopped(pid: int) -> bool:
    with suppress(psutil.Error):
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    return False


def measure(pids: Sequence[int]) -> NodeUsage:
    children = defaultdict(list)
    for pid, parent in psutil._ppid_map().items():  # one pass; `children` makes one for each process
        children[parent].append(pid)
    processes = {}
    for root in pids:
        family, memory, computing = [root], 0, False
        for pid in family:
            family += children.pop(pid, [])
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                memory += own_memory(process)
                computing |= process.status() == psutil.STATUS_RUNNING
        processes[root] = Usage(memory, computing)
    total = get_system_memory()  # Ray's figures respect a container's limit
    return NodeUsage(total, total - get_used_memory(), processes)
