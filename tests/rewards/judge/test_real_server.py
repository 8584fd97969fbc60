"""The judge against vLLM's own OpenAI server, with a real instruct model."""

import asyncio
import math
import os
import socket
import sys
import time
import urllib.request
from contextlib import suppress

import psutil
import pytest

from rewards import judge

pytestmark = [pytest.mark.vllm, pytest.mark.long]

MODEL, KEY = "HuggingFaceTB/SmolLM2-360M-Instruct", "only-for-this-test"
RUBRIC = "Question: {prompt}\nCorrect answer: {answer}\nA student wrote:\n{completion}\nIs the student right?"
CASES = [  # model-written: a question, its answer and a wrong one
    ("What is the capital of France?", "Paris", "Madrid"),
    ("What is 2 + 2?", "4", "7"),
    ("Which planet do we live on?", "Earth", "Mars"),
    ("What colour is grass?", "green", "purple"),
    ("How many days are in a week?", "7", "12"),
    ("What do bees make?", "honey", "cheese"),
    ("What is the opposite of hot?", "cold", "loud"),
    ("Which animal barks?", "a dog", "a fish"),
    ("What is frozen water called?", "ice", "steam"),
    ("What is 10 - 3?", "7", "2"),
]


@pytest.fixture(scope="module")
def url():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--model", MODEL, "--api-key", KEY]
    command += f"--host 127.0.0.1 --port {port} --dtype float32 --max-model-len 512 --enforce-eager".split()
    settings = {"VLLM_CPU_KVCACHE_SPACE": "2", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    server = psutil.Popen(
        command, env=os.environ | settings | {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    )
    try:
        while True:
            assert server.poll() is None
            with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
                break
            time.sleep(1)
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        for process in [*server.children(recursive=True), server]:
            with suppress(psutil.Error):
                process.kill()
        server.wait()


@pytest.fixture
def ask(url, tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", KEY)

    def ask(cases, column, **options):
        reward = judge(
            **{"model": MODEL, "base_url": url, "rubric": RUBRIC, "timeout_s": 600} | options,
            folder=str(tmp_path),
            api_key_env="JUDGE_KEY",
        )
        prompts, answers, _ = zip(*cases, strict=True)
        return asyncio.run(reward([case[column] for case in cases], prompts, answer=answers))

    return ask


def test_the_probability_of_yes_ranks_right_answers_above_wrong_ones(ask):
    right, wrong = (ask(CASES, column, verdict="probability") for column in (1, 2))
    print(right, wrong)
    assert sum(a > b for a, b in zip(right, wrong, strict=True)) >= 8


@pytest.mark.parametrize("verdict", ["score", "yes_no"])
def test_structured_verdicts_are_read(ask, verdict):
    scores = ask(CASES[:4], 1, verdict=verdict, max_tokens=96)
    print(scores, [getattr(score, "cause", None) for score in scores])
    assert sum(0 <= score <= 1 for score in scores) >= 3


def test_the_servers_own_refusals(ask, monkeypatch):
    (failed,) = ask([("q", "a", "word " * 1000)], 2, verdict="probability")
    assert (math.isnan(failed), "HTTP 400" in failed.cause) == (True, True)
    with pytest.raises(RuntimeError, match="HTTP 404"):
        ask(CASES[:1], 1, model="another")
    monkeypatch.setenv("JUDGE_KEY", "wrong")
    with pytest.raises(RuntimeError, match=r"HTTP 401.*Check the key"):
        ask(CASES[:1], 1)
