"""What a model's or an adapter's weight files hold, found without reading them whole."""

import hashlib
import json
import os
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, TypeVar

from actors.runtime.storage import RemotePath, StoragePath, read_with

# In the order in which transformers and peft look for them.
MODEL_FILES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")

_READS, _READ_BYTES = 4096, 4096

Shapes = dict[str, tuple[int, ...]]  # by the name of a tensor
_P = TypeVar("_P", Path, RemotePath)


@dataclass(frozen=True)
class StoredTensor:
    """Where a tensor's bytes lie in a file."""

    file: StoragePath
    start: int
    size: int  # in bytes
    shape: tuple[int, ...] = ()
    dtype: str = "U8"  # as safetensors names it


def weight_files(folder: _P, names: tuple[str, ...] = MODEL_FILES) -> list[_P]:
    """The files that loading this folder would read. The list is empty if the folder holds no weights."""
    first = next((folder / name for name in names if (folder / name).is_file()), None)
    if first is None:
        return []
    if not first.name.endswith(".json"):
        return [first]
    return [folder / shard for shard in sorted(set(json.loads(first.read_bytes())["weight_map"].values()))]


def stored_tensors(file: StoragePath) -> dict[str, StoredTensor]:
    """Read the header of a safetensors file. Raises ValueError if the file is cut short, or is something else."""

    def read_header(opened: BinaryIO) -> tuple[bytes, int]:
        size = opened.seek(0, os.SEEK_END)
        opened.seek(0)
        (length,) = struct.unpack("<Q", opened.read(8).ljust(8, b"\xff"))
        if 8 + length > size:
            raise ValueError(f"{file.name} is no safetensors file, or is cut short")
        return opened.read(length), size

    text, size = read_with(file, read_header)
    header = json.loads(text)
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        start, end = (8 + len(text) + offset for offset in entry["data_offsets"])
        if end > size:
            raise ValueError(f"{file.name} is cut short")
        tensors[name] = StoredTensor(file, start, end - start, tuple(entry["shape"]), entry["dtype"])
    return tensors


def shapes(files: list[Path]) -> Shapes:
    import torch

    found: Shapes = {}
    for file in files:
        is_pickle = file.suffix != ".safetensors"
        tensors = torch.load(file, map_location="meta", weights_only=True) if is_pickle else stored_tensors(file)
        found |= {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    return found


def fingerprint(files: list[Path]) -> str:
    """A digest of parts of every tensor, because a fine-tune may have changed only a few of them.

    It reads about 16 MB, and depends neither on the files' place and times nor on how safetensors are sharded.
    """
    tensors: dict[str, StoredTensor] = {}
    for file in files:
        if file.suffix == ".safetensors":
            tensors |= stored_tensors(file)
        else:  # only unpickling would find its tensors, so the file counts as one
            tensors[file.name] = StoredTensor(file, 0, file.stat().st_size)
    reads = max(1, _READS // max(1, len(tensors)))
    digests = {}
    for file in files:
        with file.open("rb") as opened:
            for name, tensor in tensors.items():
                if tensor.file == file:
                    digests[name] = (tensor.shape, _sample(opened.fileno(), tensor, reads))
    return hashlib.sha256(json.dumps(digests, sort_keys=True).encode()).hexdigest()[:32]


def _sample(descriptor: int, tensor: StoredTensor, reads: int) -> str:
    """Hash the end of each of `reads` equal parts. Ends are read because added tokens' embeddings come last."""
    digest = hashlib.sha256()
    part = max(_READ_BYTES, -(-tensor.size // reads))
    for end in range(tensor.size, 0, -part):
        start = max(0, end - _READ_BYTES)
        digest.update(os.pread(descriptor, end - start, tensor.start + start))
    return digest.hexdigest()
