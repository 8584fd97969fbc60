"""The two changes to Ray Train. Every override of a private part of it is in this file."""

import socket
from datetime import timedelta
from typing import Any

import ray
import torch
import torch.distributed as dist
from ray.experimental.internal_kv import _internal_kv_get
from ray.train.torch import TorchTrainer
from ray.train.torch.config import TorchConfig, _set_torch_distributed_env_vars, _TorchBackend
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback

_listener: socket.socket | None = None  # on rank 0, between the two calls below


def _listen() -> tuple[str, int]:
    global _listener
    address = ray.util.get_node_ip_address()
    _listener = socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
    return address, _listener.getsockname()[1]


def _join(address: str, port: int, backend: str, timeout_s: int) -> None:
    _set_torch_distributed_env_vars()
    context = ray.train.get_context()
    rank, ranks, timeout = context.get_world_rank(), context.get_world_size(), timedelta(seconds=timeout_s)
    descriptor = _listener.detach() if _listener else None
    store = dist.TCPStore(address, port, ranks, rank == 0, timeout, master_listen_fd=descriptor)  # type: ignore[attr-defined]
    backend = backend if torch.cuda.is_available() else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=timeout)


class _Backend(_TorchBackend):
    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        address, port = worker_group.execute_single(0, _listen)
        worker_group.execute(_join, address, port, backend_config.backend, backend_config.timeout_s)


class NodeBoundTorchConfig(TorchConfig):
    """Its rendezvous listens on the node's address. torch's own takes every interface, even with Ray on loopback."""

    @property
    def backend_cls(self) -> type:
        return _Backend


class Trainer(TorchTrainer):
    def _create_default_callbacks(self) -> list[Any]:
        """The cleaner of placement groups asks the dashboard, and crashes where there is none."""
        has_dashboard = _internal_kv_get("dashboard", namespace="dashboard") is not None
        callbacks = super()._create_default_callbacks()
        return [c for c in callbacks if has_dashboard or not isinstance(c, PlacementGroupCleanerCallback)]
