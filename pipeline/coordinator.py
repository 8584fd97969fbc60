"""The GRPO loop: sample groups, score them, compute advantages, train, and send out the new weights."""

import asyncio
import logging
import time
from dataclasses import dataclass
from typing import Any, TypeVar

from actors.errors import LostError, StoppedError, UnavailableError
from actors.learning.learners import Learners
from actors.runtime.stopwatch import Stopwatch
from actors.scoring.states import States
from actors.types import Batch
from actors.weights.sync import WeightSync
from pipeline.events import Control, DriverChannel, Saved, Trained
from pipeline.inputs.schedule import BatchPlan
from pipeline.monitor.health import Health, unavailable
from pipeline.monitor.step_metrics import evaluated, trained
from pipeline.rollout.batch import ScoredBatch, with_advantages
from pipeline.rollout.rollouts import Rollouts
from pipeline.rollout.spec import RunSpec

log = logging.getLogger("grpo")

T = TypeVar("T")


class FinishedEarlyError(Exception):
    """A callback has ended the run. This is an exception so that the batches still being sampled are cancelled."""


@dataclass
class Coordinator:
    """Above staleness 0, the learners go on during an evaluation, but their steps count only once it has ended.

    Until then the run stands at the evaluated step, which has a checkpoint. The driver therefore sees the same order of
    events as if the learners had waited, and a run that ends in the meantime goes back to that step.
    """

    spec: RunSpec
    rollouts: Rollouts
    learners: Learners
    weights: WeightSync
    driver: DriverChannel
    tasks: asyncio.TaskGroup

    def __post_init__(self) -> None:
        self._position = self._saved_position = self.spec.start.cursor  # the last step that the driver knows of
        self._reward_states = self.spec.start.reward_states
        self._saved_at = time.monotonic()
        self._saved_is_interim = False
        self._writing: asyncio.Task[None] | None = None  # the last checkpoint
        self._can_save = False  # the learners are idle, and the metrics of all their steps are known
        self._evaluation: asyncio.Task[None] | None = None
        self._unreported: list[tuple[Trained, States]] = []
        self._clock, self._evaluation_clock = Stopwatch(), Stopwatch()
        self._plans = self.spec.schedule.batches(self._position)
        stages = [self.spec.schedule.stage(plan.start.position) for plan in self._plans]
        self._health = {stage: Health(stages.count(stage), self.spec.prepared.config.health) for stage in set(stages)}
        self.driver.stop.add_done_callback(lambda _: self.learners.hurry())

    async def run(self) -> None:
        await self._sync_weights(self._position.version)  # after a restart too, the generators get the weights first
        if self.spec.start.evaluate:
            await self._apply_control(await self._evaluate())
        self._clock.take()

        for plan in self._plans:
            # Sample and score. Above staleness 0, later batches are under way while this one is trained on.
            await self._start_ahead(plan.start.version)
            with self._clock.timing("waiting"):
                groups = await self._unless_stopped(self.rollouts.next_scored())

            # A completion's advantage is its reward relative to the others in its group.
            batch = with_advantages(groups, self.spec.trl)
            await self._check_health(batch, plan)

            # Update the policy, and sample with the new weights from here on.
            self._can_save = False
            with self._clock.timing("training"):
                measure_kl = self.spec.measures_kl and plan.evaluate
                metrics = await self.learners.train(Batch.of(batch.samples(), plan.steps, measure_kl))
            await self._sync_weights(plan.end.version)
            self._unreported.append((trained(self.spec, plan, batch, metrics, self._clock.take()), batch.reward_states))
            self._can_save = True
            if self.spec.plan.max_staleness and not plan.evaluate:  # the generators need not wait for a callback
                await self._start_ahead(plan.end.version)

            # An earlier step's evaluation may go on, unless something has to be done with the weights of this step.
            if self._is_evaluating() and not (plan.save or plan.evaluate or self.driver.has_callbacks):
                continue
            await self._apply_control(await self._end_evaluation())

            # The driver's main thread writes the metrics, the completions and the report while the loop goes on.
            self._report_steps()
            if plan.save or self._save_is_overdue():
                await self._save_in_background(is_interim=not plan.save)

            control = await self.driver.control()
            if plan.evaluate or control.evaluate:
                control |= await self._evaluate()
            await self._apply_control(control)
        await self._apply_control(await self._end_evaluation())
        await self._written()

    async def save_after_error(self) -> None:
        """An error elsewhere has cancelled `run`. If the learners were idle, their steps need not be lost."""
        await self._written()
        if self._can_save and self._position != self._saved_position:
            self._report_steps()  # an evaluation that has just ended may have left the learners' last step out
            log.info("%s", await self._save())

    def close(self) -> None:
        if self._writing:
            self._writing.cancel()

    async def _start_ahead(self, version: int) -> None:
        if self.spec.schedule.is_streamed:
            with self._clock.timing("waiting"):
                await self.driver.read_stream(self.rollouts.prompts_needed(version))
        self.rollouts.start_ahead(version)

    async def _sync_weights(self, version: int) -> None:
        # The weights that a batch's extra rounds get must not depend on timing, so those rounds end first.
        with self._clock.timing("waiting"):
            for batch in self.rollouts.resampling():
                await self._wait_for(batch)
        # An evaluation may hold up the first update after it. A stop then goes back to the evaluated step.
        if self._is_evaluating() and not self._unreported:
            with self._evaluation_clock.timing("waiting"):
                await self._unless_stopped(self.tasks.create_task(self.weights.generators.until_updatable()))
        with self._clock.timing("weights"):
            await self.weights.sync(version)

    def _report_steps(self) -> None:
        for event, reward_states in self._unreported:
            self.driver.emit(event)
            self._position, self._reward_states = event.plan.end, reward_states
        self._unreported.clear()

    async def _evaluate(self) -> Control:
        """Start an evaluation of the current weights. Waits for it only if the learners cannot go on beside it."""
        if not self.spec.prepared.held_out:
            return Control()
        trl = self.spec.trl
        overlaps = self.spec.plan.max_staleness > 0 and self._position.version != self.spec.schedule.pause
        may_be_best = trl.load_best_model_at_end and trl.save_strategy != "best"  # which saves once it is known to be
        if may_be_best or (overlaps and trl.save_strategy != "no"):
            await self._save_in_background(is_interim=True)
        evaluation = self.rollouts.evaluation(self._position, self._reward_states)
        self._evaluation = self.tasks.create_task(self._report_evaluation(evaluation))
        if overlaps:  # so that no generator idles during the evaluation's longest completion
            await self._start_ahead(self._position.version)
        return Control() if overlaps and self._position == self._saved_position else await self._end_evaluation()

    async def _report_evaluation(self, evaluation: asyncio.Task[ScoredBatch]) -> None:
        with self._evaluation_clock.timing("evaluation"):
            batch = await evaluation
        await self._written()  # whoever acts on an evaluation expects the checkpoint of its step
        await self._check_rewards_are_available(batch)
        self.driver.emit(evaluated(self.spec, self._position.step, batch, self._evaluation_clock.take()))
        if not self.driver.has_callbacks:  # which might end the run at the evaluated step
            self._report_steps()

    def _is_evaluating(self) -> bool:
        return self._evaluation is not None and not self._evaluation.done()

    async def _end_evaluation(self) -> Control:
        """Wait for the last evaluation. Returns what the callbacks want done at its step."""
        evaluation, self._evaluation = self._evaluation, None
        if not evaluation:
            return Control()
        if not evaluation.done():
            with self._evaluation_clock.timing("waiting"):
                await self._unless_stopped(evaluation)
        await evaluation
        self._evaluation_clock.take()
        return await self.driver.control()

    async def _check_health(self, batch: ScoredBatch, plan: BatchPlan) -> None:
        await self._check_rewards_are_available(batch)
        health = self._health[self.spec.schedule.stage(plan.start.position)]
        await self._apply_control(health.check(batch, plan.start.step + 1))

    async def _check_rewards_are_available(self, batch: ScoredBatch) -> None:
        if cause := unavailable(batch):
            raise UnavailableError(f"{cause} {await self._save()}")

    async def _apply_control(self, control: Control) -> None:
        if control.finish or control.fail:
            control |= await self._end_evaluation()
        if control.save or control.finish:
            await self._save()
        if control.fail:
            raise type(control.fail)(f"{control.fail} {await self._save()}")
        if control.finish:
            raise FinishedEarlyError

    async def _unless_stopped(self, work: asyncio.Task[T]) -> T:
        """A request to stop, or the loss of all generators, costs no training, because the run saves first."""
        await self._wait_for(work)
        if self.driver.stop.done():
            raise StoppedError(f"Stopped. {await self._save()}")
        if self.rollouts.no_generator_left.done():
            await self._save()
            raise LostError("no generator is left and there is no room for one, so the run gives back what it holds")
        return work.result()

    async def _wait_for(self, work: asyncio.Task[T]) -> None:
        any_of: list[asyncio.Future[Any]] = [work, self.driver.stop, self.rollouts.no_generator_left]
        await asyncio.wait(any_of, return_when=asyncio.FIRST_COMPLETED)

    def _save_is_overdue(self) -> bool:
        has_waited = time.monotonic() - self._saved_at >= self.spec.prepared.config.coordinator.save_every_s
        return has_waited and self.spec.trl.save_strategy != "no"

    async def _save(self) -> str:
        """Write a checkpoint, unless this step has one. Returns a sentence that tells the user what is saved."""
        await self._start_saving(is_interim=False)
        await self._written()
        step = self._saved_position.step
        saved = f"Step {step} is saved, and the" if step else "No step was made. The"
        return f"{saved} same command resumes the run."

    async def _save_in_background(self, is_interim: bool) -> None:
        await self._start_saving(is_interim)
        if self.driver.has_callbacks and not is_interim:  # they hear of it at its own step, and may stop the run there
            with self._clock.timing("weights"):
                await self._written()
        else:
            self.tasks.create_task(self._written())  # so that a failure ends the run at once

    async def _start_saving(self, is_interim: bool) -> None:
        """Waits for any earlier checkpoint, and then only until the learners have copied their state."""
        if self._position == self._saved_position and (is_interim or not self._saved_is_interim):
            return
        with self._clock.timing("weights"):
            await self._written()
            event = Saved(self._position, self._reward_states, is_interim)
            if self._position == self._saved_position:  # an interim checkpoint is to be kept after all
                self.driver.emit(event)
            else:
                self._can_save = False  # a save that fails is not tried again
                await self.learners.save()
                self._writing = asyncio.create_task(self._report_when_written(event))
                self._saved_position, self._saved_at, self._can_save = event.cursor, time.monotonic(), True
        self._saved_is_interim = is_interim

    async def _report_when_written(self, event: Saved) -> None:
        await self.learners.written()
        self.driver.emit(event)

    async def _written(self) -> None:
        """Wait for the last checkpoint. An error elsewhere cancels the wait, but not the writing."""
        if self._writing:
            await asyncio.shield(self._writing)
