"""The pool by itself: how it grows and shrinks, what it leaves behind, and what a reward can do with an instance."""

import asyncio
import os
from contextlib import asynccontextmanager, closing

import psutil
import pytest

from actors.environments.calls import Call, EpisodeLostError, Sources
from actors.environments.config import EnvironmentPoolConfig
from actors.environments.instances import InstanceLimit
from actors.environments.pool import EnvironmentPool
from actors.runtime.placement import Placement
from actors.scoring.loading import load, temporary_imports
from actors.scoring.usage import own_memory
from tests.commands import is_alive
from tests.pools import until

pytestmark = pytest.mark.usefixtures("local_ray")

CODE = """
import asyncio, enum, os, pathlib, random, subprocess, threading, time

def meet(folder, count):
    pathlib.Path(folder, str(os.getpid())).touch()
    while len(os.listdir(folder)) < count:
        time.sleep(0.05)

arrived = []
async def meet_async(count):
    arrived.append(1)
    while len(arrived) < count:
        await asyncio.sleep(0.01)

def hang_in_a_child(file):
    child = subprocess.Popen(["sleep", "600"])
    pathlib.Path(file).write_text(str(child.pid))
    child.wait()

def swell():
    kept = bytearray(os.urandom(1000)) * 300_000
    time.sleep(600)

def draw():
    return random.random()

class Phase(enum.Enum):
    OVER = 1

class Client:
    def __init__(self):
        self.lock, self.history = threading.Lock(), [1, 2]

class Room:
    def __init__(self):
        self.client, self.phase, self.number = Client(), Phase.OVER, random.random()
        self.opened = pathlib.Path(__file__).with_name(f"open-{os.getpid()}-{id(self)}")
        self.opened.touch()

    def reset(self, **row):
        self.ballast = os.urandom(100_000)

    def total(self, more=0):
        return sum(self.client.history) + more

    async def later(self):
        return "later"

    async def close(self):
        self.opened.unlink()
"""


@pytest.fixture
def code(tmp_path):
    (tmp_path / "world.py").write_text(CODE)
    (tmp_path / "met").mkdir()
    return tmp_path / "world.py"


@asynccontextmanager
async def running(code, tools=(), environments=(), **options):
    config = EnvironmentPoolConfig(**{"min_workers": 1} | options)
    sources = Sources([f"{code}:{name}" for name in tools], dict.fromkeys(environments, f"{code}:Room"))
    with closing(EnvironmentPool(sources, [], Placement(config.size, 0.01), config)) as pool:
        await pool.started()
        yield pool


async def episode(pool, *calls, name=None):
    lease = await pool.lease(name, alone=False)
    try:
        return [await (await lease.start(call)) for call in calls]
    finally:
        lease.release(reusable=True)


def test_it_grows_until_plain_calls_run_side_by_side_and_then_shrinks(code):
    async def run():
        async with running(code, ["meet", "draw"], idle_timeout_s=1) as pool:
            meeting = Call("tool", "meet", {"folder": str(code.with_name("met")), "count": 4})
            met = await asyncio.gather(*(episode(pool, meeting, Call("tool", "draw", seed=7)) for _ in range(4)))
            assert [outcome.error for outcome, _ in met] == [None] * 4
            assert len({drawn.value for _, drawn in met}) == 1  # whichever worker it got
            await until(lambda: len(pool.workers) == 1)

    asyncio.run(run())


def test_async_calls_share_a_worker(code):
    async def run():
        async with running(code, ["meet_async"], max_workers=1) as pool:
            return await asyncio.gather(*(episode(pool, Call("tool", "meet_async", {"count": 50})) for _ in range(50)))

    assert [outcome.error for (outcome,) in asyncio.run(run())] == [None] * 50


def test_a_lost_worker_takes_its_subprocesses_with_it_and_memory_has_a_limit(code, tmp_path):
    async def run():
        async with running(code, ["hang_in_a_child", "swell"], timeout_s=5, max_memory_gb=0.2) as pool:
            with pytest.raises(EpisodeLostError, match=r"environment_pool\.max_memory_gb"):
                await episode(pool, Call("tool", "swell"))
            with pytest.raises(EpisodeLostError, match=r"environment_pool\.timeout_s"):
                await episode(pool, Call("tool", "hang_in_a_child", {"file": str(tmp_path / "pid")}))
            pid = int((tmp_path / "pid").read_text())
            await until(lambda: not psutil.pid_exists(pid) or not is_alive(psutil.Process(pid)), limit_s=30)

    asyncio.run(run())


def test_after_1000_episodes_there_are_no_more_instances_processes_or_memory(code):
    async def run():
        async with running(code, environments=[None], min_workers=2, max_workers=2) as pool:
            figures = []
            for _ in range(50):
                await asyncio.gather(*(episode(pool, Call("reset"), Call("tool", "later")) for _ in range(20)))
                pids = [worker.process.pid for worker in pool.workers]
                figures.append((pids, sum(own_memory(psutil.Process(pid)) for pid in pids)))
            assert figures[-1][0] == figures[0][0]
            assert figures[-1][1] - figures[4][1] < 20e6  # each episode allocates a tenth of a megabyte
            assert 20 <= len(list(code.parent.glob("open-*"))) <= 40
        assert not list(code.parent.glob("open-*"))

    asyncio.run(run())


def test_the_limit_counts_the_idle_instances_of_other_environments(code):
    async def run():
        async with running(code, environments=["a", "b"], min_workers=2, max_instances=3) as pool:
            for name in "aabab":
                await asyncio.gather(*(episode(pool, Call("reset"), name=name) for _ in range(3)))
                assert 1 <= len(list(code.parent.glob("open-*"))) <= 3

    asyncio.run(run())


def test_a_reward_reads_and_calls_an_instance_where_it_lives(code):
    async def run():
        async with running(code, environments=[None]) as pool:
            lease = await pool.lease(None, alone=False)
            room = lease.environment()
            with temporary_imports([]):
                assert isinstance(room, load(f"{code}:Room"))
                assert not isinstance(room, load(f"{code}:Client"))
                assert room.phase is load(f"{code}:Phase").OVER
            assert (room.client.history, room.total(more=1), await room.later()) == ([1, 2], 4, "later")
            room.client.history = [5]
            assert room.total() == 5
            assert getattr(room, "missing", "absent") == "absent"

            os.kill(pool.workers[0].process.pid, 9)
            with pytest.raises(EpisodeLostError):
                await lease.check(pings=True)

    asyncio.run(run())


def test_episodes_are_admitted_in_order_and_a_cancelled_one_takes_nothing():
    async def run():
        limit = InstanceLimit(4)
        await limit.take(3)
        large, small = asyncio.create_task(limit.take(4)), asyncio.create_task(limit.take(1))
        await asyncio.sleep(0.01)
        assert not small.done()
        large.cancel()
        await small
        limit.give_back(4)
        await asyncio.wait_for(limit.take(4), 1)

    asyncio.run(run())
