"""A reward whose attributes change, in a pool of several workers."""

import asyncio
import os
import time

import pytest

from tests.pools import running_pool, score, scores

pytestmark = pytest.mark.usefixtures("local_ray")


def test_it_runs_on_one_worker_in_order_and_outlasts_another_rewards_hang(caplog):
    class Novelty:
        def __init__(self):
            self.seen = set()

        def __call__(self, completions):
            time.sleep(0.05)
            is_new = [text not in self.seen for text in completions]
            self.seen.update(completions)
            return is_new

    def hangs(completions):
        time.sleep(60 * ("hang" in completions))
        return [0]

    async def run():
        async with running_pool([{"fn": Novelty}, {"fn": hangs, "timeout_s": 1}], min_workers=2) as pool:
            batches = (["a", "a", "b", "a", "b", "c"], ["hang"], ["a", "hang", "d"])
            return [[new for [new], _ in await scores(pool, *([text] for text in texts))] for texts in batches]

    assert asyncio.run(run()) == [[1, 0, 1, 0, 0, 1], [1], [0, 0, 1]]
    assert caplog.text.count("Reward 'Novelty' changes its own attributes") == 1


@pytest.mark.long
def test_a_change_that_comes_late_is_not_split_either_and_stateful_false_uses_every_worker(caplog):
    class Counts:
        def __init__(self):
            self.count = 0

        def __call__(self, completions):
            time.sleep(0.3)
            self.count += "x" in completions
            return [self.count, os.getpid()]

    async def run(**keys):
        async with running_pool([{"fn": Counts, **keys}], min_workers=2, max_workers=2) as pool:
            await scores(pool, ["a", "b"])
            return [each for [each] in await scores(pool, *[["x", "x"]] * 4)]

    assert len({pid for _, pid in asyncio.run(run(stateful=False))}) == 2
    assert "one worker" not in caplog.text
    assert sorted(count for count, _ in asyncio.run(run())) == [1, 2, 3, 4]


def test_an_async_one_is_tried_again_with_the_same_attributes():
    class Slow:
        def __init__(self):
            self.calls = 0

        async def __call__(self, completions):
            self.calls += 1
            await asyncio.sleep(60 if self.calls == 2 else 0.1)
            return [self.calls]

    assert max(calls for [[calls]] in score([{"fn": Slow, "timeout_s": 1}], *[["a"]] * 3, max_workers=1)) == 4
