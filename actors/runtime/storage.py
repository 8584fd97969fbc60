"""Folders that may be on this machine or in an object store."""

import errno
import functools
import io
import logging
import os
import re
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, TypeVar
from urllib.parse import parse_qs, unquote, urlsplit

from actors.errors import summary

log = logging.getLogger("grpo")

T = TypeVar("T")

_SCHEMES = ("s3", "gs", "gcs")
_PAUSES_S = (1, 4)  # between tries, in addition to the client's own retries
_LONG_PAUSES_S = (1, 4, 15, 60, 120)
_GCS_RETRY_S = 15  # the GCS client would otherwise retry in silence for 15 minutes
_CHUNK = 16 * 2**20
_MOST_UNSENT = 64 * 2**20  # bytes of one upload


@dataclass(frozen=True, repr=False)
class RemotePath:
    """The part of `Path` that an object store can keep. An object is written whole or not at all."""

    uri: str
    below: tuple[str, ...] = ()

    def __truediv__(self, name: str) -> "RemotePath":
        return replace(self, below=(*self.below, *name.split("/")))

    def __str__(self) -> str:
        """The URI without any credentials."""
        location, mark, query = re.sub(r"(?<=://)[^@]*:[^@]*@", "", self.uri).partition("?")
        return "/".join([location.rstrip("/"), *self.below]) + mark + query

    __repr__ = __str__

    @property
    def name(self) -> str:
        return str(self).partition("?")[0].rpartition("/")[2]

    @property
    def parent(self) -> "RemotePath":
        if self.below:
            return replace(self, below=self.below[:-1])
        location, mark, query = self.uri.partition("?")
        return RemotePath(location.rstrip("/").rpartition("/")[0] + mark + query)

    def exists(self) -> bool:
        return self._with(lambda fs, path: fs.get_file_info(path).type.name != "NotFound")

    def is_file(self) -> bool:
        return self._with(lambda fs, path: fs.get_file_info(path).is_file)

    def read_bytes(self, most: int | None = None) -> bytes:
        def read(fs: Any, path: str) -> bytes:
            with fs.open_input_stream(path, compression=None) as stream:
                return stream.read(most)

        return self._with(read)

    def write_bytes(self, data: bytes) -> None:
        def write(fs: Any, path: str) -> None:
            with fs.open_output_stream(path, compression=None) as stream:
                stream.write(data)

        self._with(write)

    def unlink(self, missing_ok: bool = False) -> None:
        with suppress(FileNotFoundError) if missing_ok else nullcontext():
            self._with(lambda fs, path: fs.delete_file(path))

    def _with(self, operation: Callable[[Any, str], T]) -> T:
        return _retried(lambda: operation(*_opened(self)), _PAUSES_S)


StoragePath = Path | RemotePath


def locate(name: str | os.PathLike[str]) -> StoragePath:
    """Turn a folder's name or a URI into a path. Raises ValueError for a URI that is not supported."""
    text = os.fspath(name)
    if "://" not in text:
        return Path(os.path.expanduser(text)).resolve()
    url = urlsplit(text)
    if url.scheme == "file":
        return Path(unquote(url.path)).resolve()
    if url.scheme not in _SCHEMES or not url.netloc:
        raise ValueError("should be a folder, or a URI such as s3://bucket/folder or gs://bucket/folder")
    return RemotePath(text)


def listing(folder: StoragePath, recursive: bool = False) -> dict[str, int | None]:
    """The size of each entry by its relative name, with None for a folder. A missing folder counts as empty."""
    from pyarrow.fs import FileSelector

    fs, path = _opened(folder)
    # On GCS, Arrow lists only the folders that have a marker object. The others show in the names of their files.
    selector = FileSelector(path, allow_not_found=True, recursive=recursive or _is_on_gcs(folder))
    sizes: dict[str, int | None] = {}
    for info in _retried(lambda: fs.get_file_info(selector), _pauses(folder)):
        parts = info.path.removeprefix(path).strip("/").split("/")
        sizes |= dict.fromkeys("/".join(parts[:depth]) for depth in range(1, len(parts)))
        sizes["/".join(parts)] = info.size if info.is_file else None
    return {name: size for name, size in sizes.items() if name and (recursive or "/" not in name)}


def files_in(folder: StoragePath, recursive: bool = False) -> dict[str, int]:
    return {name: size for name, size in listing(folder, recursive).items() if size is not None}


def read_start(file: StoragePath, size: int) -> bytes:
    if isinstance(file, RemotePath):
        return file.read_bytes(size)
    with file.open("rb") as opened:
        return opened.read(size)


def read_with(file: StoragePath, read: Callable[[BinaryIO], T]) -> T:
    """Call `read` with the open file. It can seek, so it need not download all of a file in an object store."""

    def attempt() -> T:
        if isinstance(file, Path):
            opened = file.open("rb")
        else:
            fs, path = _opened(file)
            opened = fs.open_input_file(path)
        with opened:
            return read(opened)

    return _retried(attempt, _pauses(file))


