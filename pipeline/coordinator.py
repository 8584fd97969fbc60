"""The training loop."""

import asyncio
import time
from collections import deque
from dataclasses import dataclass, replace
from functools import partial

from actors.errors import RunError
from actors.generation.fleet import Generators
from actors.learning.learners import Learners
from actors.scoring.states import States
from actors.types import Batch, Metrics
from pipeline.health import Health, unavailable
from pipeline.job import Job
from pipeline.recorder import Recorder
from pipeline.resume import Start
from pipeline.rollouts import Rollouts
from pipeline.schedule import Cursor
from pipeline.scored import ScoredBatch


@dataclass(frozen=True)
class Coordinator:
    job: Job
    max_staleness: int
    generators: Generators
    rollouts: Rollouts
    learners: Learners
    recorder: Recorder
    start: Start

    async def run(self) -> None:
        turns = self.job.schedule.turns(self.start.cursor)
        health = Health(len(turns))

        # Generators get the learner's weights before anything is sampled, also after a restart.
        await self._adopt_weights(self.start.cursor)
        states = self.start.reward_states
        if self.start.evaluate:
            await self._evaluate(self.start.cursor, states)

        ahead: deque[asyncio.Task[ScoredBatch]] = deque()
        for index, turn in enumerate(turns):
            began = time.monotonic()

            # Start every batch that the current weights are fresh enough for.
            for later in turns[index + len(ahead) : index + 1 + self.max_staleness]:
                ahead.append(self.rollouts.training(later))

            # Train on the oldest, while the others are sampled and scored.
            batch = await ahead.popleft()
            await self._stop_if_unavailable(batch, turn.start, states)
            health.check(batch, turn.start.step + 1)
            states = batch.reward_states
            await self.learners.train(Batch.of(batch.samples(), turn.end.step - turn.start.step, turn.save))
            steps = await self._adopt_weights(turn.end)
            self.recorder.turn(turn, batch, steps, time.monotonic() - began)

            if turn.evaluate and self.job.held_out:
                await self._evaluate(turn.end, states)

    async def _adopt_weights(self, cursor: Cursor) -> list[Metrics]:
        """Move the learner's next weights to the generators, and return the metrics of the steps that made them."""
        policy = replace(self.start.policy, version=cursor.version)
        steps = await self.learners.publication(partial(self.generators.stage, policy))
        self.generators.switch_to(policy)
        return steps

    async def _evaluate(self, cursor: Cursor, states: States) -> None:
        batch = await self.rollouts.evaluation(cursor, states)
        await self._stop_if_unavailable(batch, cursor, states)
        self.recorder.evaluation(cursor.step, batch)

    async def _stop_if_unavailable(self, batch: ScoredBatch, cursor: Cursor, states: States) -> None:
        """A spent budget or a lasting outage costs no training: the run stops at a checkpoint before the batch."""
        if not (cause := unavailable(batch)):
            return
        if cursor.step and not self.recorder.folder.has_checkpoint(cursor):
            await self.learners.save()
            self.recorder.checkpoint(cursor, states)
        saved = f"Step {cursor.step} is saved, and the" if cursor.step else "No step was made. The"
        raise RunError(f"{cause} {saved} same command resumes the run.")
