"""The actors that outlive a trial. Everything here runs on one event loop."""

import asyncio
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, nullcontext
from dataclasses import dataclass
from functools import partial

from actors.environments.calls import Environments
from actors.errors import FailingRewardError, LostError
from actors.generation.pool import GeneratorPool
from actors.learning.learners import Learners
from actors.scoring.pool import RewardPool
from pipeline.cluster.actors import Actors
from pipeline.cluster.gathering import Gathering, gpu_admission
from pipeline.cluster.shipping import RewardPoolSpec
from pipeline.config.schema import Config
from pipeline.driver.attempt import assign, coordinating
from pipeline.driver.supervisor import as_run_error
from pipeline.events import DriverChannel
from pipeline.rollout.spec import RunSpec
from tune.trials.baseline import Baseline, TrialRollouts
from tune.trials.resources import SweepPlan
from tune.trials.shared_rewards import OutageCheck


@dataclass(eq=False)
class _Slot:
    """One set of learners, which with LoRA several trials can have at once. Without, it has its own generators."""

    rewards: RewardPool
    environments: Environments | None
    generators: GeneratorPool
    learners: Learners
    most_trials: int
    has_failed: bool = False
    trials: int = 0  # that have it now

    @property
    def is_usable(self) -> bool:
        return not (self.has_failed or self.learners.have_failed or self.generators.none_left.done())


class SharedActors:
    """Keeps the reward pool and the slots running, and lends a slot to each attempt."""

    def __init__(self, plan: SweepPlan, config: Config, reward_spec: RewardPoolSpec, outages: OutageCheck) -> None:
        self.error: Exception | None = None  # of generators that can serve no trial
        self._plan = plan
        self._reward_spec = reward_spec
        self._config = config
        self._timeout_s = config.coordinator.resources_timeout_s  # for gathering the resources of one trial
        self._baseline = Baseline(outages)
        self._slots: list[_Slot] = []
        self._wanted = plan.learner_sets
        self._changed = asyncio.Condition()

    async def serve(self) -> None:
        """Runs until it is cancelled."""
        while True:
            try:
                await self._hold_actors()
            except* LostError:
                pass

    async def need(self, trials: int) -> None:
        """Give idle slots back to the cluster, beyond one for each of this many trials."""
        async with self._changed:
            self._wanted = max(1, trials)
            self._changed.notify_all()

    async def attempt(self, spec: RunSpec, driver: DriverChannel) -> None:
        async with self._free_slot() as (slot, learners):
            rewards = slot.rewards.view(spec.reward_spec.rewards)
            rollouts = partial(TrialRollouts, baseline=self._baseline)
            await assign(spec, learners, slot.generators)
            await slot.generators.any_ready()  # the first weights are sent to the generators that are up
            try:
                async with coordinating(
                    spec, driver, slot.generators, rewards, slot.environments, learners, rollouts
                ) as coordinator:
                    await coordinator.run()
            except Exception as error:
                # A reward may keep failing because of what this trial writes, or because its service is down.
                if isinstance(as_run_error(error), FailingRewardError):
                    await self._baseline.outages.check(slot.rewards)
                raise

    @asynccontextmanager
    async def _free_slot(self) -> AsyncIterator[tuple[_Slot, Learners]]:
        def free() -> list[_Slot]:
            return [slot for slot in self._slots if slot.is_usable and slot.trials < slot.most_trials]

        async with self._changed:
            self._changed.notify_all()  # an idle slot may have failed since anyone looked
            slot = min(await self._changed.wait_for(free), key=lambda slot: slot.trials)
            slot.trials += 1
        try:
            with slot.learners.for_trial() if self._plan.shares_generators else nullcontext(slot.learners) as learners:
                yield slot, learners
        except BaseException:
            slot.has_failed = not self._plan.shares_generators  # its generators may hold a part of some weights
            self.error = self.error or slot.generators.error
            raise
        finally:
            slot.trials -= 1
            async with self._changed:
                self._changed.notify_all()

    async def _hold_actors(self) -> None:
        """Raises LostError to give everything back, so that another job which waits for these GPUs can finish."""
        plan, gathering = self._plan.run, Gathering(self._timeout_s)
        with (
            closing(Actors(plan.hardware, gathering)) as scoring,
            closing(Actors(plan.hardware, gathering)) as sampling,
        ):
            async with asyncio.TaskGroup() as tasks, gpu_admission(plan.hardware):
                rewards = await scoring.start_reward_pool(self._reward_spec, plan.reward_workers, plan.judges)
                environments = scoring.start_environments(self._config, self._reward_spec, plan.environment_workers)
                generators = None
                if self._plan.shares_generators:
                    generators = sampling.start_generators(plan.engine, plan.generators)
                tasks.create_task(scoring.started())
                tasks.create_task(sampling.placed())  # so that a missed deadline ends the wait for the first slot
                keep_slot = partial(self._keep_slot, scoring, rewards, environments, generators)
                # Only the first slot is waited for. With that one the sweep can end, whatever other jobs hold.
                first_is_placed = asyncio.Event()
                first, *others = self._plan.trials_per_set
                tasks.create_task(keep_slot(first, gathering, first_is_placed))
                await first_is_placed.wait()
                await asyncio.gather(scoring.placed(), sampling.placed())
                for most_trials in others:
                    tasks.create_task(keep_slot(most_trials, None, asyncio.Event()))

    async def _keep_slot(
        self,
        scoring: Actors,
        rewards: RewardPool,
        environments: Environments | None,
        shared: GeneratorPool | None,
        most_trials: int,
        gathering: Gathering | None,
        placed: asyncio.Event,
    ) -> None:
        """Start one slot's actors, and start them again whenever they have failed and are still needed."""
        plan = self._plan.run
        while True:
            async with self._changed:
                await self._changed.wait_for(lambda: len(self._slots) < self._wanted)
            with closing(Actors(plan.hardware, gathering)) as own:
                generators = shared or own.start_generators(plan.engine, plan.generators)
                learners = await own.start_learners(plan, generators)
                await own.placed()
                placed.set()
                gathering = gathering and Gathering(math.inf)  # from now on, other slots may be running trials
                await asyncio.shield(scoring.started())
                await self._lend(_Slot(rewards, environments, generators, learners, most_trials))
            if plan.hardware.has_contested_gpus and not self._slots:
                raise LostError
            if shared and shared.none_left.done():
                async with self._changed:
                    await self._changed.wait_for(lambda: not any(slot.trials for slot in self._slots))
                raise LostError

    async def _lend(self, slot: _Slot) -> None:
        """Offer the slot to trials, until it has failed or is no longer needed."""

        def is_done_with() -> bool:
            return not slot.trials and (not slot.is_usable or len(self._slots) > self._wanted)

        async with self._changed:
            self._slots.append(slot)
            self._changed.notify_all()
            try:
                await self._changed.wait_for(is_done_with)
            finally:
                self._slots.remove(slot)
                self._changed.notify_all()
