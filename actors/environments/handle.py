"""The pool's handle on one environment worker: every call has a deadline, and a death is blamed on the right call."""

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import RayError

from actors.environments.actor import EnvironmentWorker
from actors.environments.calls import Call, EpisodeLostError, Outcome
from actors.environments.instances import Instances
from actors.scoring.handle import WORKER_DEATHS, PoolNames, WorkerHandle, WorkerTimeouts
from actors.scoring.scaling import CallStats

ENVIRONMENT_POOL = PoolNames("environment_pool", "environment worker", "the tools")

_POLL_S = 0.03  # while async calls run
_SILENT = "its worker gave no answer"


@dataclass(eq=False)
class _Sent:
    """A call from the moment that it is asked for."""

    owner: object
    call: Call
    timeout_s: float
    since: float = field(default_factory=time.monotonic)  # when it was asked for, and then when it began
    outcome: asyncio.Future[Outcome | EpisodeLostError] = field(default_factory=asyncio.Future)

    async def result(self) -> Outcome:
        outcome = await asyncio.shield(self.outcome)
        if isinstance(outcome, EpisodeLostError):
            raise outcome
        return outcome

    def missed_deadline(self) -> str:
        key = "start_timeout_s" if self.call.kind == "create" else "timeout_s"
        return f"no result within environment_pool.{key} ({self.timeout_s:g} s)"


class EnvironmentWorkerHandle(WorkerHandle):
    """Sends one message at a time, so that a deadline times only its own call and never a wait behind another."""

    names = ENVIRONMENT_POOL

    def __init__(
        self,
        setup: ray.ObjectRef,
        timeouts: WorkerTimeouts,
        stats: CallStats,
        on_free: Callable[[], None],
        wait_timeout_s: float,
        cpus: float,
        **options: Any,
    ) -> None:
        """`wait_timeout_s` limits the wait for the main thread, which rewards may have while they read instances."""
        super().__init__(EnvironmentWorker, setup, timeouts, cpus, **options)
        self._stats, self._on_free, self._wait_timeout_s = stats, on_free, wait_timeout_s
        self.is_retiring = False  # a call that was cancelled may have left a thread behind, so it gets no new episodes
        self.instances = Instances()
        self.queued: list[_Sent] = []
        self.blocking: _Sent | None = None  # the call that has the main thread
        self._pending: dict[int, _Sent] = {}  # async calls that have begun, by number
        self._suspects: list[_Sent] = []  # the calls that may have ended the worker
        self._main_thread = asyncio.Lock()
        self._numbers = itertools.count()
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def waiting_calls(self) -> int:
        """How many calls have the main thread or wait for it."""
        return len(self.queued) + bool(self.blocking)

    @property
    def is_in_use(self) -> bool:
        return bool(self._tasks or self.instances.in_use)

    async def start(self, owner: object, call: Call, timeout_s: float, alone: bool) -> Awaitable[Outcome]:
        """As `Lease.start`. The call goes on even if its episode is cancelled, since the worker would still be busy."""
        sent, has_begun = _Sent(owner, call, timeout_s), asyncio.Event()
        self.queued.append(sent)
        task = asyncio.create_task(self._run(sent, alone, has_begun))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        await has_begun.wait()
        result = asyncio.ensure_future(sent.result())
        result.add_done_callback(lambda _: result.cancelled() or result.exception())  # its episode may be lost by then
        if sent.outcome.done():
            await result
        return result

    async def ping(self) -> None:
        async with self._main_thread:
            await self._ask(self.actor.ping.remote(), self._wait_timeout_s, _SILENT)

    def loss_of(self, owner: object) -> EpisodeLostError:
        """What the worker's end means for one of its episodes."""
        own = next((sent.call for sent in self._suspects if sent.owner is owner), None)
        return EpisodeLostError(str(self.ended_because), own, bool(self._suspects) and not own)

    def end(self, because: str = "its worker process died") -> str:
        if not self.ended_because:
            self._suspects = self._suspects or [*filter(None, [self.blocking]), *self._pending.values()]
        return super().end(because)

    async def _run(self, sent: _Sent, alone: bool, has_begun: asyncio.Event) -> None:
        async with self._main_thread:
            while alone and self._pending:
                await self._collect(after_s=_POLL_S)
            number = await self._begin(sent)
            while alone and self._pending:
                await self._collect(after_s=_POLL_S)
            self.blocking = None
        has_begun.set()
        self._on_free()
        # Whichever async call is the oldest asks for the outcomes of all.
        while not sent.outcome.done():
            oldest = next(iter(self._pending))
            if oldest != number:
                await asyncio.wait([self._pending[oldest].outcome, sent.outcome], return_when=asyncio.FIRST_COMPLETED)
                continue
            await asyncio.sleep(_POLL_S)
            async with self._main_thread:
                await self._collect()

    async def _begin(self, sent: _Sent) -> int:
        number = next(self._numbers)
        self.queued.remove(sent)
        answer = None if self.ended_because else await self._send(number, sent)
        outcome, seconds = answer or (self.loss_of(sent.owner), time.monotonic() - sent.since)
        self._stats.seconds.append(seconds)
        if outcome:
            sent.outcome.set_result(outcome)
        else:
            self._pending[number] = sent
        return number

    async def _send(self, number: int, sent: _Sent) -> Any:
        """A call that kills its worker at once may do so before word of its beginning has left, so it is a suspect."""
        self.blocking, sent.since = sent, time.monotonic()
        stream = self.actor.start.remote(number, sent.call, sent.timeout_s)
        await self._ask(_next_item(stream), self._wait_timeout_s, _SILENT)
        if self.ended_because:
            return None
        sent.since = time.monotonic()
        return await self._ask(_next_item(stream), sent.timeout_s, sent.missed_deadline(), late=sent)

    async def _collect(self, after_s: float = 0) -> None:
        await asyncio.sleep(after_s)
        if not self._pending:
            return
        oldest = next(iter(self._pending.values()))
        progress = await self._ask(self.actor.progress.remote(), self._wait_timeout_s, oldest.missed_deadline())
        if progress and progress.blocked_s > oldest.timeout_s:
            self.end(f"{oldest.missed_deadline()}, because an async call blocks its event loop")
        for number, sent in list(self._pending.items()):
            if self.ended_because:
                sent.outcome.set_result(self.loss_of(sent.owner))
            elif number in progress.outcomes:
                sent.outcome.set_result(progress.outcomes[number])
            elif number in progress.late:
                self.is_retiring = True
                sent.outcome.set_result(EpisodeLostError(sent.missed_deadline(), sent.call))
            if sent.outcome.done():
                del self._pending[number]

    async def _ask(self, reference: Awaitable[Any], timeout_s: float, if_late: str, late: _Sent | None = None) -> Any:
        """The worker's answer, or None once it has ended. A missed deadline is the fault of `late` alone, if given."""
        try:
            return await self.answer(reference, timeout_s)
        except TimeoutError:
            if not self.ended_because:
                self._suspects, self.blocking = [late] if late else [], None
            self.end(if_late)
        except (*WORKER_DEATHS, RayError):
            self.end()
        return None


async def _next_item(stream: Any) -> Any:
    return await (await anext(stream))
