"""Watching workers' processes from outside, which works even when a worker is stuck in C code."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import psutil
import ray
from ray._common.utils import get_system_memory
from ray._private.utils import get_used_memory
from ray.exceptions import RayError

from actors.runtime.driver_files import on_node

T = TypeVar("T")


@dataclass(frozen=True)
class Usage:
    """What a process and its descendants use."""

    memory: int  # bytes, without those shared with other processes
    computing: bool  # running or ready to run, so that a crowded machine does not make it look idle


@dataclass(frozen=True)
class NodeUsage:
    total_memory: int
    free_memory: int
    processes: dict[int, Usage]


async def ask_node(node: str, timeout_s: float, function: Callable[[Any], T], argument: Any) -> T | None:
    """Call a function on a node. None means no answer; the workers' own calls find out if their node is gone."""
    with suppress(RayError, TimeoutError):
        return await asyncio.wait_for(_call.options(**on_node(node)).remote(function, argument), timeout_s)
    return None


_call = ray.remote(num_cpus=0, max_retries=0)(lambda function, argument: function(argument))


def own_memory(process: psutil.Process) -> int:
    memory = process.memory_info()
    return memory.rss - getattr(memory, "shared", 0)


def is_stopped(pid: int) -> bool:
    with suppress(psutil.Error):
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    return False


def measure(pids: Sequence[int]) -> NodeUsage:
    children = defaultdict(list)
    for pid, parent in psutil._ppid_map().items():  # `Process.children` would scan all processes for each pid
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
