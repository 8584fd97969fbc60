"""A script's own rewards run in its process, on the whole batch."""

import asyncio
import functools
import logging
import multiprocessing
import os
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace

import pytest
from peft import LoraConfig
from transformers import TrainerCallback

from actors.errors import RunError
from actors.runtime.placement import Placement
from actors.scoring.built_ins import as_scored
from actors.scoring.calls import Failure, RewardRequest
from actors.scoring.config import RewardPoolConfig
from actors.scoring.loading import InScript
from actors.scoring.pool import RewardPool
from actors.scoring.script_calls import parts_for
from pipeline import GRPOConfig, GRPOTrainer
from pipeline.driver.script_rewards import ScriptRewards
from pipeline.driver.supervisor import stop_requests
from pipeline.drop_in.to_config import ScriptInputs, warn_slow_rewards
from pipeline.drop_in.user_model import UserModel
from pipeline.events import DriverChannel
from rewards import adaptive, correctness, length
from tests.pools import configs
from tests.projects import read_lines

ROWS = [{"prompt": word, "size": len(word)} for word in ("a", "to", "one", "four")]


def score(functions, *groups, most=100):
    """By group and then by reward, through a real pool, link and driver. The groups are ready in reverse order."""
    rewards = configs([{"fn": InScript(f"own_{n}", function)} for n, function in enumerate(functions)])
    script = ScriptRewards(rewards)

    async def run():
        channel = DriverChannel(asyncio.get_running_loop())
        channel._messages = SimpleNamespace(put=script.score)
        pool = RewardPool(rewards, [], Placement(1, 0.1), RewardPoolConfig(), ask_script=channel.call_script_reward)
        parts = parts_for(rewards, len(groups), most)
        calls = [
            RewardRequest(f"line {n}", f"prompt {n}", {"number": n}, list(texts), [[0]] * len(texts), part=parts[n])
            for n, texts in enumerate(groups)
        ]
        scored = await asyncio.wait_for(asyncio.gather(*map(pool.score, reversed(calls))), 60)
        return [[result.scores for result in results] for results in reversed(scored)]

    return asyncio.run(run())


def config_with(model, rewards, *overrides):
    args = GRPOConfig(overrides=list(overrides))
    return ScriptInputs(args, [{"fn": fn} for fn in rewards], ROWS, None).config(
        UserModel(model, args, None, None).sections()
    )


def test_a_reward_gets_the_whole_batch_in_order_on_the_main_thread():
    calls, lock = [], threading.Lock()

    def positions(prompts, completions, number):
        with lock:
            calls.append((prompts, completions, number, threading.current_thread()))
        return list(range(len(completions)))

    assert score([positions], "ab", "cd") == [[[0, 1]], [[2, 3]]]
    assert calls == [(["prompt 0"] * 2 + ["prompt 1"] * 2, list("abcd"), [0, 0, 1, 1], threading.main_thread())]


def test_a_long_evaluation_is_cut_into_batches():
    assert score([lambda completions: [len(completions)] * len(completions)], *"abcde", most=2) == [
        [[size]] for size in (2, 2, 2, 2, 1)
    ]


def test_one_bad_completion_fails_alone_and_no_group_is_mixed_with_another():
    def majority(completions):
        numbers = [int(text) for text in completions]
        groups = [numbers[start : start + 4] for start in range(0, len(numbers), 4)]
        return [float(number == Counter(group).most_common(1)[0][0]) for group in groups for number in group]

    def size(completions):
        return [len(completions) + 0 * int(text) for text in completions]

    (votes, _), second, third = score([majority, size], "447x", "7714", "2333")
    assert isinstance(votes[3], Failure)
    assert votes[3].by_text
    assert votes[:3] == [1, 1, 0]
    assert [second, third] == [[[1, 1, 0, 0], [8] * 4], [[0, 1, 1, 1], [8] * 4]]


def test_a_reward_that_fails_on_everything_blames_no_text():
    failures = [each for (scores,) in score([lambda completions: 1 / 0], "ab", "cd") for each in scores]
    assert [(failure.by_text, "ZeroDivisionError" in failure.cause) for failure in failures] == [(False, True)] * 4


def test_async_rewards_run_side_by_side_on_one_lasting_loop():
    barrier = asyncio.Barrier(2)  # which is tied to the first loop that waits for it

    async def meets_the_other(completions):
        await barrier.wait()
        return [1.0] * len(completions)

    for _ in range(2):
        assert score([meets_the_other] * 2, "a", "b") == [[[1], [1]]] * 2


