"""A broadcast group of one learner and the generators' workers: NCCL between GPUs, and gloo between CPUs."""

import json
import socket
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from actors.errors import summary
from actors.weights.transfer import Rendezvous

Tensors = dict[str, torch.Tensor]

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_PIECE = 2**20  # numbers that are widened at a time


class Channel:
    """Rank 0 sends layers, and the other ranks receive them. Every wait has a deadline.

    No method raises, because the caller has to stay in step with its own peers, the ranks of FSDP or of tensor
    parallelism. The first failure is kept in `problem` and closes the channel, after which nothing is sent or received.
    """

    def __init__(self, at: Rendezvous, rank: int, device: torch.device, listener: socket.socket | None = None) -> None:
        """Waits for all ranks. Rank 0 gives the `listener` that `at` names."""
        self.problem: str | None = None
        self._device = device
        self._group: _Gloo | _Nccl | None = None
        with self.noting_failure():
            if device.type != at.device_type:
                raise RuntimeError(f"the learner computes on {at.device_type}, and a generator on {device.type}")
            store = dist.TCPStore(  # type: ignore[attr-defined]
                at.host,
                at.port,
                is_master=rank == 0,
                timeout=timedelta(seconds=at.timeout_s),
                wait_for_workers=False,
                master_listen_fd=listener.detach() if listener else None,
            )
            self._group = _Gloo(store, rank, at) if device.type == "cpu" else _Nccl(store, rank, at, device)

    def send(self, layer: Tensors) -> None:
        if not self._group:
            return
        with self.noting_failure():
            described = [(name, str(each.dtype).removeprefix("torch."), each.shape) for name, each in layer.items()]
            text = json.dumps([described, checksums(layer.values())]).encode()
            header = torch.frombuffer(bytearray(text), dtype=torch.uint8).to(self._device)
            self._broadcast([torch.tensor([len(header)], device=self._device)])
            self._broadcast([header, *layer.values()])

    def receive(self) -> Tensors:
        """A layer with exactly the bits that were sent, or else nothing."""
        if not self._group:
            return {}
        with self.noting_failure():
            self._broadcast([length := torch.zeros(1, dtype=torch.int64, device=self._device)])
            self._broadcast([header := torch.zeros(int(length), dtype=torch.uint8, device=self._device)])
            described, sent = json.loads(header.cpu().numpy().tobytes())
            layer = {
                name: torch.empty(shape, dtype=getattr(torch, dtype), device=self._device)
                for name, dtype, shape in described
            }
            self._broadcast(layer.values())
            for name, theirs, ours in zip(layer, sent, checksums(layer.values()), strict=True):
                if theirs != ours:
                    raise RuntimeError(f"{name} arrived with other values than were sent")
            return layer
        return {}

    @contextmanager
    def noting_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.problem = self.problem or summary(error)
            self.close()

    def close(self) -> None:
        group, self._group = self._group, None
        if group:
            group.close()

    def _broadcast(self, tensors: Iterable[torch.Tensor]) -> None:
        assert self._group
        self._group.broadcast([tensor.view(-1).view(torch.uint8) for tensor in tensors])


def checksums(tensors: Iterable[torch.Tensor]) -> list[int]:
    """The sum of each tensor's bit patterns. It wraps around in the tensor's own width, so it needs no wider copy."""
    bits = [tensor.detach().view(_INTEGERS[tensor.itemsize]) for tensor in tensors]
    sums = [each.sum(dtype=each.dtype) for each in bits]
    return [int(each) for each in sums]  # only now, so that a GPU is waited for once


def ordered_checksum(tensor: torch.Tensor) -> int:
    """Slower than `checksums`, but it also changes if the same numbers lie in another order, as kernels pack them."""
    bits = tensor.detach().view(_INTEGERS[tensor.itemsize]).flatten()
    total = torch.zeros((), dtype=torch.int64, device=bits.device)
    for start in range(0, len(bits), _PIECE):
        piece = bits[start : start + _PIECE]
        total += (piece * torch.arange(start + 1, start + 1 + len(piece), device=bits.device)).sum()
    return int(total)


class _Gloo:
    def __init__(self, store: Any, rank: int, at: Rendezvous) -> None:
        self._group: Any = dist.ProcessGroupGloo(store, rank, at.size, timedelta(seconds=at.timeout_s))

    def broadcast(self, tensors: list[torch.Tensor]) -> None:
        for tensor in tensors:
            self._group.broadcast(tensor, 0).wait()

    def close(self) -> None:
        del self._group  # which closes its sockets, so that the other ranks need not wait for their deadline


class _Nccl:
    """vLLM's communicator. Unlike torch's, it does not end its process when a peer is gone, but it has no deadline."""

    def __init__(self, store: Any, rank: int, at: Rendezvous, device: torch.device) -> None:
        from vllm.distributed.device_communicators.pynccl import PyNcclCommunicator
        from vllm.distributed.utils import StatelessProcessGroup
        from vllm.utils.nccl import unpinned_nccl_env

        joined: Future[Any] = Future()

        def join() -> None:
            try:
                joined.set_result(PyNcclCommunicator(StatelessProcessGroup(rank, at.size, store), device))
            except Exception as error:
                joined.set_exception(error)

        self._device, self._timeout_s = device, at.timeout_s
        self._is_closed = False
        with unpinned_nccl_env():
            threading.Thread(target=join, daemon=True).start()  # it cannot be interrupted, only left behind
            self._communicator = joined.result(at.timeout_s)
        if self._communicator.disabled:  # it would then skip every broadcast in silence
            raise RuntimeError("vLLM cannot load NCCL, or VLLM_DISABLE_PYNCCL is set")

    def broadcast(self, tensors: list[torch.Tensor]) -> None:
        stream = torch.cuda.current_stream(self._device)
        deadline = threading.Timer(self._timeout_s, self.close)  # aborting is what ends a wait in NCCL
        deadline.start()
        try:
            for tensor in tensors:
                if not self._is_closed:
                    self._communicator.broadcast(tensor, 0, stream)
            stream.synchronize()
        finally:
            deadline.cancel()
        if self._is_closed:
            raise TimeoutError(f"a broadcast did not end in {self._timeout_s:g} s")

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            self._communicator.destroy()
