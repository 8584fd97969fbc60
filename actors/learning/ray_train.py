"""Running a function on Ray Train's workers. Every use of a private part of Ray Train is in this file.

`TorchTrainer` is not used, for two reasons. It imports torch in the controller and in the calling actor, one after the
other, which delays the first step by many seconds. And its rendezvous listens on every network interface.
"""

import socket
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import ray
from ray.experimental.internal_kv import _internal_kv_get
from ray.train import FailureConfig, LoggingConfig, RunConfig, ScalingConfig
from ray.train.backend import Backend, BackendConfig
from ray.train.collective import broadcast_from_rank_zero
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from actors.runtime.placement import Placement
from actors.runtime.scratch import scratch_folder


class _Backend(Backend):
    share_cuda_visible_devices = True  # NCCL has to see the GPUs of the node's other workers


class _BackendConfig(BackendConfig):
    @property
    def backend_cls(self) -> type:
        return _Backend


class _Trainer(DataParallelTrainer):
    def _create_default_callbacks(self) -> list[Any]:
        """The cleaner of placement groups asks the dashboard, and crashes where there is none."""
        has_dashboard = _internal_kv_get("dashboard", namespace="dashboard") is not None
        callbacks = super()._create_default_callbacks()
        return [c for c in callbacks if has_dashboard or not isinstance(c, PlacementGroupCleanerCallback)]


def run_on_workers(function: Callable[[], None], placement: Placement, on_gpu: bool) -> None:
    """Returns or raises when the workers have ended. Ray Train restarts nothing, because the whole attempt must."""
    resources = {"CPU": placement.cpus} | ({"GPU": placement.gpus} if on_gpu else {})
    with scratch_folder() as storage:  # only Ray Train's controller uses it, and that runs on this node
        _Trainer(
            function,
            backend_config=_BackendConfig(),
            scaling_config=ScalingConfig(
                num_workers=placement.count, use_gpu=on_gpu, resources_per_worker=resources, **placement.nodes()
            ),
            run_config=RunConfig(
                name=storage.name,
                storage_path=str(storage),
                failure_config=FailureConfig(max_failures=0, controller_failure_limit=0, max_preemption_failures=0),
                logging_config=LoggingConfig(log_level="CRITICAL"),  # errors reach the user through the coordinator
            ),
        ).fit()


def join_process_group(on_gpu: bool, timeout_s: int) -> int:
    """Connect this worker with the others, through a socket on the address of rank 0's node. Returns its rank."""
    import torch
    import torch.distributed as dist
    from ray.train.torch import get_device
    from ray.train.torch.config import _set_torch_distributed_env_vars

    _set_torch_distributed_env_vars()
    if get_device().type == "cuda":
        torch.cuda.set_device(get_device())
    context = ray.train.get_context()
    rank, ranks = context.get_world_rank(), context.get_world_size()
    address = descriptor = None
    if rank == 0:
        host = ray.util.get_node_ip_address()
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        address, descriptor = listener.getsockname()[:2], listener.detach()
    host, port = broadcast_from_rank_zero(address)
    timeout = timedelta(seconds=timeout_s)
    store = dist.TCPStore(host, port, ranks, rank == 0, timeout, master_listen_fd=descriptor)  # type: ignore[attr-defined]
    backend = "nccl" if on_gpu and torch.cuda.is_available() else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=timeout)
    return rank