def read_part(file: StoragePath, start: int, size: int) -> bytearray:
    """An object store is asked for these bytes alone. There are fewer if the file ends before them."""

    def read(opened: Any) -> bytearray:
        if isinstance(file, RemotePath):
            return bytearray(opened.read_at(size, start))
        data = bytearray(size)
        opened.seek(start)
        del data[opened.readinto(data) :]
        return data

    return read_with(file, read)


def write_with(file: StoragePath, write: Callable[[BinaryIO], object]) -> None:
    """Call `write` with a stream to the file, and wait until it is stored. It keeps trying for some minutes."""

    def attempt() -> None:
        with _output(file) as stream:
            try:
                write(stream)
            except RuntimeError as error:  # `torch.save` hides the stream's error behind one of its own
                raise error.__context__ if isinstance(error.__context__, OSError) else error from None

    _retried(attempt, () if isinstance(file, Path) else _LONG_PAUSES_S)
    if isinstance(file, Path):
        sync(file)


def atomic_write(file: StoragePath, data: bytes, mode: int = 0o666) -> None:
    """Write so that a reader sees the old contents or the new, even after a power cut. The umask narrows `mode`."""
    if isinstance(file, RemotePath):
        return file.write_bytes(data)
    file.parent.mkdir(parents=True, exist_ok=True)
    partial = file.with_name(f".{file.name}.partial")
    try:
        partial.unlink(missing_ok=True)
        with open(partial, "wb", opener=functools.partial(os.open, mode=mode)) as opened:
            opened.write(data)
        sync(partial)
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)
    return None


def sync(path: Path) -> None:
    """Waits until a file's contents, or the names in a folder, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some mounts cannot do it, above all for a folder
            raise
    finally:
        os.close(descriptor)


def copy_files(source: StoragePath, target: StoragePath, names: Iterable[str] | None = None) -> None:
    """Copy these files, or every file below `source`."""
    pauses = _pauses(source) or _pauses(target)

    def copy(name: str) -> None:
        fs, path = _opened(source / name)
        with fs.open_input_stream(path, compression=None) as reader, _output(target / name) as writer:
            shutil.copyfileobj(reader, writer, _CHUNK)

    if names is None:
        names = files_in(source, recursive=True)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda name: _retried(functools.partial(copy, name), pauses), names))


def remove_tree(folder: StoragePath) -> None:
    fs, path = _opened(folder)
    with suppress(FileNotFoundError):  # GCS also raises this after deleting a folder that has no marker object
        _retried(lambda: folder.exists() and fs.delete_dir(path), _pauses(folder))


class _Upload(io.RawIOBase):
    """Arrow queues the parts of an S3 upload without a limit, so this waits for them now and then."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._unsent = 0

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        for start in range(0, len(view), _CHUNK):
            self._unsent += self._stream.write(view[start : start + _CHUNK])
            if self._unsent >= _MOST_UNSENT:
                self._stream.flush()
                self._unsent = 0
        return len(view)


@contextmanager
def _output(file: StoragePath) -> Iterator[Any]:
    if isinstance(file, Path):
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("wb") as opened:
            yield opened
    else:
        fs, path = _opened(file)
        with fs.open_output_stream(path, compression=None) as stream:
            yield _Upload(stream)


def _opened(place: StoragePath) -> tuple[Any, str]:
    """The Arrow file system of a path, and the path within that file system."""
    if isinstance(place, RemotePath):
        fs, root = _file_system(place.uri)
        return fs, "/".join([root.rstrip("/"), *place.below])
    from pyarrow.fs import LocalFileSystem

    return LocalFileSystem(), str(place)


@functools.cache
def _file_system(uri: str) -> tuple[Any, str]:
    from pyarrow import ArrowInvalid
    from pyarrow.fs import FileSystem

    location, _, query = uri.partition("?")
    if _is_on_gcs(RemotePath(uri)) and "retry_limit_seconds" not in parse_qs(query):
        uri = f"{location}?{query}{'&' if query else ''}retry_limit_seconds={_GCS_RETRY_S}"
    try:
        return FileSystem.from_uri(uri)
    except ArrowInvalid as error:
        raise OSError(str(error).replace(uri, str(RemotePath(uri)))) from None


def _is_on_gcs(place: StoragePath) -> bool:
    return isinstance(place, RemotePath) and urlsplit(place.uri).scheme in ("gs", "gcs")


def _pauses(place: StoragePath) -> Sequence[float]:
    return () if isinstance(place, Path) else _PAUSES_S


def _retried(operation: Callable[[], T], pauses: Sequence[float]) -> T:
    for pause in pauses:
        try:
            return operation()
        except FileNotFoundError:
            raise
        except OSError as error:
            if pause != pauses[0]:
                log.warning("The storage has failed again (%s). Trying once more in %g s.", summary(error), pause)
            time.sleep(pause)
    return operation()
