"""Keeping two jobs out of one run folder, on storage that has no locks.

Each contender writes a file of its own and then looks for others, so of any two, at least one sees the other.
"""

import json
import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import psutil

from actors.errors import InputError, RunError
from actors.runtime.storage import StoragePath, atomic_write, listing

log = logging.getLogger("grpo")

_PREFIX = ".lease-"
_RENEW_EVERY_S = 5.0
_EXPIRY_S = 60.0
_SKEW_S = 300  # how far the clocks of two machines may differ


class Lease:
    """One job's claim on a folder. A thread keeps renewing it, and it expires if the job dies."""

    def __init__(self, folder: StoragePath) -> None:
        self._folder = folder
        self._name = f"{_PREFIX}{uuid.uuid4().hex}"
        self._holder = {
            "host": socket.gethostname(),
            "machine": _machine(),
            "pid": os.getpid(),
            "started": _started(os.getpid()),
        }
        self._renewed = time.monotonic()
        self._is_held = self._is_lost = False
        self._renewing = threading.Lock()

    @contextmanager
    def held(self) -> Iterator[None]:
        self._write()
        done = threading.Event()
        renewer = threading.Thread(target=self._keep_renewing, args=(done,), daemon=True)
        renewer.start()
        try:
            for name in self._others():
                self._wait_for(name)
            self._is_held = True
            self._renew()
            yield
        finally:
            done.set()
            renewer.join()
            with suppress(OSError):
                (self._folder / self._name).unlink(missing_ok=True)

    @contextmanager
    def claimed(self) -> Iterator[Self]:
        """Hold the lease, and report an unusable folder as bad input. A new folder is removed if it stays empty."""
        folder = self._folder
        paths = (folder, *folder.parents) if isinstance(folder, Path) else ()
        missing = [path for path in paths if not os.path.lexists(path)]
        try:
            with ExitStack() as stack:
                try:
                    stack.enter_context(self.held())
                except OSError as error:
                    cause = error.strerror if isinstance(folder, Path) else f"{error}. Check the bucket and credentials"
                    raise InputError(f"output_dir {folder} cannot be used: {cause}. Choose another.") from None
                yield self
        finally:
            with suppress(OSError):
                for path in missing:
                    path.rmdir()

    def check(self) -> None:
        """Raise if the lease is lost. Call this before writing, since a frozen process may be taken for dead."""
        if self._is_held and time.monotonic() - self._renewed > _EXPIRY_S / 2:
            self._renew()
        if self._is_lost:
            raise RunError(
                f"this job's lease on {self._folder} has expired or was removed. Another job may have it now."
            )

    def _wait_for(self, name: str) -> None:
        """Wait until another job's lease is gone or has expired, and raise if that job proves to be alive."""
        previous = None
        since = time.monotonic()
        while (other := self._read(name)) is not None:
            is_local = other.get("machine") == self._holder["machine"]
            if is_local and _started(other["pid"]) != other["started"]:
                break
            is_old = time.time() - other.get("at", time.time()) > _EXPIRY_S + _SKEW_S
            if is_local or (previous and other != previous):  # its process is running, or it has just been renewed
                if other.get("held") or name < self._name:  # of two newcomers, one gives way
                    raise InputError(
                        f"another run is using {self._folder} (process {other.get('pid')} on {other.get('host')}). "
                        "Wait for it, or choose another output_dir."
                    )
                since = time.monotonic()
            elif is_old or time.monotonic() - since > _EXPIRY_S:
                break
            elif previous is None:
                message = "A job on %s holds %s. Waiting up to %.0f s to see if it is alive."
                log.info(message, other.get("host"), self._folder, _EXPIRY_S)
            previous = other
            time.sleep(_RENEW_EVERY_S / 10)
        (self._folder / name).unlink(missing_ok=True)

    def _read(self, name: str) -> dict[str, Any] | None:
        try:
            return dict(json.loads((self._folder / name).read_bytes()))
        except FileNotFoundError:
            return None
        except (ValueError, TypeError):
            return {"host": "an unknown machine"}

    def _keep_renewing(self, done: threading.Event) -> None:
        while not done.wait(_RENEW_EVERY_S):
            with suppress(OSError):  # `check` reports it if it lasts
                self._renew()

    def _renew(self) -> None:
        with self._renewing:
            self._is_lost = self._is_lost or not (self._folder / self._name).exists()
            if not self._is_lost:
                self._write()
                if self._is_held and time.monotonic() - self._renewed > _EXPIRY_S / 2:  # it may have expired meanwhile
                    self._is_lost = any((self._read(name) or {}).get("held") for name in self._others())
                self._renewed = time.monotonic()

    def _others(self) -> list[str]:
        return [name for name in listing(self._folder) if name.startswith(_PREFIX) and name != self._name]

    def _write(self) -> None:
        record = self._holder | {"held": self._is_held, "at": time.time()}
        atomic_write(self._folder / self._name, json.dumps(record).encode())


def _machine() -> str:
    """Identify the machine, so that two processes get the same result only if they share their process ids."""
    try:
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return f"{socket.gethostname()} {uuid.getnode()}"


def _started(pid: int) -> int | None:
    """Return when a process started, counted from boot. That tells it from a later process with the same id."""
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        if process.status() != psutil.STATUS_ZOMBIE:
            return round(100 * (process.create_time() - psutil.boot_time()))
    return None