def test_an_async_result_of_the_wrong_length_is_an_error():
    async def short(completions):
        return [1.0]

    with pytest.raises(RunError, match="1 values for 4 completions"):
        score([short], "ab", "cd")


def test_a_reward_can_use_processes_and_terminate_them():
    def sleep(started):
        started.set()
        time.sleep(50)

    def forks(completions):
        started = multiprocessing.Event()
        (stuck := multiprocessing.Process(target=sleep, args=[started], daemon=True)).start()
        started.wait()
        stuck.terminate()
        stuck.join()
        with ProcessPoolExecutor(1) as pool:
            return [stuck.exitcode * size for size in pool.map(len, completions)]

    with stop_requests():
        assert score([forks], ["ab"]) == [[[-2 * signal.SIGTERM]]]


@pytest.mark.parametrize(
    ("overrides", "in_script"),
    [
        (["learners.count=1"], [True, True, False, False]),
        (["rewards.0.timeout_s=5"], [False, True, False, False]),
        (["reward_pool.max_workers=4"], [False] * 4),
    ],
)
def test_an_override_moves_rewards_to_the_pool_where_built_ins_always_are(tiny_model, overrides, in_script):
    rewards = [lambda: None, adaptive(lambda: None), correctness, functools.partial(length, max_tokens=3)]
    config = config_with(tiny_model, rewards, *overrides)
    assert [isinstance(as_scored(reward).fn, InScript) for reward in config.rewards] == in_script
    stored = config.plain()["rewards"]
    assert [stored[0]["fn"], stored[1]["args"]["reward"]] == ["<callable <lambda>>", "<function>"]


def test_the_pool_is_suggested_only_for_a_reward_that_holds_the_run_up(tiny_model, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("grpo"), "propagate", True)
    config = config_with(tiny_model, [min, max])
    config.rewards[0].fn.seconds, config.rewards[1].fn.seconds = 1, 60
    with caplog.at_level(logging.INFO, "grpo"):
        warn_slow_rewards(config, 100)
    (line,) = caplog.messages
    assert "'max' ran in this process for 60%" in line
    assert "rewards.1.timeout_s" in line


class Weighted:
    """It holds what cannot be pickled, as an API client does."""

    def __init__(self):
        self.client, self.weight, self.calls = threading.Lock(), 0, []

    def __call__(self, completions, size, prompts, trainer_state, **kwargs):
        assert size == list(map(len, prompts))
        self.calls.append((os.getpid(), len(completions), len(trainer_state.log_history)))
        return [self.weight + number % 2 for number in range(len(completions))]


@pytest.mark.slow
def test_a_callback_changes_a_reward_that_lives_in_the_script(tiny_model, tmp_path, in_process):
    weighted = Weighted()

    class Raise(TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            weighted.weight += 10

    async def process(completions):
        return [os.getpid()] * len(completions)

    def moved(completions):
        return [os.getpid()] * len(completions)

    (tmp_path / "best").mkdir()
    (tmp_path / "best/notes.txt").write_text("mine")
    args = GRPOConfig(tmp_path, max_steps=2, num_generations=4, max_completion_length=4, logging_steps=1)
    args.eval_strategy, args.eval_steps, args.load_best_model_at_end = "steps", 2, True
    args.metric_for_best_model, args.overrides = "reward", ["rewards.2.timeout_s=30"]
    held_out, lora = [{"prompt": "seven", "size": 5}], LoraConfig(r=2)
    trainer = GRPOTrainer(tiny_model, [weighted, process, moved], args, ROWS, held_out, peft_config=lora)
    trainer.add_callback(Raise())
    trainer.train()

    first, second, *_ = lines = read_lines(tmp_path / "metrics.jsonl")
    assert [first["rewards/Weighted"], second["rewards/Weighted"]] == [10.5, 20.5]
    assert lines[-1]["eval/rewards/Weighted"] == 20.5
    assert first["rewards/process"] == os.getpid() != first["rewards/moved"]
    assert weighted.calls == [(os.getpid(), 8, 0), (os.getpid(), 8, 1), (os.getpid(), 4, 2)]
    assert trainer.state.best_model_checkpoint == str(tmp_path / "checkpoints/checkpoint-2")
    assert [path.name for path in (tmp_path / "best").iterdir()] == ["notes.txt"]

    weighted.weight = 7
    assert trainer.evaluate()["eval_rewards/Weighted"] == 7.5
