"""The actors that outlive a trial. Everything here runs on one event loop."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, closing, nullcontext
from dataclasses import dataclass

from actors.errors import FailingRewardError, LostError
from actors.generation.pool import GeneratorPool
from actors.generation.router import GeneratorRouter
from actors.learning.learners import Learners
from actors.scoring.pool import RewardPool
from pipeline.cluster.served_judges import serve
from pipeline.cluster.shipping import RewardPoolSpec
from pipeline.cluster.startup import turn_to_take_gpus, waiting_for
from pipeline.coordinator import Coordinator, until_finished
from pipeline.driver.coordinator_runner import explained
from pipeline.events import DriverChannel
from pipeline.rollout.spec import RunSpec
from tune.trials.baseline import Baseline, TrialRollouts
from tune.trials.outages import OutageCheck
from tune.trials.resources import SweepPlan

_QUIET_S = 60


@dataclass
class _Seat:
    pool: RewardPool
    roster: GeneratorPool
    learners: Learners
    is_sound: bool = True
    is_taken: bool = False


class SharedActors:
    """Keeps the reward pool and the seats running, and lends a seat to each attempt at a trial."""

    def __init__(self, plan: SweepPlan, reward_spec: RewardPoolSpec, outages: OutageCheck) -> None:
        self._plan, self._kit = plan, reward_spec
        self._seats: list[_Seat] = []
        self._changed = asyncio.Condition()
        self._baseline = Baseline(outages)
        self._wanted = plan.concurrent_trials
        self.error: Exception | None = None  # of generators that could serve no trial

    async def serve(self) -> None:
        """Until it is cancelled."""
        while True:
            try:
                await self._hold_actors()
            except* LostError:
                pass

    async def need(self, seats: int) -> None:
        """Idle seats beyond so many are given back to the cluster."""
        async with self._changed:
            self._wanted = max(1, seats)
            self._changed.notify_all()

    async def attempt(self, spec: RunSpec, link: DriverChannel) -> None:
        plan = spec.plan
        async with self._seat() as seat, self._telling_outages(seat.pool):
            with ExitStack() as stack, until_finished():
                async with asyncio.TaskGroup() as tasks:
                    generators = GeneratorRouter(plan.engine, plan.generators, tasks, seat.roster)
                    stack.enter_context(closing(generators))
                    seat.learners.assign(plan.learner, spec.tokenizer, spec.checkpoints)
                    await seat.roster.least_loaded()
                    rollouts = TrialRollouts(
                        spec, generators, seat.pool.view(spec.reward_spec.rewards), tasks, self._baseline
                    )
                    await Coordinator(spec, generators, rollouts, seat.learners, link).run()

    @asynccontextmanager
    async def _telling_outages(self, pool: RewardPool) -> AsyncIterator[None]:
        """A reward may keep failing because of what this trial writes, or because its service is down."""
        try:
            yield
        except Exception as error:
            if isinstance(explained(error), FailingRewardError):
                await self._baseline.outages.check(pool)
            raise

    @asynccontextmanager
    async def _seat(self) -> AsyncIterator[_Seat]:
        def free() -> _Seat | None:
            usable = (s for s in self._seats if s.is_sound and not s.roster.stranded.done())
            return next((seat for seat in usable if not seat.is_taken), None)

        async with self._changed:
            seat = await self._changed.wait_for(free)
            assert seat
            seat.is_taken = True
        try:
            yield seat
        except BaseException:  # its learners may be anywhere in a step
            seat.is_sound, self.error = False, self.error or seat.roster.error
            raise
        finally:
            seat.is_taken = False
            async with self._changed:
                self._changed.notify_all()

    async def _hold_actors(self) -> None:
        """Raises LostError to give everything back, so that another job which waits for it can finish."""
        plan = self._plan.run
        contested = not plan.hardware.is_own and plan.hardware.gpus > 0
        with ExitStack() as stack:
            async with asyncio.TaskGroup() as tasks, turn_to_take_gpus() if contested else nullcontext():
                servers = await serve(plan.judges, stack)
                pool = stack.enter_context(closing(self._kit.start_pool(plan.reward_workers, servers)))
                starting = [
                    tasks.create_task(pool.started()),
                    *(tasks.create_task(s.started()) for s in servers.values()),
                ]
                shared = None
                if self._plan.shares_generators:
                    shared = stack.enter_context(closing(GeneratorPool(plan.engine, plan.generators)))
                # Only the first seat is waited for. With that one the sweep can end, whatever other jobs hold.
                first = asyncio.Event()
                tasks.create_task(self._keep_seat(pool, shared, starting, contested, first))
                await waiting_for("the cluster to provide a trial's generators and learners", first.wait(), _QUIET_S)
                await asyncio.gather(*(server.placed() for server in servers.values()))
                for _ in range(self._plan.concurrent_trials - 1):
                    tasks.create_task(self._keep_seat(pool, shared, starting, contested, asyncio.Event()))

    async def _keep_seat(
        self,
        pool: RewardPool,
        shared: GeneratorPool | None,
        starting: list[asyncio.Task[None]],
        contested: bool,
        placed: asyncio.Event,
    ) -> None:
        plan = self._plan.run
        while True:
            async with self._changed:
                await self._changed.wait_for(lambda: len(self._seats) < self._wanted)
            with ExitStack() as stack:
                roster = shared or stack.enter_context(closing(GeneratorPool(plan.engine, plan.generators)))
                if plan.shares_a_gpu:
                    await roster.started()  # vLLM sizes its cache from the memory that it finds free
                learners = stack.enter_context(closing(Learners(plan.learner, plan.learners)))
                await asyncio.gather(roster.placed(), learners.placed())
                placed.set()
                await asyncio.gather(*map(asyncio.shield, starting))
                await self._lend(_Seat(pool, roster, learners))
            if contested and not self._seats:
                raise LostError
            if shared and shared.stranded.done():
                async with self._changed:
                    await self._changed.wait_for(lambda: not any(other.is_taken for other in self._seats))
                raise LostError

    async def _lend(self, seat: _Seat) -> None:
        """Until it is of no more use."""

        def is_spent() -> bool:
            is_needed = len(self._seats) <= self._wanted
            return not seat.is_taken and not (seat.is_sound and is_needed and not seat.roster.stranded.done())

        async with self._changed:
            self._seats.append(seat)
            self._changed.notify_all()
            try:
                await self._changed.wait_for(is_spent)
            finally:
                self._seats[:] = [other for other in self._seats if other is not seat]
                self._changed.notify_all()
