"""Calls that raise, hang or crash, in a real pool."""

import asyncio
from contextlib import suppress

import psutil
import pytest

from actors.errors import RunError
from actors.scoring.calls import Failure
from tests.pools import scores, shared_pool, until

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
        time.sleep(0.3)
    return [len(text) for text in completions]

def heavy_modules(completions):
    return [sum(name in sys.modules for name in ("torch", "transformers", "trl"))] * len(completions)
"""


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    file = tmp_path_factory.mktemp("rewards") / "mine.py"
    file.write_text(REWARDS)
    return file


@pytest.fixture(scope="module")
def run(local_ray, file):
    rewards = [{"fn": f"{file}:obey", "timeout_s": 1.5}, {"fn": f"{file}:heavy_modules"}, {"fn": "correctness"}]
    with shared_pool([*rewards, {"fn": lambda completions: [1.0], "name": "short"}], max_workers=1) as run:
        yield run


@pytest.fixture
def score(run, file):
    """Scores groups with the pool's rewards of these names."""
    file.with_name("calls").unlink(missing_ok=True)
    return lambda names, *groups, **keys: run([{"fn": n, **keys} for n in names], lambda pool: scores(pool, *groups))


def calls(file):
    """The process id and the number of completions of each call."""
    return [tuple(map(int, line.split())) for line in file.with_name("calls").read_text().splitlines()]


def is_running(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def test_workers_import_neither_torch_nor_trl(score):
    assert score(["correctness", "heavy_modules"], ["1", "2"]) == [[[1, 0], [0, 0]]]


@pytest.mark.parametrize(("fault", "cause"), [("raise", "asked to"), ("hang", "timeout_s"), ("crash", "died")])
def test_only_the_completion_at_fault_fails(score, file, caplog, fault, cause):
    (faulty, other), (healthy, _) = score(["obey", "correctness"], ["a", fault, "1"], ["ab", "abc"])
    assert (faulty[0], faulty[2], other, healthy) == (1, 1, [0, 0, 1], [2, 3])
    assert cause in faulty[1].cause
    assert "'obey' failed on completion 2 for line 0" in caplog.text
    if fault == "hang":  # the hung worker and its children are ended
        pids = [calls(file)[0][0], int(file.with_name("child").read_text())]
        asyncio.run(until(lambda: not any(map(is_running, pids)), limit_s=30))


def test_a_call_lost_with_its_worker_is_retried_whole(score, file):
    assert score(["obey"], ["a", "crash once"]) == [[[1, 10]]]
    assert [size for _, size in calls(file)] == [2, 2]


def test_a_reward_that_compares_within_the_group_fails_whole(score, file):
    [[failed]] = score(["obey"], ["a", "raise"], groupwise=True)
    assert all(isinstance(each, Failure) for each in failed)
    assert len(calls(file)) == 1


def test_queueing_does_not_count_towards_the_deadline(score):
    assert score(["obey"], *[["slow"]] * 6) == [[[4]]] * 6


def test_a_result_of_the_wrong_length_is_an_error(score):
    with pytest.raises(RunError, match=r"^reward 'short' returned 1 values for 2 completions"):
        score(["short"], ["a", "b"])
