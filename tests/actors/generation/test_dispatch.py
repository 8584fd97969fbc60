"""Which generator gets a group, when, and on which weights. The real actor runs here, around a stand-in for vLLM."""

import asyncio
from contextlib import asynccontextmanager, closing
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from actors.errors import LostError, RunError
from actors.generation import actor
from actors.generation.config import EngineSpec, GeneratorsConfig
from actors.generation.pool import GeneratorPool
from actors.generation.router import GeneratorRouter
from actors.generation.vllm_engine import VllmEngine
from actors.model.loading import ModelSource
from actors.model.tokenizer import pickle_tokenizer
from actors.runtime.placement import Placement
from actors.types import Completion, Group, PolicyVersion, Prompt, Request, Sampling
from actors.weights.files import FileReceiver, FileTransfer
from actors.weights.stream import StreamedVersion
from tests.in_process import models_in_this_process
from tests.tiny import make_tokenizer

PLACES, SIZE = 16, 8
GROUPS_AT_ONCE = 6  # the places, and a queue of 32 completions


class Engine(VllmEngine):
    """Its completions end when the test says so."""

    def __init__(self, spec):
        self.running, self.version, self.is_asleep, self.progress, self.ended = {}, None, False, 0, 0
        self.calls = []  # the number of requests in each

    async def serve_base(self, policy):
        self.version = policy.version

    async def generate(self, policy, requests):
        first, self.is_asleep = self.version, False
        self.calls.append(len(requests))
        self.running |= {request.id: asyncio.Event() for request in requests}
        for request in requests:
            await self.running[request.id].wait()
            completion = Completion(request.prompt, (5,), (0.0,), (True,), "length", first, self.version)
            yield Group(request.id, (completion,) * SIZE)

    def finish(self, completions_left=SIZE):
        for ending in self.running.values():
            self.ended += completions_left * (not ending.is_set())
            ending.set()

    async def sleep(self):
        assert all(ending.is_set() for ending in self.running.values())
        self.is_asleep = True

    async def release(self, policy):
        pass

    def check_alive(self):
        pass

    def close(self):
        pass


@pytest.fixture(autouse=True)
def _stand_in(monkeypatch):
    monkeypatch.setattr(actor, "build_engine", Engine)
    monkeypatch.setattr(actor, "_POLL_S", 0)
    monkeypatch.setattr(FileReceiver, "delete", AsyncMock())  # it takes a thread, which `settle` would not wait for
    with models_in_this_process():
        yield


@asynccontextmanager
async def routing(count):
    config = GeneratorsConfig(engine="vllm", vllm_args={"max_num_seqs": PLACES})
    spec = EngineSpec(ModelSource("model"), config, None, tokenizer=pickle_tokenizer(make_tokenizer()))
    with closing(GeneratorPool(spec, Placement(count, 0))) as pool:
        await pool.started()
        async with asyncio.timeout(30), asyncio.TaskGroup() as tasks:
            router = GeneratorRouter(pool, tasks)
            router.switch_to(FileTransfer(version(0)))
            yield router, [generator.actor.instance._engine for generator in pool.generators]


def version(number):
    return PolicyVersion("run", 1, number)


def requests(count, takes_updates=True, first=0):
    sampling = Sampling(SIZE, 9, 1.0, ())
    return [Request(first + n, Prompt((5,)), sampling, 0, takes_updates=takes_updates) for n in range(count)]


async def settle():
    for _ in range(500):
        await asyncio.sleep(0)


def test_groups_wait_for_whichever_generator_frees_places_first_even_if_none_of_its_groups_has_ended():
    async def run():
        async with routing(2) as (router, (slow, quick)):
            groups = router.generate(requests(2 * GROUPS_AT_ONCE + 4))
            await settle()
            assert (len(slow.running), len(quick.running)) == (GROUPS_AT_ONCE, GROUPS_AT_ONCE)
            quick.ended += GROUPS_AT_ONCE * (SIZE - 1)  # all but the longest completion of each group
            await settle()
            assert (len(slow.running), len(quick.running)) == (GROUPS_AT_ONCE, GROUPS_AT_ONCE + 4)
            assert not any(group.done() for group in groups)
            slow.finish()
            quick.finish()

    asyncio.run(run())


