"""The two kinds of reward worker, as Ray actors.

A synchronous reward gets a worker's main thread to itself, so that it can use signals and can be killed alone.
"""

import asyncio
import math
import os
import signal
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import psutil

from actors.runtime.driver_files import DriverFiles, this_node
from actors.scoring.calls import Failure, RewardRequest, RewardResult
from actors.scoring.loading import CodeSnapshot
from actors.scoring.scorer import Scorer
from actors.scoring.usage import own_memory


@dataclass(frozen=True)
class WorkerSetup:
    """What a worker loads. It is sent as an argument, because a runtime env would expose the secrets in it."""

    pickled_configs: bytes
    search_path: Sequence[str]
    driver_files: DriverFiles
    code: CodeSnapshot
    servers: Mapping[str, Any] = field(default_factory=dict)  # the judges that the run serves, by model


@dataclass(frozen=True)
class Process:
    node: str
    pid: int


@dataclass(frozen=True)
class LoadedRewards:
    """What a worker found out by loading the rewards. Each list has one item per reward."""

    memory: int
    shares_a_worker: list[bool]
    groupwise: list[bool]
    estimates_its_time: list[bool]
    is_watched_object: list[bool]


def deadline_missed(timeout_s: float) -> str:
    return f"no result within timeout_s ({timeout_s:g} s)"


class _Worker:
    def __init__(self) -> None:
        self._scorer = Scorer()

    def identify(self) -> Process:
        return Process(this_node(), os.getpid())

    def load(self, setup: WorkerSetup) -> LoadedRewards:
        setup.driver_files.set_secrets()
        setup.code.install(setup.driver_files)
        search_path = [setup.driver_files.local_folder(folder) for folder in setup.search_path]
        self._scorer.servers = setup.servers
        self._scorer.load(setup.pickled_configs, search_path, setup.driver_files.local_path)
        rewards = self._scorer.rewards
        return LoadedRewards(
            own_memory(psutil.Process()),
            [reward.is_async and not reward.stateful for reward in rewards],
            [reward.compares_within_group for reward in rewards],
            [reward.estimates_its_time for reward in rewards],
            [reward.is_watched and reward.is_object for reward in rewards],
        )

    def ping(self) -> None:
        pass

    def seconds_needed(self, index: int, calls: Sequence[RewardRequest]) -> float:
        return self._scorer.seconds_needed(index, calls)

    def warm_up(self, index: int) -> int:
        """Returns the memory that the worker now holds."""
        self._scorer.warm_up(index)
        return own_memory(psutil.Process())


class RewardWorker(_Worker):
    """Runs one call at a time."""

    def __init__(self) -> None:
        super().__init__()
        # Ray may have been started with SIGTERM blocked, and a reward must be able to end its own subprocesses.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})

    def score(self, index: int, calls: Sequence[RewardRequest]) -> tuple[list[RewardResult | Failure], float, bool]:
        """Return the outcomes, the seconds that they took, and whether the reward's attributes have changed."""
        began = time.monotonic()
        outcomes = [self._scorer.score(index, call) for call in calls]
        return outcomes, time.monotonic() - began, self._scorer.has_changed(index, calls[0])


class AsyncRewardWorker(_Worker):
    """Runs many calls to async rewards on one event loop."""

    async def score(
        self, index: int, call: RewardRequest, timeout_s: float | None
    ) -> tuple[RewardResult | Failure | None, bool]:
        """Return the outcome, or None after a missed deadline, and whether the reward's attributes have changed."""
        began = time.monotonic()
        scoring = asyncio.create_task(self._scorer.score_async(index, call))
        await asyncio.wait([scoring], timeout=timeout_s)
        if scoring.done() and time.monotonic() - began < (timeout_s or math.inf):
            return scoring.result(), self._scorer.has_changed(index, call)
        scoring.cancel()
        await asyncio.wait([scoring])  # if the call ignores cancellation, the pool times out and ends this worker
        return None, self._scorer.has_changed(index, call)
