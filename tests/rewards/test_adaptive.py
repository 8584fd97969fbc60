import asyncio
import math

import pytest
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st
from trl import GRPOConfig, GRPOTrainer

from rewards import adaptive, correctness, judge
from tests.judges import scripted_server

RIGHT, WRONG = ({"completions": [text] * 2, "answer": ["4"] * 2} for text in ("4", "5"))


def test_the_weight_rises_while_success_is_low_and_falls_while_it_is_high():
    reward = adaptive(correctness, rate=0.2)
    for _ in range(3):
        assert reward(**WRONG) == [0, 0]
    assert [reward(**RIGHT)[0] for _ in range(3)] == pytest.approx([math.exp(0.3), math.exp(0.2), math.exp(0.1)])
    assert reward(completions=["4", "5", "4"], answer=["4", "4", ""]) == [pytest.approx(1), 0, None]
    assert reward.weight == pytest.approx(1)  # half of those with a score succeeded


@given(st.lists(st.lists(st.none() | st.floats(), max_size=4)))
def test_the_weight_stays_within_its_bounds(calls):
    reward = adaptive(lambda scores: scores, rate=10, min_weight=0.5, max_weight=2)
    for scores in calls:
        reward(scores=scores)
        assert 0.5 <= reward.weight <= 2


def test_it_wraps_a_built_in_by_name_with_its_args():
    assert adaptive("length", args={"max_tokens": 2})(completion_ids=[[0] * 3]) == [0.5]
    reward = adaptive("judge", args={"model": "m", "base_url": "http://localhost/v1", "rubric": "{answer}"})
    assert asyncio.run(reward(completions=["a"], answer=[None])) == [None]


@pytest.mark.parametrize(
    ("reward", "options", "message"),
    [
        ("corectness", {}, "no built-in"),
        (correctness, {"targit": 1}, "Did you mean 'target'"),
        (correctness, {"target": 1}, "args.target"),
        (correctness, {"min_weight": 5}, "above max_weight"),
        (adaptive(correctness), {}, "another adaptive"),
    ],
)
def test_bad_options_are_refused(reward, options, message):
    with pytest.raises(ValueError, match=message):
        adaptive(reward, **options)


def test_stock_trl_trains_with_a_judge_and_with_adaptive_rewards(tiny_model, tmp_path):
    with scripted_server() as server:
        plain = judge(model="m", base_url=server.url, rubric="Is it {answer}?", folder=str(tmp_path), name="plain")
        trainer = GRPOTrainer(
            str(tiny_model),
            reward_funcs=[plain, adaptive(plain), correctness],
            args=GRPOConfig(
                str(tmp_path),
                **{"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no", "logging_steps": 1},
                **{"max_steps": 1, "num_generations": 4, "per_device_train_batch_size": 4, "max_completion_length": 4},
            ),
            train_dataset=Dataset.from_dict({"prompt": ["one"], "answer": ["1"]}),
        )
        trainer.train()
    logged = trainer.state.log_history[0]
    expected = sum(len(seen.quoted) % 11 for seen in server.requests) / 10 / len(server.requests)
    assert logged["rewards/plain/mean"] == logged["rewards/adaptive/mean"] == pytest.approx(expected)
    assert "judges/plain/calls" in logged
