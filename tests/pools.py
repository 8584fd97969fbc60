"""Driving a real reward pool."""

import asyncio
import time
from contextlib import asynccontextmanager, closing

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
    with closing(
        RewardPool(
            configs(rewards, folder),
            [],
            Placement(config.size, 0.1),
            config,
            driver_files=DriverFiles(secrets=secrets or {}),
        )
    ) as pool:
        await pool.started()
        yield pool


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
