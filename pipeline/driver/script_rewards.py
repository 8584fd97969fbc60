"""Calling the rewards that stay in the script's process. This is the driver's side of `ScriptCalls`."""

import asyncio
import copy
import functools
import os
import signal
import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace

from actors.errors import RunError
from actors.scoring.built_ins import as_scored
from actors.scoring.calls import Failure, RewardResult
from actors.scoring.config import RewardConfig
from actors.scoring.loading import InScript
from actors.scoring.scorer import Scorer
from pipeline.driver.event_loop import LoopThread
from pipeline.events import ScriptRewardCall


class ScriptRewards:
    """As in TRL, a plain reward runs in the thread that called `train`, and async ones run side by side on a loop."""

    def __init__(self, rewards: Sequence[RewardConfig]) -> None:
        self._configs = [reward for reward in map(as_scored, rewards) if isinstance(reward.fn, InScript)]
        self._scorer = Scorer()
        self._scorer.load_configs(self._configs)
        self._running: list[Future[None]] = []
        if self._configs:
            _let_signals_end_forks()

    def score(self, call: ScriptRewardCall) -> None:
        """An async reward's answer is set later, from another thread."""
        if not call.answer.set_running_or_notify_cancel():
            return
        index = [reward.name for reward in self._configs].index(call.reward)
        reward: InScript = self._configs[index].fn
        # The coordinator holds these very messages, and a reward may change what it is given.
        request = replace(call.request, completions=copy.deepcopy(call.request.completions))
        if reward.state_for:
            request = replace(request, state=reward.state_for(request))
        began = time.monotonic()

        def finish(outcome: RewardResult | Failure) -> None:
            if not request.evaluation:
                reward.seconds += time.monotonic() - began
            call.answer.set_result(outcome)

        async def score_async() -> None:
            try:
                finish(await self._scorer.score_async(index, request))
            except RunError as error:
                call.answer.set_exception(error)
            except Exception as error:
                call.answer.set_exception(RunError(f"reward {call.reward!r}: {error!r}"))

        if self._scorer.rewards[index].is_async:
            self._running = [running for running in self._running if not running.done()]
            self._running.append(asyncio.run_coroutine_threadsafe(score_async(), loop_thread().loop))
        else:
            finish(self._scorer.score(index, request))

    def close(self) -> None:
        for running in self._running:
            running.cancel()


@functools.cache
def loop_thread() -> LoopThread:
    """One for the whole process, because an async client is tied to its first loop and outlives a call of `train`."""
    return LoopThread()


@functools.cache
def _let_signals_end_forks() -> None:
    """A process that a reward forks would inherit the run's handler, and so outlive `terminate()`."""
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
