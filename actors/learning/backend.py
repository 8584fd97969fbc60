"""Ray Train's torch backend, with a rendezvous that listens on the node's address alone.

torch's own listens on every interface, even when Ray is on loopback.
"""

import socket
from datetime import timedelta
from typing import Any

import ray
import torch.distributed as dist
from ray.train.torch.config import TorchConfig, _set_torch_distributed_env_vars, _TorchBackend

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
    store = dist.TCPStore(address, port, ranks, is_master=rank == 0, timeout=timeout, master_listen_fd=descriptor)
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=timeout)


class _Backend(_TorchBackend):
    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        address, port = worker_group.execute_single(0, _listen)
        worker_group.execute(_join, address, port, backend_config.backend, backend_config.timeout_s)


class NodeBoundTorchConfig(TorchConfig):
    @property
    def backend_cls(self) -> type:
        return _Backend
