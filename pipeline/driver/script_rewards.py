"""Calling the rewards that stay in the script's process. This is the driver's side of `ScriptCalls`."""

import asyncio
import copy
import functools
import os
import signal
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace

from actors.errors import RunError
from actors.scoring.built_ins import as_scored
from actors.scoring.calls import Failure, RewardRequest, RewardResult
from actors.scoring.config import RewardConfig
from actors.scoring.loading import InScript
from actors.scoring.scorer import Scorer
from pipeline.driver.event_loop import LoopThread

Answer = RewardResult | Failure | RunError


class ScriptRewards:
    """As in TRL, a plain reward runs in the thread that called `train`, and async ones run side by side on a loop."""

    def __init__(self, rewards: Sequence[RewardConfig]) -> None:
        self._configs = [reward for reward in map(as_scored, rewards) if isinstance(reward.fn, InScript)]
        self._scorer = Scorer()
        self._scorer.load_configs(self._configs)
        self._running: list[Future[None]] = []
        if self._configs:
            _let_signals_end_forks()

    def score(self, name: str, call: RewardRequest, answer: Callable[[Answer], None]) -> None:
        """`answer` may be called later, from another thread."""
        index = [reward.name for reward in self._configs].index(name)
        own: InScript = self._configs[index].fn
        # On a laptop the coordinator holds these very messages, and a reward may change what it is given.
        call = replace(call, completions=copy.deepcopy(call.completions))
        if own.state_for:
            call = replace(call, state=own.state_for(call))
        began = time.monotonic()

        def finish(outcome: Answer) -> None:
            if not call.evaluation:
                own.seconds += time.monotonic() - began
            answer(outcome)

        async def score_async() -> None:
            try:
                finish(await self._scorer.score_async(index, call))
            except Exception as error:
                finish(error if isinstance(error, RunError) else RunError(f"reward {name!r}: {error!r}"))

        if self._scorer.rewards[index].is_async:
            self._running = [running for running in self._running if not running.done()]
            self._running.append(asyncio.run_coroutine_threadsafe(score_async(), _loop_thread().loop))
        else:
            finish(self._scorer.score(index, call))

    def close(self) -> None:
        for running in self._running:
            running.cancel()


@functools.cache
def _loop_thread() -> LoopThread:
    """One for good: an async client is tied to the loop that it first ran on, and outlives a call of `train`."""
    return LoopThread()


@functools.cache
def _let_signals_end_forks() -> None:
    """A process that a reward forks would inherit the run's handler, and so outlive `terminate()`."""
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
