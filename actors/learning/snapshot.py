"""A copy of the training state in host memory, which is written while training goes on.

The state is packed into files of whole tensors, so the result does not depend on how it was sharded. The files are
dealt to the ranks, and each rank copies and writes only its own.
"""

import itertools
import mmap
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, BinaryIO

import torch
import torch.distributed as dist
from accelerate.utils import gather_object
from ray._private.utils import estimate_available_memory
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves, tree_map_only

from actors.model.tensor_files import local_rows, shard_rows
from actors.runtime.storage import StoragePath, write_with

_MOST_FILE_BYTES = 4 * 10**9
_LEAST_FILE_BYTES = 16 * 2**20
_FILES_PER_RANK = 8  # with fewer, the ranks' loads would be too unequal
_OWN_PAGES_BYTES = 2**18
_WRITERS = 2  # files at a time
_MOST_OF_FREE_MEMORY = 0.7  # Ray kills workers before a node's memory is full

Writer = Callable[[BinaryIO], object]


@dataclass(frozen=True)
class Snapshot:
    """One rank's files of a checkpoint."""

    name: str
    files: dict[str, Writer]
    is_copy: bool = True  # if not, the files refer to the state itself, and must be written before the next step

    def write(self, parent: StoragePath) -> None:
        """Needs no other rank, so any thread may call it. It frees each file's memory once that is written."""
        with ThreadPoolExecutor(_WRITERS) as threads:
            list(threads.map(lambda name: write_with(parent / self.name / name, self.files.pop(name)), [*self.files]))


def size_of(tree: Any) -> int:
    return sum(leaf.numel() * leaf.itemsize for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor))


def file_limit(total: int, ranks: int) -> int:
    """The size up to which files are filled, for `total` bytes in all."""
    if ranks == 1:
        return _MOST_FILE_BYTES
    return min(max(total // (ranks * _FILES_PER_RANK), _LEAST_FILE_BYTES), _MOST_FILE_BYTES)


def pack(parts: Sequence[Any], name: str, limit: int) -> dict[str, list[Any]]:
    """Fill files with neighbouring parts, and number them as transformers does. A part is never cut."""
    files: list[list[Any]] = [[]]
    used = 0
    for part in parts:
        if files[-1] and used + size_of(part) > limit:
            files.append([])
            used = 0
        files[-1].append(part)
        used += size_of(part)
    if len(files) == 1:
        return {name: files[0]}
    stem, suffix = name.split(".")
    return {f"{stem}-{number:05d}-of-{len(files):05d}.{suffix}": file for number, file in enumerate(files, 1)}


def deal(files: dict[str, Any], ranks: int) -> list[dict[str, Any]]:
    """Give each file, largest first, to the rank with the fewest bytes so far."""
    dealt: list[dict[str, Any]] = [{} for _ in range(ranks)]
    loads = [0] * ranks
    for name in sorted(files, key=lambda name: -size_of(files[name])):
        rank = loads.index(min(loads))
        dealt[rank][name] = files[name]
        loads[rank] += size_of(files[name])
    return dealt


def fits_on_hosts(dealt: Sequence[Any]) -> bool:
    """A collective. Whether every node has the memory for a copy of its ranks' files."""
    needed = max(map(size_of, dealt)) * int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return all(gather_object([needed <= _MOST_OF_FREE_MEMORY * estimate_available_memory()]))


@torch.no_grad()
def copy_to_host(dealt: Sequence[Any], rank: int) -> Any:
    """A collective. Returns `dealt[rank]` with a whole copy of each tensor. A device holds one of them at a time."""
    sharded = [[leaf for leaf in tree_leaves(files) if isinstance(leaf, DTensor)] for files in dealt]
    whole = _gather(sharded, rank) if any(sharded) else {}

    def copy(tensor: torch.Tensor) -> Any:
        return whole[id(tensor)] if isinstance(tensor, DTensor) else _host_copy(tensor)

    return tree_map_only(torch.Tensor, copy, dealt[rank])


def _gather(wanted: list[list[DTensor]], rank: int) -> dict[int, torch.Tensor]:
    """Host copies of `wanted[rank]`, by the id of each. In a turn every rank receives one, so that no link is idle."""
    torch.cuda.empty_cache()  # NCCL may need memory of its own for these connections
    turns = list(itertools.zip_longest(*(sorted(tensors, key=size_of, reverse=True) for tensors in wanted)))
    nothing = torch.empty(0, dtype=torch.uint8, device=next(filter(None, wanted))[0].device)
    parts = [[nothing if each is None else _local_bytes(each) for each in turn] for turn in turns]
    outgoing = nothing.new_empty(max(map(size_of, parts)))
    incoming = nothing.new_empty(size_of(turns[0][rank]))
    whole = {}
    for turn, sent in zip(turns, parts, strict=True):
        mine, sizes = turn[rank], [0] * len(turn)
        if mine is not None:
            sizes = [len(shard_rows(mine, sender)) * size_of(mine) // len(mine) for sender in range(len(turn))]
        received, sending = incoming[: sum(sizes)], torch.cat(sent, out=outgoing[: size_of(sent)])
        dist.all_to_all_single(received, sending, sizes, [len(part) for part in sent])
        if mine is not None:
            whole[id(mine)] = _host_copy(received.view(mine.dtype).view(mine.shape))
    return whole


def _local_bytes(tensor: DTensor) -> torch.Tensor:
    return local_rows(tensor)[0].reshape(-1).view(torch.uint8)


def _host_copy(tensor: torch.Tensor) -> torch.Tensor:
    """A large copy gets pages of its own. The heap would not give them back to the system once it is written."""
    if tensor.nbytes < _OWN_PAGES_BYTES:
        return tensor.to("cpu", copy=True)
    pages = mmap.mmap(-1, tensor.nbytes, flags=mmap.MAP_PRIVATE)
    return torch.frombuffer(pages, dtype=tensor.dtype).view(tensor.shape).copy_(tensor)
