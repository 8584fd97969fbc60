"""One attempt at a run: start the actors, train, and take them down again."""

import asyncio
from collections.abc import AsyncIterator, Awaitable
from contextlib import ExitStack, asynccontextmanager, closing, nullcontext, suppress

from actors.errors import LostError, RunError
from actors.generation.router import GeneratorRouter
from actors.learning.learners import Learners
from actors.runtime.deadline import within
from actors.runtime.placement import Placement
from pipeline.cluster.served_judges import serve
from pipeline.cluster.startup import turn_to_take_gpus, waiting_for
from pipeline.coordinator import Coordinator, until_finished
from pipeline.events import DriverChannel
from pipeline.rollout.rollouts import Rollouts
from pipeline.rollout.spec import RunSpec

_RAY_TRAIN_START_S = 45


async def attempt(spec: RunSpec, link: DriverChannel) -> None:
    plan, is_shared = spec.plan, not spec.plan.hardware.is_own

    async def placed(role: str, placement: Placement, arrival: Awaitable[None], quiet_s: float = 15) -> None:
        if is_shared:
            return await waiting_for(f"the cluster to provide {role}: {placement}", arrival, quiet_s)
        try:  # A Ray of the run's own has room for everything, so only a process that hangs is late.
            await within(arrival, plan.learner.start_timeout_s)
        except TimeoutError:
            raise LostError(f"Ray did not start {role} in learners.start_timeout_s") from None

    @asynccontextmanager
    async def saving_on_errors() -> AsyncIterator[None]:
        try:
            yield
        except Exception:
            if coordinator:
                with suppress(RunError):  # the first error is the one to report
                    await coordinator.save_after_error()
            raise

    coordinator: Coordinator | None = None
    with ExitStack() as stack, until_finished():
        async with saving_on_errors(), asyncio.TaskGroup() as tasks:
            async with turn_to_take_gpus() if is_shared and plan.hardware.gpus else nullcontext():
                servers = await serve(plan.judges, stack)
                pool = stack.enter_context(
                    closing(spec.reward_spec.start_pool(plan.reward_workers, servers, link.score))
                )
                tasks.create_task(placed("reward workers", plan.reward_workers, pool.started()))
                generators = stack.enter_context(closing(GeneratorRouter(plan.engine, plan.generators, tasks)))
                arrivals = [tasks.create_task(placed("generators", plan.generators, generators.placed()))]
                for judge, server in zip(plan.judges, servers.values(), strict=True):
                    arrivals.append(tasks.create_task(placed("a judge's generators", judge.placement, server.placed())))
                    tasks.create_task(server.started())
                if plan.shares_a_gpu:
                    await generators.started()  # vLLM sizes its cache from the memory that it finds free
                learners = stack.enter_context(closing(Learners(plan.learner, plan.learners)))
                learners.assign(plan.learner, spec.tokenizer, spec.checkpoints)
                await asyncio.gather(
                    *arrivals, placed("learners", plan.learners, learners.placed(), _RAY_TRAIN_START_S)
                )
            await generators.started()
            coordinator = Coordinator(spec, generators, Rollouts(spec, generators, pool, tasks), learners, link)
            await coordinator.run()
