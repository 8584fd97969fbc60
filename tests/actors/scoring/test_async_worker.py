"""The worker that async rewards share."""

import asyncio
import os
import re

import pytest

from tests.pools import scores, shared_pool

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def score(local_ray):
    """Scores groups with the reward of this name."""

    class WaitsFor100:
        arrived = 0

        async def __call__(self, completions):
            self.arrived += 1
            while self.arrived < 100:
                await asyncio.sleep(0.05)
            return [os.getpid()]

    class OneAtATime:
        def __init__(self):
            self.lock = asyncio.Lock()

        async def __call__(self, completions):
            async with self.lock:
                await asyncio.sleep(0.2)
            return [1]

    async def obey(completions):
        await asyncio.sleep(60 if "wait" in completions else 0.1)
        if "block" in completions:
            re.match("(a+)+$", "a" * 64 + "b")
        if "crash" in completions:
            os._exit(1)
        if "exit" in completions:
            raise SystemExit
        return [len(text) for text in completions]

    rewards = [{"fn": WaitsFor100}, {"fn": OneAtATime, "timeout_s": 1}, {"fn": obey, "timeout_s": 1}]
    with shared_pool(rewards, max_workers=1) as run:
        yield lambda name, *groups: run([{"fn": name}], lambda pool: scores(pool, *groups))


def test_async_calls_share_one_worker(score):
    assert len({pid for [[pid]] in score("WaitsFor100", *[["a"]] * 100)}) == 1


def test_an_async_reward_that_queues_behind_its_own_limit_misses_no_deadline(score):
    assert score("OneAtATime", *[["a"]] * 8) == [[[1]]] * 8


@pytest.mark.parametrize(
    ("fault", "cause"), [("exit", "SystemExit"), ("wait", "timeout_s"), ("block", "timeout_s"), ("crash", "died")]
)
def test_only_the_completion_at_fault_fails(score, fault, cause):
    [faulty], *healthy = score("obey", ["a", fault], ["bb"], ["ccc"])
    assert (faulty[0], healthy) == (1, [[[2]], [[3]]])
    assert cause in faulty[1].cause