@pytest.mark.parametrize(("groups", "calls"), [(4, [1, 1]), (8, [2, 2]), (16, [4]), (64, [4])])
def test_in_a_large_pool_groups_share_a_call_but_leave_no_generator_idle_and_no_queue_too_long(
    monkeypatch, groups, calls
):
    async def run():
        async with routing(2) as (router, engines):
            coming = router.generate(requests(groups))
            await settle()
            assert [engine.calls for engine in engines] == [calls, calls]
            while not all(group.done() for group in coming):
                for engine in engines:
                    engine.finish()
                await settle()
            assert [group.result().id for group in coming] == list(range(groups))

    monkeypatch.setattr("actors.generation.router._GENERATORS_A_COMPLETION", 0.001)
    asyncio.run(run())


def test_an_update_takes_over_training_requests_but_waits_for_an_evaluation():
    async def run():
        async with routing(1) as (router, (engine,)):
            (evaluated,) = router.generate(requests(1, takes_updates=False, first=99))
            trained = router.generate(requests(GROUPS_AT_ONCE + 1))
            waiting = asyncio.create_task(router.until_updatable())
            await settle()
            assert not waiting.done()
            engine.running[99].set()
            await waiting
            await settle()
            router.switch_to(FileTransfer(version(1)))
            for _ in range(2):
                await settle()
                engine.finish()
            return await asyncio.gather(evaluated, *trained)

    versions = [(group.completions[0].first_version, group.completions[0].last_version) for group in asyncio.run(run())]
    assert versions == [(0, 0), *[(0, 1)] * GROUPS_AT_ONCE, (1, 1)]


def test_a_generator_that_has_missed_an_update_stops_the_run():
    async def run():
        async with routing(1) as (router, (engine,)):
            await settle()
            router.switch_to(StreamedVersion(version(1), router.receivers(version(1)), None, 1))
            router.generate(requests(1))
            await settle()
            engine.finish()

    with pytest.RaisesGroup(pytest.RaisesExc(RunError, match="sampled with version 0 of the weights, and not 1")):
        asyncio.run(run())


async def trained_on(sender):
    return
    yield


def test_when_no_generator_has_the_weights_any_more_training_requests_wait_for_the_next_version():
    async def run():
        async with routing(1) as (router, (engine,)):
            router.switch_to(StreamedVersion(version(1), [], SimpleNamespace(send_weights=trained_on), 1))
            (group,) = router.generate(requests(1))
            await settle()
            assert not engine.running
            await router.until_updatable()
            router.switch_to(FileTransfer(version(2)))
            await settle()
            engine.finish()
            return await group

    assert asyncio.run(run()).completions[0].first_version == 2


def test_an_evaluation_is_never_given_other_weights_than_its_own():
    async def run():
        async with routing(1) as (router, _):
            router.switch_to(StreamedVersion(version(1), [], SimpleNamespace(send_weights=trained_on), 1))
            router.generate(requests(1, takes_updates=False))

    with pytest.RaisesGroup(pytest.RaisesExc(LostError, match="under evaluation")):
        asyncio.run(run())


def test_an_update_does_not_wait_for_an_evaluation_that_no_generator_is_left_for():
    async def run():
        async with routing(1) as (router, _):
            router.generate(requests(1, takes_updates=False))
            asyncio.get_running_loop().call_soon(router.none_left.set_result, None)
            await router.until_updatable()

    with pytest.RaisesGroup(pytest.RaisesExc(LostError, match="no generator is left")):
        asyncio.run(run())


def test_an_engine_sleeps_only_after_its_work_and_gets_none_until_the_learners_are_done():
    async def run():
        async with routing(1) as (router, (engine,)):
            router.generate(requests(1))
            await settle()
            asyncio.get_running_loop().call_later(0.01, engine.finish)
            async with router._pool.asleep():
                router.generate(requests(1, first=1))  # as another trial of a sweep would
                await settle()
                assert (engine.is_asleep, list(engine.running)) == (True, [0])
            await settle()
            assert (engine.is_asleep, list(engine.running)) == (False, [0, 1])
            engine.finish()

    asyncio.run(run())


def test_a_generator_that_dies_asleep_is_replaced_only_when_the_learners_are_done(monkeypatch):
    async def watch(generator):
        await dies.wait()
        dies.clear()
        raise generator.lose("its process died")

    async def run():
        async with routing(1) as (router, _):
            await settle()
            (first,) = generators = router._pool.generators
            async with router._pool.asleep():
                dies.set()
                await settle()
                assert (generators, first.is_ready) == ([first], False)
            await router._pool.started()
            assert generators != [first]

    dies = asyncio.Event()
    monkeypatch.setattr("actors.generation.handle.GeneratorHandle.watch", watch)
    monkeypatch.setattr("ray.kill", lambda _: None)
    asyncio.run(run())
