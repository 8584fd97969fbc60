import asyncio
import sys
from contextlib import closing

import psutil
import pytest

from actors.errors import RunError
from actors.runtime.placement import Placement
from actors.scoring.calls import Failure, RewardRequest
from actors.scoring.config import RewardConfig, with_names
from actors.scoring.pool import RewardPool

pytestmark = pytest.mark.usefixtures("local_ray")

REWARDS = """
import os, pathlib, re, subprocess, sys, time
HERE = pathlib.Path(__file__).parent

def obey(completions):
    with open(HERE / "calls", "a") as file:
        print(os.getpid(), len(completions), file=file)
    if "raise" in completions:
        raise ValueError("asked to")
    if "hang" in completions:
        (HERE / "child").write_text(str(subprocess.Popen(["sleep", "60"]).pid))
        re.match("(a+)+$", "a" * 64 + "b")  # a loop inside C
    if "crash" in completions:
        os._exit(1)
    if "crash once" in completions and not (HERE / "crashed").exists():
        (HERE / "crashed").touch()
        os._exit(1)
    if "slow" in completions:
        time.sleep(0.5)
    return [len(text) for text in completions]

def heavy_modules(completions):
    return [sum(name in sys.modules for name in ("torch", "transformers", "trl"))] * len(completions)
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "mine.py").write_text(REWARDS)
    return tmp_path / "mine.py"


def score(rewards, *groups, workers=2):
    async def run():
        configs = with_names([RewardConfig(**reward) for reward in rewards])
        with closing(RewardPool(configs, sys.path, Placement(workers, 0.1))) as pool:
            calls = [
                RewardRequest(f"line {n}", "", {"answer": "1"}, texts, [[0]] * len(texts))
                for n, texts in enumerate(groups)
            ]
            return await asyncio.gather(*map(pool.score, calls))

    return [[result.scores for result in results] for results in asyncio.run(run())]


def calls(file):
    """The process id and the number of completions of each call."""
    return [tuple(map(int, line.split())) for line in file.with_name("calls").read_text().splitlines()]


def test_workers_load_no_torch(file):
    rewards = [{"fn": "correctness"}, {"fn": f"{file}:heavy_modules"}]
    assert score(rewards, ["1", "2"], workers=1) == [[[1, 0], [0, 0]]]


@pytest.mark.parametrize(("fault", "cause"), [("raise", "asked to"), ("hang", "timeout_s"), ("crash", "died")])
def test_only_the_completion_at_fault_fails(file, caplog, fault, cause):
    rewards = [{"fn": f"{file}:obey", "timeout_s": 2}, {"fn": "correctness"}]
    (faulty, other), (healthy, _) = score(rewards, ["a", fault, "1"], ["ab", "abc"])
    assert (faulty[0], faulty[2], other, healthy) == (1, 1, [0, 0, 1], [2, 3])
    assert cause in faulty[1].cause
    assert "'obey' failed on completion 2 for line 0" in caplog.text


def test_a_hung_worker_and_its_children_are_ended(file):
    score([{"fn": f"{file}:obey", "timeout_s": 1}], ["hang"])
    pids = [calls(file)[0][0], int(file.with_name("child").read_text())]
    _, alive = psutil.wait_procs([psutil.Process(pid) for pid in pids if psutil.pid_exists(pid)], timeout=10)
    assert not [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]


def test_a_call_lost_with_its_worker_is_retried_whole(file):
    assert score([{"fn": f"{file}:obey"}], ["a", "crash once"]) == [[[1, 10]]]
    assert [size for _, size in calls(file)] == [2, 2]


def test_a_reward_that_compares_within_the_group_fails_whole(file):
    [[scores]] = score([{"fn": f"{file}:obey", "groupwise": True}], ["a", "raise"])
    assert all(isinstance(each, Failure) for each in scores)
    assert len(calls(file)) == 1


def test_queueing_does_not_count_towards_the_deadline(file):
    assert score([{"fn": f"{file}:obey", "timeout_s": 2}], *[["slow"]] * 6, workers=1) == [[[4]]] * 6


def test_a_result_of_the_wrong_length_is_an_error():
    with pytest.raises(RunError, match=r"^reward 'short' returned 1 values for 2 completions"):
        score([{"fn": lambda completions: [1.0], "name": "short"}], ["a", "b"])
