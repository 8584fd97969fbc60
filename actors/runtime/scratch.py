"""Temporary folders that do not outlive a killed process for long."""

import fcntl
import os
import shutil
import socket
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Make a locked temporary folder, and remove this node's unlocked ones, whose owners must have died."""
    # The name includes the host, because nodes that share the temporary folder over NFS cannot see each other's locks.
    prefix = f"grpo-scratch-{zlib.crc32(socket.gethostname().encode()):08x}-"
    for left in Path(tempfile.gettempdir()).glob(f"{prefix}*"):
        with suppress(OSError), _locked(left):
            shutil.rmtree(left)
    folder = Path(tempfile.mkdtemp(prefix=f".{prefix}"))
    with _locked(folder):
        folder = folder.rename(folder.with_name(folder.name[1:]))  # others must not find it before it is locked
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)
