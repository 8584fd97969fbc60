"""An environment worker, as a Ray actor.

Plain calls get its main thread, so that they can use signals. Ray has no actor with both that and an event loop, so
async calls run on a loop in another thread, and the pool asks for their outcomes.
"""

import asyncio
import functools
import os
import random
import signal
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import psutil
from ray import cloudpickle

from actors.environments.calls import Call, Outcome, Sources
from actors.environments.host import Host
from actors.environments.remote import Path, pickled, portable
from actors.runtime.driver_files import DriverFiles, this_node
from actors.scoring.actor import Process
from actors.scoring.config import with_paths
from actors.scoring.loading import CodeSnapshot
from actors.scoring.usage import own_memory


@dataclass(frozen=True)
class EnvironmentSetup:
    pickled_sources: bytes  # a callable may need `search_path` to be unpickled
    search_path: Sequence[str]
    driver_files: DriverFiles
    code: CodeSnapshot
    access_timeout_s: float  # for a reward that reads or calls an instance


@dataclass(frozen=True)
class Loaded:
    memory: int


@dataclass(frozen=True)
class Progress:
    """What has become of the async calls since the pool last asked."""

    outcomes: dict[int, Outcome]  # by the call's number
    late: list[int]  # these missed their deadline, and have been cancelled
    blocked_s: float  # for how long the loop has not run


class _AccessIsLate(BaseException):
    """The user's `except Exception` must not catch it."""


class EnvironmentWorker:
    def __init__(self) -> None:
        # Ray may have been started with SIGTERM blocked, and a tool must be able to end its own subprocesses.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self._running: dict[int, tuple[Future[Outcome], float]] = {}  # with their deadlines
        self._unanswered_since: float | None = None

    def identify(self) -> Process:
        return Process(this_node(), os.getpid())

    def load(self, setup: EnvironmentSetup) -> Loaded:
        files, self._access_timeout_s = setup.driver_files, setup.access_timeout_s
        files.set_secrets()
        setup.code.install(files)
        sys.path[:] = dict.fromkeys([*map(files.local_folder, setup.search_path), *sys.path])
        sources = cloudpickle.loads(setup.pickled_sources)
        tools, factories = (with_paths(each, files.local_path) for each in (sources.tools, dict(sources.factories)))
        self._host = Host(Sources(tools, factories), self._loop)
        return Loaded(own_memory(psutil.Process()))

    def ping(self) -> None:
        pass

    def start(self, number: int, call: Call, timeout_s: float) -> Iterator[tuple[Outcome | None, float] | None]:
        """Yields None as the call begins, since rewards may have kept it waiting.

        Then yields the outcome, or None if the call is async, and the seconds for which it held the main thread.
        """
        yield None
        began = time.monotonic()
        if call.seed:  # so that an episode does not depend on which worker it gets, or on what ran there before
            random.seed(call.seed)
            if "numpy.random" in sys.modules:
                sys.modules["numpy.random"].seed(call.seed % 2**32)
        future = self._host.start(call)
        outcome = future.result() if future.done() else None
        if not outcome:
            self._running[number] = (future, began + timeout_s)
        yield outcome, time.monotonic() - began

    def progress(self) -> Progress:
        now, blocked_s = time.monotonic(), self._blocked_s()
        outcomes = {number: future.result() for number, (future, _) in self._running.items() if future.done()}
        overdue = [number for number, (_, deadline) in self._running.items() if deadline < now]
        # While some call blocks the loop, the others cannot be blamed for being late.
        late = [number for number in overdue if not blocked_s and self._running[number][0].cancel()]
        for number in {*outcomes, *late}:
            del self._running[number]
        return Progress(outcomes, late, blocked_s)

    def read(self, instance: int, path: Path) -> bytes | None:
        with self._access():
            return portable(self._find(instance, path))

    def write(self, instance: int, path: Path, value: Any) -> None:
        with self._access():
            setattr(self._find(instance, path[:-1]), path[-1], value)

    def invoke(self, instance: int, path: Path, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """Return the pickled result, and whether the method was async."""
        with self._access():
            returned = self._find(instance, path)(*arguments, **keywords)
            if not asyncio.iscoroutine(returned):
                return pickled(returned), False
            future = asyncio.run_coroutine_threadsafe(returned, self._loop)
            try:
                return pickled(future.result()), True
            finally:
                future.cancel()

    def close(self) -> None:
        self._host.close()

    @contextmanager
    def _access(self) -> Iterator[None]:
        """Interrupts a reward's access that takes too long, so that it fails that reward and not other episodes."""

        def interrupt(*_: object) -> None:
            raise _AccessIsLate

        signal.signal(signal.SIGUSR2, interrupt)  # the user's code may need SIGALRM
        timer = threading.Timer(self._access_timeout_s, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR2))
        try:
            try:
                timer.start()
                yield
            finally:
                signal.signal(signal.SIGUSR2, signal.SIG_IGN)
                timer.cancel()
        except _AccessIsLate:
            limit = f"half of environment_pool.timeout_s ({self._access_timeout_s:g} s)"
            raise TimeoutError(f"the environment did not answer the reward within {limit}") from None

    def _find(self, instance: int, path: Path) -> Any:
        return functools.reduce(getattr, path, self._host.instances[instance])

    def _blocked_s(self) -> float:
        """Each time the pool asks, the loop is sent something to do. This is the time since it last failed to."""
        since = self._unanswered_since
        if since is None:
            self._unanswered_since = time.monotonic()
            self._loop.call_soon_threadsafe(setattr, self, "_unanswered_since", None)
        return 0.0 if since is None else time.monotonic() - since
