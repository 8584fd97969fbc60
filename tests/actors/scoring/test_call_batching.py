import asyncio
from dataclasses import replace
from unittest.mock import patch

import psutil

from actors.scoring.calls import Failure
from actors.scoring.sync_workers import SyncWorkers
from tests.commands import titled
from tests.pools import group, running_pool

LENGTH = {"fn": "length", "args": {"max_tokens": 1, "margin": 100}}


def test_a_backlog_for_a_quick_built_in_shares_messages_and_each_group_gets_its_own_scores(local_ray):
    calls = [replace(group(["a", "b"], n), completion_ids=[[0], [0] * (n + 1)]) for n in range(40)]
    calls[27] = replace(calls[27], args={"max_tokens": -1})
    rewards = [LENGTH, {"fn": lambda completions: [1] * len(completions)}]

    async def run():
        async with running_pool(rewards, max_workers=1) as pool:
            for _ in range(5):  # from which it learns that they are quick
                await pool.score(calls[0])
            titled(psutil.Process(), "ray::RewardWorker")[0].kill()  # the first batch is lost with it
            return await asyncio.gather(*map(pool.score, calls))

    with patch.object(SyncWorkers, "call_each", autospec=True, side_effect=SyncWorkers.call_each) as sent:
        scores = [results[0].scores for results in asyncio.run(run())]
    assert all(isinstance(score, Failure) for score in scores.pop(27))
    assert scores == [[1, 1 - n / 100] for n in range(40) if n != 27]
    most = [max(len(each.args[2]) for each in sent.call_args_list if each.args[1] == index) for index in (0, 1)]
    assert most == [16, 1]
