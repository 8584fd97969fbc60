"""The training loop."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from actors.errors import LostError, RunError, StoppedError
from actors.generation.fleet import Generators
from actors.learning.learners import Learners
from actors.types import Batch, Metrics
from pipeline.brief import Brief
from pipeline.events import Evaluated, Event, Saved, Trained
from pipeline.health import Health, unavailable
from pipeline.rollouts import Rollouts
from pipeline.schedule import Turn
from pipeline.scored import ScoredBatch


@dataclass
class Coordinator:
    brief: Brief
    generators: Generators
    rollouts: Rollouts
    learners: Learners
    tell: Callable[[Event], None]
    stop: asyncio.Future[None]  # resolves when the run is asked to stop
    in_touch: Callable[[], Awaitable[None]]  # waits while the driver, which holds the lease, is silent

    def __post_init__(self) -> None:
        self._cursor = self._saved = self.brief.cursor
        self._states = self.brief.reward_states

    async def run(self) -> None:
        turns = self.brief.schedule.turns(self._cursor)
        health = Health(len(turns))

        # Generators get the learner's weights before anything is sampled, also after a restart.
        await self._adopt_weights()
        if self.brief.evaluate_first:
            await self._evaluate()

        ahead: deque[asyncio.Task[ScoredBatch]] = deque()
        for index, turn in enumerate(turns):
            began = time.monotonic()

            # Start every batch that the current weights are fresh enough for.
            for later in turns[index + len(ahead) : index + 1 + self.brief.plan.max_staleness]:
                ahead.append(self.rollouts.training(later))

            # Train on the oldest, while the others are sampled and scored.
            batch = await self._unless_stopped(ahead.popleft())
            health.check(batch, turn.start.step + 1)
            await self.in_touch()
            await self.learners.train(Batch.of(batch.samples(), turn.end.step - turn.start.step, turn.save))
            self._cursor, self._states = turn.end, batch.reward_states
            self._tell_of(turn, batch, await self._adopt_weights(), time.monotonic() - began)

            if turn.save:
                self._commit()
            if turn.evaluate and self.brief.held_out:
                await self._evaluate()

    async def _adopt_weights(self) -> list[Metrics]:
        """Move the learner's next weights to the generators, and return the metrics of the steps that made them."""
        policy = replace(self.brief.policy, version=self._cursor.version)
        steps = await self.learners.publication(partial(self.generators.stage, policy))
        self.generators.switch_to(policy)
        return steps

    async def _evaluate(self) -> None:
        batch = await self._unless_stopped(self.rollouts.evaluation(self._cursor, self._states))
        self.tell(Evaluated(self._cursor.step, batch.metrics(), list(batch.records())))

    async def _unless_stopped(self, batch: asyncio.Task[ScoredBatch]) -> ScoredBatch:
        """A request to stop, or a judge or generators that cannot go on, cost no training: the run saves first."""
        first: set[asyncio.Future[Any]] = {batch, self.stop, self.generators.stranded}
        await asyncio.wait(first, return_when=asyncio.FIRST_COMPLETED)
        if not self.stop.done() and not self.generators.stranded.done() and not unavailable(batch.result()):
            return batch.result()
        if self._cursor != self._saved:
            await self.learners.save()
            self._commit()
        saved = f"Step {self._cursor.step} is saved, and the" if self._cursor.step else "No step was made. The"
        if self.stop.done():
            raise StoppedError(f"Stopped. {saved} same command resumes the run.")
        if self.generators.stranded.done():
            raise LostError("no generator is left and there is no room for one, so the run gives back what it holds")
        raise RunError(f"{unavailable(batch.result())} {saved} same command resumes the run.")

    def _commit(self) -> None:
        self._saved = self._cursor
        self.tell(Saved(self._cursor, self._states))

    def _tell_of(self, turn: Turn, batch: ScoredBatch, steps: list[Metrics], seconds: float) -> None:
        shared = batch.metrics() | {
            "kl": None,  # there is no reference to measure it against unless beta is above 0
            "epoch": self.brief.schedule.epoch(turn.end.position),
            "staleness": turn.start.version - min(scored.group.policy.version for scored in batch.groups),
            "step_time": seconds / len(steps),
        }
        self.tell(Trained(turn, [shared | learned for learned in steps], list(batch.records())))
