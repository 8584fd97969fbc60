"""Sending several calls to a quick reward in one message, because a message costs more than such a call."""

import asyncio
import math
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from contextlib import suppress

from actors.scoring.calls import Outcome, RewardRequest
from actors.scoring.sync_workers import SyncWorkers

_QUICK_S = 0.005  # a reward is quick if its calls usually take less
_MAX_BATCH = 16
_BUSY_CALLS, _GATHER_S = 64, 0.05  # above this many calls per second, a message waits this long for more calls

_Outcome = Outcome | None


class CallBatcher:
    """Batches calls to rewards that are safe to call twice. The function still gets one group at a time."""

    def __init__(self, workers: SyncWorkers) -> None:
        self._workers = workers
        self._waiting: defaultdict[int, deque[tuple[RewardRequest, asyncio.Future[_Outcome]]]] = defaultdict(deque)
        self._senders: defaultdict[int, set[asyncio.Task[None]]] = defaultdict(set)
        self._arrivals: defaultdict[int, deque[float]] = defaultdict(lambda: deque([-math.inf], maxlen=_BUSY_CALLS))

    async def call(self, index: int, call: RewardRequest, timeout_s: float) -> _Outcome:
        """None means that the call must be sent alone: the reward is not quick, or its batch was lost or late."""
        if not self._is_quick(index):
            return None
        outcome: asyncio.Future[_Outcome] = asyncio.get_running_loop().create_future()
        self._waiting[index].append((call, outcome))
        self._arrivals[index].append(time.monotonic())
        if len(self._senders[index]) <= len(self._workers.workers):  # one extra sender shows the pool a backlog
            self._senders[index].add(asyncio.create_task(self._send(index, timeout_s)))
        return await outcome

    def _is_quick(self, index: int) -> bool:
        return bool(self._workers.stats[index].seconds) and self._workers.stats[index].usual_s < _QUICK_S

    async def _send(self, index: int, timeout_s: float) -> None:
        waiting = self._waiting[index]
        while waiting:
            if len(waiting) < _MAX_BATCH and time.monotonic() - self._arrivals[index][0] < 1:
                await asyncio.sleep(_GATHER_S)
            if not waiting:
                break
            calls, futures = zip(*(waiting.popleft() for _ in range(min(len(waiting), _MAX_BATCH))), strict=True)
            for future, outcome in zip(futures, await self._outcomes(index, calls, timeout_s), strict=True):
                if not future.done():
                    future.set_result(outcome)
        self._senders[index].discard(asyncio.current_task())

    async def _outcomes(self, index: int, calls: Sequence[RewardRequest], timeout_s: float) -> Sequence[_Outcome]:
        with suppress(Exception):  # the call that caused it raises it again when it is sent alone
            if self._is_quick(index):
                answer = await self._workers.call_each(index, calls, timeout_s, is_retry=False)
                if isinstance(answer, list):
                    return answer
                if len(calls) == 1:
                    return [answer]
        return [None] * len(calls)
