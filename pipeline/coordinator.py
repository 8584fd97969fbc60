"""The training loop."""

import asyncio
import logging
import time
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from actors.errors import LostError, StoppedError, UnavailableError
from actors.generation.router import GeneratorRouter
from actors.learning.learners import Learners
from actors.runtime.stopwatch import Stopwatch
from actors.types import Batch, Metrics
from pipeline.events import Control, DriverChannel, Evaluated, Saved
from pipeline.monitor.health import Health, unavailable
from pipeline.monitor.step_metrics import trained
from pipeline.rollout.batch import DrawnBatch, ScoredBatch
from pipeline.rollout.rollouts import Rollouts
from pipeline.rollout.spec import RunSpec
from pipeline.run_folder.evaluated_prompts import prompt_marks

log = logging.getLogger("grpo")

B = TypeVar("B", bound=ScoredBatch)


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
    spec: RunSpec
    generators: GeneratorRouter
    rollouts: Rollouts
    learners: Learners
    link: DriverChannel

    def __post_init__(self) -> None:
        self._cursor = self._saved = self.spec.cursor
        self._saved_at = time.monotonic()
        self._is_between_batches = False
        self._states = self.spec.reward_states
        self._unstarted = deque(self.spec.schedule.batches(self._cursor))
        self._ahead: deque[asyncio.Task[DrawnBatch]] = deque()
        self.link.stop.add_done_callback(lambda _: self.learners.hurry())

    async def run(self) -> None:
        schedule, turns = self.spec.schedule, list(self._unstarted)
        batches = Counter(schedule.stage(turn.start.position) for turn in turns)
        health = {stage: Health(count, self.spec.health) for stage, count in batches.items()}

        # Generators get the learner's weights before anything is sampled, also after a restart.
        await self._adopt_weights(Stopwatch())
        if self.spec.evaluate_first:
            await self._obey(await self._evaluate())

        for turn in turns:
            clock = Stopwatch()
            self._start_batches()

            # Train on the oldest batch, while the others are sampled and scored.
            with clock.timing("waiting"):
                batch = await self._unless_stopped(self._ahead.popleft())
                await self._obey(health[schedule.stage(turn.start.position)].check(batch, turn.start.step + 1))
                await self.link.in_touch()
            steps, measure_kl = turn.end.step - turn.start.step, self.spec.measures_kl and turn.evaluate
            save, self._is_between_batches = turn.save or self._save_is_overdue(), False
            with clock.timing("training"):
                await self.learners.train(Batch.of(batch.samples(), steps, save, measure_kl))
            self._cursor, self._states = turn.end, batch.reward_states
            learned = await self._adopt_weights(clock)
            self.link.tell(trained(self.spec, turn, batch, learned, clock.seconds))

            if save:
                self._commit(is_interim=not turn.save)
            self._is_between_batches = True
            orders = await self._orders()
            if (turn.evaluate or orders.evaluate) and self.spec.held_out:
                orders |= await self._evaluate()
            await self._obey(orders)

    async def save_after_error(self) -> None:
        """An error elsewhere has cancelled `run`. If the learners were idle, their steps need not be lost."""
        if self._is_between_batches and self._cursor != self._saved:
            log.info("%s", await self._save())

    def _start_batches(self) -> None:
        """All that the current weights are fresh enough for."""
        while self._unstarted and len(self._ahead) <= self.spec.plan.max_staleness:
            self._ahead.append(self.rollouts.training(self._unstarted.popleft()))

    async def _adopt_weights(self, clock: Stopwatch) -> list[Metrics]:
        """Move the learner's next weights to the generators, and return the metrics of the steps that made them."""
        policy = replace(self.spec.policy, version=self._cursor.version)
        with ExitStack() as training, ExitStack() as moving:
            training.enter_context(clock.timing("training"))

            async def take(bucket: Any) -> None:
                training.close()
                moving.enter_context(clock.timing("weights"))
                copying = self.generators.stage(policy, bucket)
                if not self.spec.plan.max_staleness:  # or the learners go on, however slow a generator is
                    await copying

            steps = await self.learners.publication(take)
        # Which weights a batch's extra rounds get must not depend on timing.
        with clock.timing("waiting"):
            for batch in self._ahead if self.spec.resample else ():
                await self._wait_for(batch)
        self.generators.switch_to(policy)
        return steps

    async def _evaluate(self) -> Control:
        began = time.monotonic()
        evaluation = self.rollouts.evaluation(self._cursor, self._states)
        if self.spec.plan.max_staleness:
            self._start_batches()  # behind it, so that no generator idles during its longest completion
        batch = await self._unless_stopped(evaluation)
        metrics = batch.metrics() | prompt_marks(self.spec.held_out) | {"time/evaluation": time.monotonic() - began}
        self.link.tell(Evaluated(self._cursor.step, metrics, list(batch.records())))
        return await self._orders()

    async def _orders(self) -> Control:
        return await self.link.ask() if self.spec.takes_orders else Control()

    async def _obey(self, orders: Control) -> None:
        if orders.save or orders.finish:
            await self._save()
        if orders.fail:
            raise type(orders.fail)(f"{orders.fail} {await self._save()}")
        if orders.finish:
            raise _FinishedEarlyError

    async def _wait_for(self, batch: asyncio.Task[Any]) -> None:
        first: set[asyncio.Future[Any]] = {batch, self.link.stop, self.generators.stranded}
        await asyncio.wait(first, return_when=asyncio.FIRST_COMPLETED)

    async def _unless_stopped(self, batch: asyncio.Task[B]) -> B:
        """A request to stop, or a judge or generators that cannot go on, cost no training: the run saves first."""
        await self._wait_for(batch)
        if not self.link.stop.done() and not self.generators.stranded.done() and not unavailable(batch.result()):
            return batch.result()
        saved = await self._save()
        if self.link.stop.done():
            raise StoppedError(f"Stopped. {saved}")
        if self.generators.stranded.done():
            raise LostError("no generator is left and there is no room for one, so the run gives back what it holds")
        raise UnavailableError(f"{unavailable(batch.result())} {saved}")

    def _save_is_overdue(self) -> bool:
        has_waited = time.monotonic() - self._saved_at >= self.spec.plan.recovery.save_every_s
        return has_waited and self.spec.trl.save_strategy != "no"

    async def _save(self) -> str:
        """Says what is saved."""
        if self._cursor != self._saved:
            self._is_between_batches = False  # a save that fails is not tried again
            await self.learners.save()
            self._commit()
            self._is_between_batches = True
        saved = f"Step {self._cursor.step} is saved, and the" if self._cursor.step else "No step was made. The"
        return f"{saved} same command resumes the run."

    def _commit(self, is_interim: bool = False) -> None:
        self._saved, self._saved_at = self._cursor, time.monotonic()
        self.link.tell(Saved(self._cursor, self._states, is_interim))
