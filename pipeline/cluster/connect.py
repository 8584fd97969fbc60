"""Joining a Ray cluster, or starting a private one and removing every trace of it."""

import importlib.util
import logging
import math
import os
import re
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import psutil
import ray
from ray._private import ray_constants
from ray._private.accelerators import get_accelerator_manager_for_resource
from ray._private.node import Node as RayNode
from ray._private.utils import get_num_cpus, read_ray_address

from actors.errors import InputError, summary
from actors.runtime.driver_files import on_node
from actors.runtime.garbage import rare_gc
from pipeline.cluster.autoscaler import autoscaler_config, most_gpus, nodes_to_come
from pipeline.cluster.hardware import Hardware
from pipeline.cluster.live_nodes import live_nodes
from pipeline.config.ray_job import in_working_copy

log = logging.getLogger("grpo")

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this keeps the node's address on loopback
    "RAY_USAGE_STATS_ENABLED": "0",
    "GLOO_SOCKET_IFNAME": _LOOPBACK,
    "NCCL_SOCKET_IFNAME": _LOOPBACK,
    "VLLM_HOST_IP": "127.0.0.1",
}
_SHORT_PATH = r"/[A-Za-z0-9_./-]{0,35}"
_EXIT_WAIT_S = 3


@contextmanager
def ray_cluster(gpus: int | None = None) -> Iterator[Hardware]:
    """The caller's own Ray if it has one, else the one in RAY_ADDRESS or from `ray start`, else a private one."""
    with rare_gc(), ExitStack() as stack:
        if not ray.is_initialized():
            # Under `uv run`, Ray would upload the working folder and rebuild the environment for each worker.
            stack.enter_context(patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False))
            if not sys.stderr.isatty():
                os.environ.setdefault("RAY_COLOR_PREFIX", "0")
            address = _running_cluster()
            stack.enter_context(_joined(address) if address else private_ray(gpus))
        elif _is_in_worker() and ray.get_gpu_ids():
            raise InputError(
                "this Ray task or Tune trial reserves GPUs, which the run's own actors would then wait for. Reserve "
                "none, and limit each run with the override max_gpus. Or sweep with grpo-tune."
            )
        yield survey()


def needs_private_ray() -> bool:
    return not ray.is_initialized() and not _running_cluster()


def survey() -> Hardware:
    nodes = live_nodes()
    is_own = len(nodes) == 1 and ray._private.worker._global_node.head
    config = {} if is_own else autoscaler_config()
    nodes += nodes_to_come(config, nodes)
    has_vllm = importlib.util.find_spec("vllm") is not None
    return Hardware(tuple(nodes), has_vllm, is_own, most_gpus(config, nodes), _is_in_worker())


def _is_in_worker() -> bool:
    return ray._private.worker.global_worker.mode == ray.WORKER_MODE


@contextmanager
def private_ray(gpus: int | None = None) -> Iterator[None]:
    """A Ray that listens on loopback, contacts nobody and leaves no process behind."""
    if gpus is None and not _has_usable_gpu():
        gpus = 0
    with (
        _short_temporary_folders() as folders,
        patch.dict(os.environ, _PRIVATE | folders),
        patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
    ):
        try:
            # Even without a dashboard, Ray's API server asks cloud metadata addresses where it runs, and has no
            # switch for that. Nothing here needs that server or the autoscaler's monitor, so neither is started.
            with patch.object(RayNode, "start_api_server"), patch.object(RayNode, "start_monitor"):
                ray.init(
                    "local", num_cpus=_cores(), num_gpus=gpus, include_dashboard=False, logging_level=logging.ERROR
                )
            yield
        finally:
            _shut_down()


@contextmanager
def _joined(address: str) -> Iterator[None]:
    working_folder = os.getcwd()
    try:
        ray.init(address, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
        raise InputError(f"cannot join the Ray cluster at {address} ({summary(error)}). Check RAY_ADDRESS.") from None
    try:
        if in_working_copy(working_folder) is not None:
            _unpack_job_folder(working_folder)
        yield
    finally:
        _shut_down()


def _unpack_job_folder(working_copy: str) -> None:
    """Each node on this machine deletes a job's folder and unpacks it again on first use. Make that happen now."""
    touch = ray.remote(num_cpus=0)(lambda: None)
    for node in ray.nodes():
        if node["Alive"] and node["NodeManagerHostname"] == socket.gethostname():
            with suppress(ray.exceptions.RayError):
                ray.get(touch.options(**on_node(node["NodeID"])).remote())
    os.chdir(working_copy)


def _running_cluster() -> str | None:
    if address := os.environ.get("RAY_ADDRESS"):
        return None if address == "local" else address
    address = read_ray_address()  # a head that was killed leaves this behind, so see whether it answers
    host, _, port = (address or "").rpartition(":")
    with suppress(OSError, ValueError), socket.create_connection((host.strip("[]"), int(port)), timeout=2):
        return address
    return None


def _has_usable_gpu() -> bool:
    """Ray also counts GPUs that this build of torch cannot use. Ray is asked first, because importing torch is slow."""
    found = get_accelerator_manager_for_resource("GPU").get_current_node_num_accelerators()
    return found > 0 and importlib.import_module("torch").cuda.is_available()


def _cores() -> int:
    """Ray's own count knows a container's limit, but not the affinity that taskset or Slurm has set."""
    allowed = len(os.sched_getaffinity(0)) if sys.platform == "linux" else math.inf
    return int(min(get_num_cpus(), allowed))


@contextmanager
def _short_temporary_folders() -> Iterator[dict[str, str]]:
    """Variables with short paths to the same folders. They hold Unix sockets, whose paths have 107 bytes at most."""
    folders = {"TMPDIR": tempfile.gettempdir(), "RAY_TMPDIR": os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()}
    with ExitStack() as stack:
        for name, folder in folders.items():
            if not re.fullmatch(_SHORT_PATH, folder):
                link = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="grpo-", dir="/tmp")), "tmp")
                os.makedirs(folder, exist_ok=True)
                link.symlink_to(os.path.abspath(folder))
                folders[name] = str(link)
        yield folders


def _shut_down() -> None:
    """Never fails, because the command's work is done by now."""
    # Ray waits for its own processes only. Their workers would linger, and one that is frozen would stay for good.
    node, workers = ray._private.worker._global_node, []
    for _, process in node.live_processes() if node else ():
        with suppress(psutil.Error):
            workers += psutil.Process(process.pid).children(recursive=True)
    try:
        ray.shutdown(wait_for_processes=True)
    except Exception as error:
        log.warning("Ray did not shut down cleanly (%s).", summary(error))
    for worker in workers:
        with suppress(psutil.Error):
            worker.kill()
    psutil.wait_procs(workers, timeout=_EXIT_WAIT_S)
