"""Who waits for whom in a transfer. The generators are stand-ins, so that one can hang or die."""

import asyncio
from types import SimpleNamespace

import pytest

from actors.types import PolicyVersion
from actors.weights.sync import WeightSync
from actors.weights.transfer import GeneratorLostError

SHARDS = ["first", "second"]


class StandIn:
    def __init__(self, fault=None):
        self.fault, self.calls, self.unfrozen = fault, [], asyncio.Event()

    async def call(self, method, policy, *shard):
        if self.fault == "frozen":
            await self.unfrozen.wait()
        if self.fault:
            raise GeneratorLostError
        self.calls.append((method, policy.version, *shard))


async def send_weights(sender):
    for shard in SHARDS:
        yield shard


async def no_wait():
    pass


def syncing(tasks, generators, served, waits_for_copies):
    router = SimpleNamespace(receivers=lambda _: generators, switch_to=served.append, until_updatable=no_wait)
    learners = SimpleNamespace(send_weights=send_weights)
    return tasks.create_task(WeightSync(learners, router, PolicyVersion("run", 1, 0), tasks, waits_for_copies).sync(3))


@pytest.mark.parametrize("waits_for_copies", [True, False])
def test_a_frozen_generator_delays_no_other_and_delays_the_learners_only_at_staleness_0(waits_for_copies):
    async def run():
        frozen, sound, served = StandIn("frozen"), StandIn(), []
        async with asyncio.TaskGroup() as tasks:
            sync = syncing(tasks, [frozen, sound], served, waits_for_copies)
            for _ in range(100):
                await asyncio.sleep(0)
            assert sync.done() != waits_for_copies
            assert sound.calls == [("receive_file", 3, shard) for shard in SHARDS]
            frozen.unfrozen.set()  # its watchdog has ended it
        assert [transfer.policy.version for transfer in served] == [3]

    asyncio.run(run())


def test_every_generator_loads_all_shards_once_even_if_it_started_after_they_were_sent():
    async def run():
        early, replacement, served = StandIn(), StandIn(), []
        async with asyncio.TaskGroup() as tasks:
            await syncing(tasks, [StandIn("dead"), early], served, waits_for_copies=False)
            await asyncio.gather(*(served[0].catch_up(generator) for generator in [early, replacement] * 2))
        return early.calls, replacement.calls

    expected = [*(("receive_file", 3, shard) for shard in SHARDS), ("load_files", 3)]
    assert asyncio.run(run()) == (expected, expected)
