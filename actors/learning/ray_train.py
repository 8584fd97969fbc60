"""Running a function on Ray Train's workers. Every use of a private part of Ray Train is in this file.

`TorchTrainer` starts four helper processes, one after the other, and most of them import torch. That would delay the
first step by many seconds, so this runs Ray Train without them. Its rendezvous also listens on every network interface.
"""

import asyncio
import socket
from collections.abc import Callable
from datetime import timedelta
from typing import Any
from unittest.mock import patch

import ray
from ray.experimental.internal_kv import _internal_kv_get
from ray.train import FailureConfig, LoggingConfig, RunConfig, ScalingConfig
from ray.train.backend import Backend, BackendConfig
from ray.train.collective import broadcast_from_rank_zero
from ray.train.v2._internal.callbacks.datasets import DatasetsCallback
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
from ray.train.v2._internal.execution.controller import TrainController
from ray.train.v2._internal.execution.scaling_policy import FixedScalingPolicy
from ray.train.v2._internal.execution.worker_group import worker_group
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from actors.runtime.placement import Placement
from actors.runtime.scratch import scratch_folder


class _Backend(Backend):
    share_cuda_visible_devices = True  # NCCL has to see the GPUs of the node's other workers


class _BackendConfig(BackendConfig):
    @property
    def backend_cls(self) -> type:
        return _Backend


class _FixedSize(FixedScalingPolicy):
    """Does not register with Ray Data's autoscaling actor. The autoscaler sees the workers' placement group anyway."""

    def after_controller_start(self, train_run_context: Any) -> None:
        pass

    def _maybe_send_resource_request(self) -> None:
        pass


class _Trainer(DataParallelTrainer):
    def _create_default_callbacks(self) -> list[Any]:
        unwanted: tuple[type, ...] = (DatasetsCallback,)  # batches arrive as commands
        if _internal_kv_get("dashboard", namespace="dashboard") is None:
            unwanted += (PlacementGroupCleanerCallback,)  # it asks the dashboard, and crashes where there is none
        return [callback for callback in super()._create_default_callbacks() if not isinstance(callback, unwanted)]

    def _initialize_and_run_controller(self, **arguments: Any) -> Any:
        """The caller is an actor already, so the controller needs no other."""
        controller = TrainController(**arguments | {"scaling_policy": _FixedSize(self.scaling_config)})
        asyncio.run(controller.run())
        return controller.get_result()


def run_on_workers(function: Callable[[], None], placement: Placement, requested: Callable[[Any], None]) -> None:
    """Returns or raises when the workers have ended. Ray Train restarts nothing, because the whole attempt must.

    `requested` gets the workers' placement group, which Ray Train does not show to anybody while it is pending.
    """

    def request(*arguments: Any, **options: Any) -> Any:
        requested(group := ray.util.placement_group(*arguments, **options))
        return group

    on_gpu = placement.gpus > 0
    resources = {"CPU": placement.cpus} if placement.cpus else {"memory": 1}  # Ray refuses an empty bundle.
    resources |= {"GPU": placement.gpus} if on_gpu else {}
    # Only Ray Train's controller uses the storage.
    with scratch_folder() as storage, patch.object(worker_group, "placement_group", request):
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


def join_process_group(timeout_s: int) -> int:
    """Connect this worker with the others, through a socket on the address of rank 0's node. Returns its rank."""
    import torch
    import torch.distributed as dist
    from ray.train.torch import get_device
    from ray.train.torch.config import _set_torch_distributed_env_vars

    _set_torch_distributed_env_vars()
    on_gpu = torch.cuda.is_available() and get_device().type == "cuda"
    if on_gpu:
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
    dist.init_process_group("nccl" if on_gpu else "gloo", store=store, rank=rank, world_size=ranks, timeout=timeout)
    return rank
