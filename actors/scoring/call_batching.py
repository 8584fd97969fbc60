"""Sending the calls that wait for a quick reward together. A message costs more than such a call does."""

import asyncio
import math
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from contextlib import suppress

from actors.scoring.calls import Failure, RewardRequest, RewardResult
from actors.scoring.handle import WorkerLost
from actors.scoring.sync_workers import SyncWorkers

_QUICK_S, _MOST_CALLS = 0.005, 16
_BUSY_CALLS, _GATHER_S = 64, 0.05  # above so many calls a second, a message waits so long for more

_Outcome = RewardResult | Failure | WorkerLost | None


class CallBatcher:
    """Only for rewards that can be called again without harm. The function still gets one group at a time."""

    def __init__(self, workers: SyncWorkers) -> None:
        self._workers = workers
        self._waiting: defaultdict[int, deque[tuple[RewardRequest, asyncio.Future[_Outcome]]]] = defaultdict(deque)
        self._senders: defaultdict[int, set[asyncio.Task[None]]] = defaultdict(set)
        self._arrivals: defaultdict[int, deque[float]] = defaultdict(lambda: deque([-math.inf], maxlen=_BUSY_CALLS))

    async def call(self, index: int, call: RewardRequest, timeout_s: float) -> _Outcome:
        """None if it has to go by itself: the reward is not quick, or its bundle was lost or late."""
        if not self._is_quick(index):
            return None
        outcome: asyncio.Future[_Outcome] = asyncio.get_running_loop().create_future()
        self._waiting[index].append((call, outcome))
        self._arrivals[index].append(time.monotonic())
        if len(self._senders[index]) <= len(self._workers.workers):  # one more, so that the pool sees a backlog
            self._senders[index].add(asyncio.create_task(self._send(index, timeout_s)))
        return await outcome

    def _is_quick(self, index: int) -> bool:
        return bool((stats := self._workers.stats[index]).seconds) and stats.usual_s < _QUICK_S

    async def _send(self, index: int, timeout_s: float) -> None:
        waiting = self._waiting[index]
        while waiting:
            if len(waiting) < _MOST_CALLS and time.monotonic() - self._arrivals[index][0] < 1:
                await asyncio.sleep(_GATHER_S)
            if not waiting:
                break
            calls, futures = zip(*(waiting.popleft() for _ in range(min(len(waiting), _MOST_CALLS))), strict=True)
            for future, outcome in zip(futures, await self._outcomes(index, calls, timeout_s), strict=True):
                if not future.done():
                    future.set_result(outcome)
        self._senders[index].discard(asyncio.current_task())

    async def _outcomes(self, index: int, calls: Sequence[RewardRequest], timeout_s: float) -> Sequence[_Outcome]:
        with suppress(Exception):  # the call that it belongs to will raise it again
            if self._is_quick(index):
                answer = await self._workers.call_each(index, calls, timeout_s, is_retry=False)
                if isinstance(answer, list):
                    return answer
                if len(calls) == 1:
                    return [answer]
        return [None] * len(calls)
