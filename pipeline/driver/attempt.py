"""One attempt at a run: start the actors, train, and end the actors again."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, closing, suppress

from actors.environments.calls import Environments
from actors.errors import RunError
from actors.generation.pool import GeneratorPool
from actors.generation.router import GeneratorRouter
from actors.learning.commands import Assign
from actors.learning.learners import Learners
from actors.scoring.pool import RewardPool
from actors.weights.stream import WeightStream
from actors.weights.sync import WeightSync
from pipeline.cluster.actors import Actors
from pipeline.cluster.gathering import Gathering, gpu_admission
from pipeline.coordinator import Coordinator, FinishedEarlyError
from pipeline.events import DriverChannel
from pipeline.rollout.rollouts import Rollouts
from pipeline.rollout.spec import RunSpec

_LAYER_TIMEOUT_S = (
    120  # for one layer of a stream; a generator that dies in a transfer delays the others by this at most
)


async def attempt(spec: RunSpec, driver: DriverChannel, started_early: Iterator[Learners | None]) -> None:
    """`started_early` yields the learners that were started ahead of the run, to its first attempt only."""
    plan, gathering = spec.plan, Gathering(spec.prepared.config.coordinator.resources_timeout_s)
    with closing(Actors(plan.hardware, gathering, plan.learner.start_timeout_s)) as actors:
        async with gpu_admission(plan.hardware):
            rewards = await actors.start_reward_pool(
                spec.reward_spec, plan.reward_workers, plan.judges, driver.call_script_reward
            )
            environments = actors.start_environments(
                spec.prepared.config, spec.reward_spec, plan.environment_workers, driver.call_script_tool
            )
            generators = actors.start_generators(plan.engine, plan.generators)
            learners = await actors.start_learners(plan, generators, next(started_early, None))
            await actors.placed()
        await actors.started(assign(spec, learners, generators))
        async with coordinating(spec, driver, generators, rewards, environments, learners) as coordinator:
            await coordinator.run()


async def assign(spec: RunSpec, learners: Learners, generators: GeneratorPool) -> None:
    engine = spec.plan.engine
    assignment = Assign(spec.plan.learner, engine.tokenizer, spec.checkpoint_folder, spec.start.checkpoint)
    await learners.assign(assignment, generators.asleep if engine.sleeps else None)


@asynccontextmanager
async def coordinating(
    spec: RunSpec,
    driver: DriverChannel,
    generators: GeneratorPool,
    rewards: RewardPool,
    environments: Environments | None,
    learners: Learners,
    make_rollouts: Callable[..., Rollouts] = Rollouts,
) -> AsyncIterator[Coordinator]:
    """A coordinator over actors that are running. An error in any of its background work cancels the body."""
    tasks = asyncio.TaskGroup()
    with closing(GeneratorRouter(generators, tasks)) as router:
        weights = _weight_sync(spec, learners, router, tasks)
        rollouts = make_rollouts(spec, router, rewards, environments, tasks)
        coordinator = Coordinator(spec, rollouts, learners, weights, driver, tasks)
        try:
            async with tasks:
                yield coordinator
        except* FinishedEarlyError:
            pass
        except* Exception:
            with suppress(RunError):  # the first error is the one to report
                await coordinator.save_after_error()
            raise
        finally:
            coordinator.close()


def _weight_sync(spec: RunSpec, learners: Learners, router: GeneratorRouter, tasks: asyncio.TaskGroup) -> WeightSync:
    engine, stream = spec.plan.engine, None
    if engine.updates_in_place and not spec.plan.shares_a_gpu:  # NCCL takes one rank on each GPU
        # The wait has to end before either side is taken for hung.
        timeout_s = min(_LAYER_TIMEOUT_S, engine.config.timeout_s / 2, spec.plan.learner.timeout_s / 2)
        stream = WeightStream(learners, router, engine.config.tensor_parallel or 1, timeout_s)
    return WeightSync(
        learners,
        router,
        spec.start.policy,
        tasks,
        waits_for_copies=not spec.plan.max_staleness,
        starts_as_base=engine.lora_rank is None,
        stream=stream,
    )
