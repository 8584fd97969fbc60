"""The pool's workers: their number, their sharing and their replacement."""

import asyncio
import os
import re
import time

import psutil
import pytest
import ray

from actors.scoring.calls import Failure
from actors.scoring.scaling import Backlog, CallStats, cpus_each
from tests.commands import titled
from tests.judges import by_length, error, scripted_server
from tests.pools import running_pool, score, scores, until

pytestmark = [pytest.mark.usefixtures("local_ray"), pytest.mark.slow]


def workers():
    return titled(psutil.Process(), "ray::RewardWorker")


def test_the_pool_grows_to_16_waiting_workers_on_two_cpus_and_shrinks_when_idle(tmp_path):
    def waits(completions):
        while not (tmp_path / "go").exists():
            time.sleep(0.2)
        return [os.getpid()]

    async def run():
        async with running_pool([{"fn": waits}], idle_timeout_s=1) as pool:
            scoring = asyncio.create_task(scores(pool, *[["a"]] * 40))
            await until(lambda: pool.size == 16)
            reserved = ray.cluster_resources()["CPU"] - ray.available_resources().get("CPU", 0)
            (tmp_path / "go").touch()
            pids = {pid for [[pid]] in await scoring}
            await until(lambda: pool.size == 1 == len(workers()))
            return len(pids), reserved

    count, reserved = asyncio.run(run())
    assert count == 16
    assert reserved <= 2


def test_workers_that_compute_reserve_whole_cpus_and_the_rest_are_asked_of_the_autoscaler(tmp_path):
    def computes(completions):
        while not (tmp_path / "go").exists():
            pass
        return [1]

    def demand():
        from ray.autoscaler.v2.sdk import get_cluster_status

        status = get_cluster_status(ray.get_runtime_context().gcs_address)
        counts = [c for d in status.resource_demands.ray_task_actor_demand for c in d.bundles_by_count]
        return sum(count.count for count in counts if count.bundle == {"CPU": 1})

    async def run():
        cpus = int(ray.cluster_resources()["CPU"])
        async with running_pool([{"fn": computes}], max_workers=cpus + 3, idle_timeout_s=1) as pool:
            scoring = asyncio.create_task(scores(pool, *[["a"]] * (4 * cpus + 8)))
            await until(lambda: pool.size == cpus and demand() == 3)
            (tmp_path / "go").touch()
            await scoring
            await until(lambda: demand() == 0)

    asyncio.run(run())


def test_a_backlog_is_worth_a_worker_for_each_second_of_it():
    def stats(seconds, computing=0):
        made = CallStats()
        made.seconds.append(seconds)
        made.computing.extend([True] * computing + [False] * (10 - computing))
        return made

    assert Backlog(stats(0.001), [0.0], 500, 0.3).workers == 1
    assert Backlog(stats(0.001), [50.0, 0.0], 500, 0.3).workers == 2  # one call hangs
    assert Backlog(stats(0.001), [], 1, 2.0).workers == 1  # behind another reward
    assert Backlog(stats(0.5), [0.1], 10, 0.1).workers == 6
    assert Backlog(CallStats(), [30.0], 10, 30.0).workers == 11
    assert [cpus_each([Backlog(stats(1, busy), [0], 5, 0)]) for busy in (0, 1, 3, 6, 10)] == [0.05, 0.05, 0.25, 0.5, 1]


def test_a_fast_reward_does_not_queue_behind_a_slow_one():
    def slow(completions):
        time.sleep(0.2)
        return [time.time()]

    ends = score([{"fn": slow}, {"fn": lambda completions: [time.time()]}], *[["a"]] * 8, max_workers=1)
    slow_ends, fast_ends = (sorted(each[index][0] for each in ends) for index in (0, 1))
    assert fast_ends[-1] < slow_ends[1]


def test_a_worker_that_passes_its_memory_cap_is_replaced():
    def greedy(completions):
        if "much" in completions:
            _held = b"x" * 300_000_000
            time.sleep(60)
        return [len(text) for text in completions]

    [faulty], [healthy] = score([{"fn": greedy}], ["a", "much"], ["bb"], max_workers=1, max_memory_gb=0.1)
    assert (faulty[0], healthy) == (1, [2])
    assert "max_memory_gb (0.1 GB)" in faulty[1].cause


def test_workers_that_died_while_idle_fail_no_completion():
    async def run():
        async with running_pool([{"fn": lambda: [os.getpid()]}], min_workers=3, max_workers=3) as pool:
            await until(lambda: pool.size == 3)
            for pid in {pid for [[pid]] in await scores(pool, *[["a"]] * 3)}:
                psutil.Process(int(pid)).kill()
            return await scores(pool, ["a"])

    [[[pid]]] = asyncio.run(run())
    assert not isinstance(pid, Failure)


@pytest.mark.long
def test_after_50_timeouts_the_processes_and_their_memory_are_as_before():
    def hangs(completions):
        return [re.match("(a+)+$", text) is None for text in completions]

    def footprint():
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        alive = [process for process in family if process.status() != psutil.STATUS_ZOMBIE]
        return len(alive), sum(process.memory_full_info().uss for process in alive)

    async def run():
        async with running_pool([{"fn": hangs, "timeout_s": 0.3}], min_workers=2, max_workers=2) as pool:
            footprints = []
            for count in (4, 50):
                *hung, fine = await scores(pool, *[["a" * 100_000 + "b"]] * count, ["b"])
                assert ([type(each) for [[each]] in hung], fine) == ([Failure] * count, [[1]])
                await until(lambda: pool.size == 2 == len(workers()))
                footprints.append(footprint())
            return footprints

    (processes_before, memory_before), (processes, memory) = asyncio.run(run())
    assert processes <= processes_before
    assert memory < 1.1 * memory_before


def test_a_judges_limits_hold_for_the_whole_pool_and_waiting_for_them_is_no_timeout(tmp_path):
    secrets = {"SET_AFTER_RAY_STARTED": "the-judges-key"}
    refusals = [error(429, Retry_After=0.6), error(429, Retry_After=0.6)]
    with scripted_server(lambda seen: refusals.pop() if refusals else by_length(seen), delay_s=0.1) as server:
        args = {"model": "m", "base_url": server.url, "api_key_env": "SET_AFTER_RAY_STARTED", "max_in_flight": 2}
        rewards = [
            {"fn": "judge", "timeout_s": 1, "args": args | {"rubric": "Good?"}},
            {"fn": "adaptive", "args": {"reward": "judge", "args": args | {"rubric": "Kind?"}}},
        ]
        scored = score(
            rewards, *[["x" * n, "same"] for n in range(1, 9)], folder=tmp_path, secrets=secrets, min_workers=2
        )
    assert scored == [[[n / 10, 0.4]] * 2 for n in range(1, 9)]
    assert (server.most_in_flight, len(server.requests)) == (2, 2 * 9 + 2)
    assert {seen.authorization for seen in server.requests} == {"Bearer the-judges-key"}
