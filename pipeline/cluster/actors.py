"""Starting a run's actors, waiting for the cluster to place them, and ending them.

Training, evaluation, scoring and sweeps all start their actors here.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

from actors.environments.calls import Environments
from actors.environments.in_script import ScriptEnvironments, StartInScript
from actors.environments.pool import EnvironmentPool
from actors.errors import LostError
from actors.generation.config import EngineSpec
from actors.generation.judge_server import JudgeServer
from actors.generation.pool import GeneratorPool
from actors.learning.learners import Learners
from actors.runtime.deadline import within
from actors.runtime.placement import Placement
from actors.scoring.pool import RewardPool
from actors.scoring.script_calls import AskScript
from pipeline.cluster.engines import ServedJudge
from pipeline.cluster.gathering import Gathering
from pipeline.cluster.hardware import Hardware
from pipeline.cluster.plan import Plan
from pipeline.cluster.shipping import RewardPoolSpec
from pipeline.config.schema import Config

_QUIET_S = 15  # before the user is told of a wait
_QUIET_FOR_LEARNERS_S = 45  # Ray Train takes that long even when there is room


class Actors:
    """The `start_` methods return as soon as they can, so all nodes start and load side by side. `close` ends them all.

    Without a `gathering`, the actors are spare ones, which wait for room in silence and for as long as it takes.
    """

    def __init__(self, hardware: Hardware, gathering: Gathering | None, start_timeout_s: float = math.inf) -> None:
        self._hardware = hardware
        self._start_timeout_s = start_timeout_s
        self._gathering = gathering
        self._stack = ExitStack()
        self._placing: list[asyncio.Future[Any]] = []
        self._starting: list[asyncio.Future[Any]] = []

    async def start_reward_pool(
        self, spec: RewardPoolSpec, workers: Placement, judges: Sequence[ServedJudge], script: AskScript | None = None
    ) -> RewardPool:
        """Also starts the judges that the run serves itself, because the workers call them."""
        servers = {}
        for judge in judges:
            server = JudgeServer(judge.engine, judge.model.stop_ids, judge.placement)
            self._stack.callback(server.close)
            servers[judge.model.name] = server
            self._in_background(server.watch())
            role = f"generators for the judge {judge.model.name}"
            self._placing.append(self._wait_for_room(role, judge.placement, server.placed))
            self._starting.append(self._in_background(server.started()))
            if 0 < judge.placement.gpus < 1:
                # vLLM sizes its cache from the free memory, so a shared GPU is filled in turn.
                await asyncio.gather(*self._placing, *self._starting)
        if self._gathering:  # the labels have to be dropped well before the run gives up
            limit_s = min(workers.prefers_labels_for_s, self._gathering.timeout_s / 2)
            workers = replace(workers, prefers_labels_for_s=limit_s)
        pool = RewardPool(
            spec.rewards, spec.search_path, workers, spec.pool, servers, spec.driver_files, spec.code, script
        )
        self._stack.callback(pool.close)
        self._starting.append(self._wait_for_room("reward workers", workers, pool.placed))
        self._starting.append(self._in_background(pool.started()))
        return pool

    def start_environments(
        self, config: Config, spec: RewardPoolSpec, workers: Placement | None, script: StartInScript | None = None
    ) -> Environments | None:
        """Where the run's tools are called. `workers` is None if they stay in the script, or if there are none."""
        if not workers:
            has_instances = config.environment is not None
            return ScriptEnvironments(script, has_instances) if script and config.tools_are_in_script else None
        pool = EnvironmentPool(
            config.tool_sources, spec.search_path, workers, config.environment_pool, spec.driver_files, spec.code
        )
        self._stack.callback(pool.close)
        self._starting.append(self._wait_for_room("environment workers", workers, pool.placed))
        self._starting.append(self._in_background(pool.started()))
        return pool

    def start_generators(self, engine: EngineSpec, placement: Placement) -> GeneratorPool:
        pool = self._stack.enter_context(closing(GeneratorPool(engine, placement)))
        self._placing.append(self._wait_for_room("generators", placement, pool.placed, holds_some=pool.ready))
        self._starting.append(self._in_background(pool.started()))
        return pool

    async def start_learners(self, plan: Plan, generators: GeneratorPool, running: Learners | None = None) -> Learners:
        """Takes over learners that are already `running`, if there are any."""
        if plan.shares_a_gpu:
            # vLLM sizes its cache from the memory that it finds free. The tasks in `_placing` keep the deadline.
            await asyncio.gather(*self._placing, self._in_background(generators.started()))
        learners = running or Learners(plan.learners, plan.learner.options.ddp_timeout)
        self._stack.callback(learners.close)
        self._placing.append(self._wait_for_room("learners", plan.learners, learners.placed, _QUIET_FOR_LEARNERS_S))
        return learners

    async def placed(self) -> None:
        """Wait until every actor that holds a model has its resources. An actor that fails to start ends the wait."""
        waiting = {*self._placing, *self._starting}
        while any(task in waiting for task in self._placing):
            done, waiting = await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()

    async def started(self, *other_work: Awaitable[None]) -> None:
        """Wait until every actor is ready for work. The first error ends the wait."""
        await asyncio.gather(*self._placing, *self._starting, *map(self._in_background, other_work))

    def close(self) -> None:
        self._stack.close()

    def _in_background(self, work: Awaitable[None]) -> asyncio.Future[None]:
        task = asyncio.ensure_future(work)
        task.add_done_callback(lambda _: task.cancelled() or task.exception())  # only the first error is reported
        self._stack.callback(task.cancel)
        return task

    def _wait_for_room(
        self,
        role: str,
        placement: Placement,
        placed: Callable[[], Awaitable[None]],
        quiet_s: float = _QUIET_S,
        holds_some: Callable[[], object] = lambda: False,
    ) -> asyncio.Future[None]:
        async def wait() -> None:
            if not self._hardware.is_own:
                gathering = self._gathering
                return await (gathering.wait(role, placement, placed(), holds_some, quiet_s) if gathering else placed())
            try:  # The run's own Ray has room for everything, so only a process that hangs is late.
                await within(placed(), self._start_timeout_s)
            except TimeoutError:
                raise LostError(f"Ray did not start {role} in learners.start_timeout_s") from None

        return self._in_background(wait())
