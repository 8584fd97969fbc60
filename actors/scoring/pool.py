"""The reward pool: CPU workers, deadlines, and the search for the completion at fault."""

import asyncio
import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ray
from ray import cloudpickle
from ray.exceptions import OutOfMemoryError, RayActorError, RayError, RayTaskError

from actors.errors import RunError, summary
from actors.placement import Placement
from actors.scoring.config import RewardConfig
from actors.scoring.scorer import Call, Failure, Result, Scorer

log = logging.getLogger("grpo")

_FAILURES_LOGGED = 20  # for each reward; after that, every hundredth
_LOST = Failure("its worker process died")


@dataclass(frozen=True)
class _Worker:
    actor: Any
    loaded: ray.ObjectRef


class RewardPool:
    """A worker runs one call at a time, so a deadline measures that call alone and can end it by ending the worker."""

    def __init__(self, rewards: Sequence[RewardConfig], search_path: Sequence[str], placement: Placement) -> None:
        self._rewards = rewards
        self._load_arguments = (ray.put(cloudpickle.dumps(list(rewards))), list(search_path))
        self._actor_class = ray.remote(Scorer).options(num_cpus=placement.cpus)
        self._workers: set[_Worker] = set()
        self._idle: asyncio.Queue[_Worker] = asyncio.Queue()
        self._failures: Counter[str | None] = Counter()
        for _ in range(placement.count):
            self._add_worker()

    async def started(self) -> None:
        try:
            await asyncio.gather(*map(self._loaded, self._workers))
        except RayError as error:
            raise RunError(f"a reward worker died while loading the rewards: {summary(error)}") from None

    async def score(self, call: Call) -> list[Result]:
        """Every reward's scores for one group, in the order of the config."""
        return await asyncio.gather(*(self._score(index, call) for index in range(len(self._rewards))))

    def close(self) -> None:
        for worker in self._workers:
            ray.kill(worker.actor)

    async def _score(self, index: int, call: Call) -> Result:
        reward, count = self._rewards[index], len(call.completions)
        outcome = await self._attempt(index, call)
        if isinstance(outcome, Result):
            result = outcome
        elif count == 1 or reward.groupwise:
            result = _joined([outcome] * count)
        else:
            result = _joined(await asyncio.gather(*(self._attempt(index, call.only(i)) for i in range(count))))
            if not any(isinstance(score, Failure) for score in result.scores):
                self._log_failure(reward, f"a whole group for {call.where}, though on none singly", outcome)
        for number, score in enumerate(result.scores, 1):
            if isinstance(score, Failure):
                self._log_failure(reward, f"completion {number} for {call.where}", score)
        return result

    async def _attempt(self, index: int, call: Call) -> Result | Failure:
        outcome = await self._call(index, call)
        return await self._call(index, call) if outcome is _LOST else outcome

    async def _call(self, index: int, call: Call) -> Result | Failure:
        timeout_s = self._rewards[index].timeout_s
        worker, healthy = await self._idle.get(), True
        try:
            await self._loaded(worker)  # neither queueing nor start-up counts towards the deadline
            return await asyncio.wait_for(worker.actor.score.remote(index, call), timeout_s)
        except RayTaskError as error:
            raise error.cause from None
        except (TimeoutError, RayActorError, OutOfMemoryError) as error:
            healthy = False
            return Failure(f"no result within timeout_s ({timeout_s:g} s)") if type(error) is TimeoutError else _LOST
        finally:
            if healthy:
                self._idle.put_nowait(worker)
            else:
                ray.kill(worker.actor)
                self._workers.remove(worker)
                self._add_worker()

    def _add_worker(self) -> None:
        actor = self._actor_class.remote()
        worker = _Worker(actor, actor.load.remote(*self._load_arguments))
        self._workers.add(worker)
        self._idle.put_nowait(worker)

    @staticmethod
    async def _loaded(worker: _Worker) -> None:
        try:
            await worker.loaded
        except RayTaskError as error:
            raise RunError(f"a reward worker could not load the rewards: {summary(error.cause)}") from None

    def _log_failure(self, reward: RewardConfig, what: str, failure: Failure) -> None:
        self._failures[reward.name] += 1
        count = self._failures[reward.name]
        if count <= _FAILURES_LOGGED or count % 100 == 0:
            more = f" That makes {count}; completions/ lists the rest." if count >= _FAILURES_LOGGED else ""
            log.warning("Reward %r failed on %s: %s.%s", reward.name, what, failure.cause, more)


def _joined(outcomes: Sequence[Result | Failure]) -> Result:
    """One result from an outcome for each completion."""
    results = [Result([outcome], [], [{}]) if isinstance(outcome, Failure) else outcome for outcome in outcomes]
    return Result(
        [result.scores[0] for result in results],
        [metric for result in results for metric in result.metrics],
        [result.extras[0] for result in results],
    )
