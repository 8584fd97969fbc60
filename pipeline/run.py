"""One run from start to end: check everything, start the actors, train, and take them down again."""

import asyncio
import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path

from ray.exceptions import RayError

from actors.errors import InputError, RunError
from actors.generation.fleet import Generators
from actors.learning.learners import Learners
from actors.scoring.pool import RewardPool
from pipeline.background import run_to_end
from pipeline.cluster import ray_cluster
from pipeline.config import Config
from pipeline.coordinator import Coordinator
from pipeline.job import Job, prepare
from pipeline.plan import Plan, make_plan
from pipeline.progress import Progress
from pipeline.recorder import Recorder
from pipeline.resume import Start, find_start
from pipeline.rollouts import Rollouts
from pipeline.run_folder import RunFolder
from pipeline.served_judges import serve
from pipeline.tracking import tracking

log = logging.getLogger("grpo")


def run(config: Config) -> Path:
    if "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ and "runtime_resources" in config.output_dir.parts:
        raise InputError(
            "output_dir is inside Ray's temporary copy of the job. Give an absolute path on shared storage."
        )
    job, folder = prepare(config), RunFolder(config.output_dir)
    with folder.locked(), ExitStack() as stack:
        start = find_start(folder, job)
        if start.finished and folder.holds_final_model():
            log.info("This run is finished. A higher trl.max_steps trains it further.")
            return folder.path
        plan = None if start.finished else make_plan(job, stack.enter_context(ray_cluster()))
        track = stack.enter_context(tracking(config, start.policy.run))

        # Nothing is refused from here on, and nothing in the folder has changed before.
        stack.enter_context(_failures_explained())
        stack.enter_context(folder.attempt(config.plain() | {"run": start.record()}, start.cursor))
        if plan:
            log.info("%s", plan.describe())
            with Progress(start.cursor.step, job.schedule.max_steps, bar=not config.trl.disable_tqdm) as progress:
                run_to_end(_train(job, plan, start, Recorder(job, folder, progress, track)))
        folder.export_model()
        # Beside an older checkpoint it has to stay, or the run would seem to have ended there.
        if config.trl.save_strategy == "no" and len(folder.checkpoints()) == 1:
            folder.remove(folder.checkpoints()[-1])
        log.info("The trained model is in %s.", folder.model)
    return folder.path


async def _train(job: Job, plan: Plan, start: Start, recorder: Recorder) -> None:
    config = job.config
    spec = replace(plan.learner, output_dir=recorder.folder.scratch, resume_from=start.checkpoint)
    with ExitStack() as stack:
        async with asyncio.TaskGroup() as tasks:
            servers = await serve(plan.judges, stack)
            pool = RewardPool(job.rewards, config.search_path, plan.reward_workers, config.reward_pool, servers)
            stack.enter_context(closing(pool))
            generators = stack.enter_context(closing(Generators(plan.engine, plan.generators, tasks)))
            tasks.create_task(pool.started())
            for server in servers.values():
                tasks.create_task(server.started())
            generators_started = tasks.create_task(generators.started())
            if plan.shares_a_gpu:
                await generators_started  # vLLM sizes its cache from the memory that it finds free
            learners = stack.enter_context(closing(Learners(spec, job.model.tokenizer, plan.learners)))
            await generators_started
            rollouts = Rollouts(job, generators, pool, tasks, start.reward_states)
            await Coordinator(job, plan.max_staleness, generators, rollouts, learners, recorder, start).run()


@contextmanager
def _failures_explained() -> Iterator[None]:
    try:
        yield
    except Exception as caught:
        error: BaseException = caught
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, RayError):  # the pool and the learners explain their own
            raise RunError(f"a generator failed: {error}") from None
        if isinstance(error, OSError):
            raise RunError(f"cannot write the run folder: {error}. The same command resumes the run.") from None
        raise error from None
