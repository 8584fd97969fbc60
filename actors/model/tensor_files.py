"""Reading rows of stored tensors, and writing safetensors, on a disk or in an object store.

The libraries' own functions need a local file, and map all of it into memory or build all of it there.
"""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, BinaryIO

import torch
from safetensors.torch import _TYPES
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only

from actors.model.weight_files import stored_tensors
from actors.runtime.storage import RemotePath, StoragePath, read_part, read_with

_PIECE_BYTES, _REMOTE_PIECE_BYTES = 2**20, 8 * 2**20
_THREADS = 8  # an object store sends each request slowly

Read = Callable[[], object]


@dataclass(frozen=True)
class LazyTensor:
    """A tensor in a file."""

    file: StoragePath
    start: int  # the offset of its first number
    like: torch.Tensor  # on the meta device, with its shape, strides and type

    def empty(self, device: torch.device | str = "cpu") -> torch.Tensor:
        """Room for it. `empty_like` of a meta tensor runs in Python, which is slow for an adapter's many tensors."""
        return torch.empty(self.like.shape, dtype=self.like.dtype, device=device)

    def read(self) -> torch.Tensor:
        if not self.like.numel():
            return self.empty()
        last = sum((size - 1) * stride for size, stride in zip(self.like.shape, self.like.stride(), strict=True))
        size = (last + 1) * self.like.itemsize
        data = read_part(self.file, self.start, size)
        if len(data) < size:
            raise ValueError(f"{self.file} is cut short")
        return torch.frombuffer(data, dtype=self.like.dtype).as_strided(self.like.shape, self.like.stride())

    def pieces(self, rows: range | None = None) -> Iterator[tuple[range, "LazyTensor"]]:
        """Cut these rows, or all of them, into runs that are small enough to read at once."""
        rows = range(len(self.like)) if rows is None else rows
        row_bytes = self.like.stride(0) * self.like.itemsize
        most = _REMOTE_PIECE_BYTES if isinstance(self.file, RemotePath) else _PIECE_BYTES
        step = max(1, most // max(1, row_bytes))
        for first in rows[::step]:
            run = range(first, min(first + step, rows.stop))
            yield run, replace(self, start=self.start + first * row_bytes, like=self.like[run.start : run.stop])

    def reads_into(self, target: torch.Tensor) -> list[Read]:
        """The reads that fill the part of `target` that this rank has."""
        if target.shape != self.like.shape:
            raise ValueError(f"{self.file} has a tensor of shape {list(self.like.shape)}, not {list(target.shape)}")
        if not target.ndim or (self.like.nbytes <= _PIECE_BYTES and not isinstance(target, DTensor)):
            return [partial(self._copy_to, target.detach())]
        local, rows = local_rows(target)
        return [
            partial(piece._copy_to, local[run.start - rows.start : run.stop - rows.start])
            for run, piece in self.pieces(rows)
        ]

    def _copy_to(self, target: torch.Tensor) -> None:
        target.copy_(self.read())


def run_reads(reads: Iterable[Read]) -> None:
    with ThreadPoolExecutor(_THREADS) as threads:
        list(threads.map(lambda read: read(), reads))


def shard_rows(tensor: DTensor, rank: int) -> range:
    """The rows that FSDP gives a rank. The last ranks may have fewer, or none."""
    most = math.ceil(len(tensor) / tensor.device_mesh.size())
    return range(len(tensor))[rank * most : (rank + 1) * most]


def local_rows(tensor: torch.Tensor) -> tuple[torch.Tensor, range]:
    """The part of a tensor that is in this rank's memory, and which rows of the whole that is."""
    tensor = tensor.detach()
    if isinstance(tensor, DTensor):
        return tensor.to_local(), shard_rows(tensor, tensor.device_mesh.get_local_rank())
    return tensor, range(len(tensor))


def open_safetensors(files: Iterable[StoragePath]) -> dict[str, LazyTensor]:
    with ThreadPoolExecutor(_THREADS) as threads:
        headers = list(threads.map(stored_tensors, files))
    return {
        name: LazyTensor(each.file, each.start, torch.empty(each.shape, dtype=_TYPES[each.dtype], device="meta"))
        for header in headers
        for name, each in header.items()
    }


def open_pickles(files: Iterable[StoragePath]) -> list[Any]:
    """What `torch.save` wrote to each file, with a `LazyTensor` in the place of each tensor."""

    def lazy(file: StoragePath, like: Any) -> LazyTensor:
        return LazyTensor(file, like.untyped_storage()._checkpoint_offset + like.storage_offset() * like.itemsize, like)

    def open_one(file: StoragePath) -> Any:
        saved = read_with(file, partial(torch.load, map_location="meta", weights_only=True))
        return tree_map_only(torch.Tensor, partial(lazy, file), saved)

    with ThreadPoolExecutor(_THREADS) as threads:
        return list(threads.map(open_one, files))


def write_safetensors(tensors: Mapping[str, torch.Tensor], stream: BinaryIO) -> None:
    type_names = {dtype: name for name, dtype in _TYPES.items()}
    names = sorted(tensors, key=lambda name: (-tensors[name].itemsize, name))  # so that every tensor is aligned
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in names:
        tensor = tensors[name]
        start, end = end, end + tensor.nbytes
        header[name] = {"dtype": type_names[tensor.dtype], "shape": tensor.shape, "data_offsets": (start, end)}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    stream.write(len(text).to_bytes(8, "little") + text)
    for name in names:
        stream.write(tensors[name].cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
