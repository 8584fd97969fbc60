"""Driving a real reward pool."""

import asyncio
import time
from contextlib import AsyncExitStack, asynccontextmanager, closing, contextmanager

from actors.runtime.driver_files import DriverFiles
from actors.runtime.placement import Placement
from actors.scoring.built_ins import for_this_run
from actors.scoring.calls import RewardRequest
from actors.scoring.config import RewardConfig, RewardPoolConfig, with_names
from actors.scoring.pool import RewardPool


def configs(rewards, folder="."):
    return for_this_run(with_names([RewardConfig(**reward) for reward in rewards]), folder, "no tokenizer")


@asynccontextmanager
async def running_pool(rewards, folder=".", secrets=None, **options):
    config = RewardPoolConfig(**{"min_workers": 1} | options)
    placement, driver_files = Placement(config.size, 0.1), DriverFiles(secrets=secrets or {})
    with closing(RewardPool(configs(rewards, folder), [], placement, config, driver_files=driver_files)) as pool:
        await pool.started()
        yield pool


@contextmanager
def shared_pool(rewards, folder=".", **options):
    """One pool for several tests, because starting workers takes most of a test's time.

    It yields `run(some_rewards, use)`, which awaits `use(pool)` on a view of the pool that has only those rewards.
    """
    with asyncio.Runner() as runner:
        stack = AsyncExitStack()
        pool = runner.run(stack.enter_async_context(running_pool(rewards, folder, **options)))
        try:
            yield lambda some_rewards, use: runner.run(use(pool.view(configs(some_rewards, folder))))
        finally:
            runner.run(stack.aclose())


def group(texts, number=0):
    return RewardRequest(f"line {number}", "", {"answer": "1"}, list(texts), [[0]] * len(texts))


async def scores(pool, *groups):
    """By group, then by reward."""
    scored = await asyncio.gather(*(pool.score(group(texts, n)) for n, texts in enumerate(groups)))
    return [[result.scores for result in results] for results in scored]


def score(rewards, *groups, **options):
    async def run():
        async with running_pool(rewards, **options) as pool:
            return await scores(pool, *groups)

    return asyncio.run(run())


async def until(condition, limit_s=120):
    began = time.monotonic()
    while not condition():
        assert time.monotonic() - began < limit_s
        await asyncio.sleep(0.1)
