"""The files and secrets that the driver's machine has and another node may lack. Actors get them as arguments."""

import fcntl
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from actors.masking import known_secrets, remember_secrets

_CHUNK = 64 * 2**20
_SAMPLES = 256


@dataclass(frozen=True)
class FileBundle:
    """Files that belong together. A node uses its own files if it has them all, and otherwise fetches them all."""

    sizes: Mapping[str, int]  # by absolute path
    key: str  # names the copy in a node's cache
    sample: str | None  # for a model, a digest of some bytes, which a node's own files must match

    @classmethod
    def of(cls, files: Iterable[Path], is_model: bool = False) -> "FileBundle":
        stats = {str(file): file.stat() for file in sorted(files)}
        key = hashlib.sha256(repr([(name, s.st_size, s.st_mtime_ns) for name, s in stats.items()]).encode())
        sizes = {name: stat.st_size for name, stat in stats.items()}
        return cls(sizes, key.hexdigest()[:24], _sample(sizes) if is_model else None)

    @classmethod
    def of_model(cls, folder: Path) -> "FileBundle":
        return cls.of((file for file in folder.iterdir() if file.is_file()), is_model=True)

    def is_here(self) -> bool:
        return all(map(os.path.isfile, self.sizes)) and (not self.sample or _sample(self.sizes) == self.sample)

    def is_named_by(self, path: str) -> bool:
        """Whether the path is one of these files or, for a model, their folder."""
        return path in self.sizes or (bool(self.sample) and path in map(os.path.dirname, self.sizes))


@dataclass(frozen=True)
class DriverFiles:
    """Maps the driver's paths to paths on the current node, and fetches the files if the node lacks them."""

    node: str | None = None  # the driver's node
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)  # environment variables
    bundles: tuple[FileBundle, ...] = ()
    to_mask: tuple[str, ...] = field(default_factory=known_secrets, repr=False, compare=False)

    def set_secrets(self) -> None:
        os.environ.update(self.secrets)
        remember_secrets({"secrets": self.to_mask})

    def local_path(self, path: str) -> str:
        """Where one of the driver's files or models is on this node. Any other text is returned unchanged."""
        return self._in_first([bundle for bundle in self.bundles if bundle.is_named_by(path)], path)

    def local_folder(self, path: str) -> str:
        """Where one of the driver's folders of code is on this node."""
        inside = [p for p in self.bundles if not p.sample and any(name.startswith(f"{path}/") for name in p.sizes)]
        return self._in_first(inside, path)

    def _in_first(self, bundles: list[FileBundle], path: str) -> str:
        if not bundles or self.node in (None, this_node()) or bundles[0].is_here():
            return path
        return f"{self._fetched(bundles[0])}{path}"

    def _fetched(self, bundle: FileBundle) -> Path:
        """Copy the bundle from the driver, once per node, and return the folder that stands for its `/`."""
        cache = Path(tempfile.gettempdir(), f"grpo-files-{os.getuid()}")
        cache.mkdir(mode=0o700, exist_ok=True)
        if cache.stat().st_uid != os.getuid():
            raise PermissionError(f"{cache} belongs to another user. Remove it")
        root, partial = cache / bundle.key, cache / f"{bundle.key}.partial"
        with (cache / f"{bundle.key}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not root.exists():
                shutil.rmtree(partial, ignore_errors=True)
                read = ray.remote(_read_chunk).options(num_cpus=0, **on_node(str(self.node)))
                for name, size in bundle.sizes.items():
                    target = Path(f"{partial}{name}")
                    target.parent.mkdir(parents=True, exist_ok=True)
                    with target.open("wb") as file:
                        file.writelines(ray.get(read.remote(name, offset)) for offset in range(0, size, _CHUNK))
                partial.rename(root)
        return root


def _sample(names: Iterable[str]) -> str:
    """Hash parts of each file. Sizes cannot tell two fine-tunes apart, and reading every byte would take minutes."""
    digest = hashlib.sha256()
    for name in names:
        size = os.path.getsize(name)
        digest.update(str(size).encode())
        with open(name, "rb") as file:
            for part in range(_SAMPLES):
                digest.update(os.pread(file.fileno(), 4096, size * part // _SAMPLES))
    return digest.hexdigest()


def this_node() -> str:
    return ray.get_runtime_context().get_node_id()


def on_node(node: str) -> dict[str, Any]:
    """Ray's options for running on exactly this node."""
    return {"scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False)}


def _read_chunk(name: str, offset: int) -> bytes:
    with open(name, "rb") as file:
        return os.pread(file.fileno(), _CHUNK, offset)
