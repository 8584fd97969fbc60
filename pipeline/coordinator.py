"""The training loop."""

import asyncio
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from actors.errors import LostError, RunError, StoppedError
from actors.generation.fleet import Generators
from actors.learning.learners import Learners
from actors.types import Batch, Metrics
from pipeline.brief import Brief
from pipeline.events import Evaluated, Orders, Saved, Trained
from pipeline.health import Health, unavailable
from pipeline.link import Link
from pipeline.rollouts import Rollouts
from pipeline.schedule import Turn
from pipeline.scored import ScoredBatch


class _FinishedEarlyError(Exception):
    """Raised, so that the batches which are still being sampled are cancelled."""


@contextmanager
def until_finished() -> Iterator[None]:
    """Goes around a coordinator's task group."""
    try:
        yield
    except* _FinishedEarlyError:
        pass


@dataclass
class Coordinator:
    brief: Brief
    generators: Generators
    rollouts: Rollouts
    learners: Learners
    link: Link

    def __post_init__(self) -> None:
        self._cursor = self._saved = self.brief.cursor
        self._states = self.brief.reward_states

    async def run(self) -> None:
        turns = self.brief.schedule.turns(self._cursor)
        health = Health(len(turns))

        # Generators get the learner's weights before anything is sampled, also after a restart.
        await self._adopt_weights()
        if self.brief.evaluate_first:
            await self._obey(await self._evaluate())

        ahead: deque[asyncio.Task[ScoredBatch]] = deque()
        for index, turn in enumerate(turns):
            began = time.monotonic()

            # Start every batch that the current weights are fresh enough for.
            for later in turns[index + len(ahead) : index + 1 + self.brief.plan.max_staleness]:
                ahead.append(self.rollouts.training(later))

            # Train on the oldest, while the others are sampled and scored.
            batch = await self._unless_stopped(ahead.popleft())
            health.check(batch, turn.start.step + 1)
            await self.link.in_touch()
            steps, measure_kl = turn.end.step - turn.start.step, self.brief.measures_kl and turn.evaluate
            await self.learners.train(Batch.of(batch.samples(), steps, turn.save, measure_kl))
            self._cursor, self._states = turn.end, batch.reward_states
            self._tell_of(turn, batch, await self._adopt_weights(), time.monotonic() - began)

            if turn.save:
                self._commit()
            orders = await self._orders()
            if (turn.evaluate or orders.evaluate) and self.brief.held_out:
                orders |= await self._evaluate()
            await self._obey(orders)

    async def _adopt_weights(self) -> list[Metrics]:
        """Move the learner's next weights to the generators, and return the metrics of the steps that made them."""
        policy = replace(self.brief.policy, version=self._cursor.version)
        steps = await self.learners.publication(partial(self.generators.stage, policy))
        self.generators.switch_to(policy)
        return steps

    async def _evaluate(self) -> Orders:
        batch = await self._unless_stopped(self.rollouts.evaluation(self._cursor, self._states))
        self.link.tell(Evaluated(self._cursor.step, batch.metrics(), list(batch.records())))
        return await self._orders()

    async def _orders(self) -> Orders:
        return await self.link.ask() if self.brief.takes_orders else Orders()

    async def _obey(self, orders: Orders) -> None:
        if orders.save or orders.finish:
            await self._save()
        if orders.fail:
            raise RunError(f"{orders.fail} {await self._save()}")
        if orders.finish:
            raise _FinishedEarlyError

    async def _unless_stopped(self, batch: asyncio.Task[ScoredBatch]) -> ScoredBatch:
        """A request to stop, or a judge or generators that cannot go on, cost no training: the run saves first."""
        first: set[asyncio.Future[Any]] = {batch, self.link.stop, self.generators.stranded}
        await asyncio.wait(first, return_when=asyncio.FIRST_COMPLETED)
        if not self.link.stop.done() and not self.generators.stranded.done() and not unavailable(batch.result()):
            return batch.result()
        saved = await self._save()
        if self.link.stop.done():
            raise StoppedError(f"Stopped. {saved}")
        if self.generators.stranded.done():
            raise LostError("no generator is left and there is no room for one, so the run gives back what it holds")
        raise RunError(f"{unavailable(batch.result())} {saved}")

    async def _save(self) -> str:
        """Says what is saved."""
        if self._cursor != self._saved:
            await self.learners.save()
            self._commit()
        saved = f"Step {self._cursor.step} is saved, and the" if self._cursor.step else "No step was made. The"
        return f"{saved} same command resumes the run."

    def _commit(self) -> None:
        self._saved = self._cursor
        self.link.tell(Saved(self._cursor, self._states))

    def _tell_of(self, turn: Turn, batch: ScoredBatch, steps: list[Metrics], seconds: float) -> None:
        shared = batch.metrics() | {
            "kl": None,  # there is no reference to measure it against unless beta is above 0
            "epoch": self.brief.schedule.epoch(turn.end.position),
            "staleness": turn.start.version - min(scored.group.policy.version for scored in batch.groups),
            "step_time": seconds / len(steps),
        }
        self.link.tell(Trained(turn, [shared | learned for learned in steps], list(batch.records())))
