"""Whole runs with `stages` and `rollout.resample`."""

import pytest

import pipeline
from tests.projects import assert_same_run, read_lines, write_lines, write_project

pytestmark = pytest.mark.usefixtures("in_process")

REWARDS = """
def calls(completions, state):
    state["calls"] = state.get("calls", 0) + 1
    return [state["calls"]] * len(completions)

def odd_rows(completion_ids, level):
    return [level[0] % 2 * n for n, _ in enumerate(completion_ids)]
"""
STAGES = [
    {"steps": 1, "weights": {"letters": 3}},
    {"steps": 2, "rewards": ["more.py:odd_rows"], "data": "second.jsonl"},
    {"steps": 1},
]


@pytest.fixture
def staged(tmp_path, tiny_model, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "more.py").write_text(REWARDS)
    write_lines(tmp_path / "second.jsonl", [{"question": f"level {n}", "level": n} for n in range(8)])
    rewards = ["mine.py:letters", {"fn": "more.py:calls", "stateful": True, "weight": 0.5}]
    trl = {"num_generations": 4, "max_completion_length": 8, "learning_rate": 0.01, "lr_scheduler_type": "constant"}
    rollout = {"completions_per_step": 16, "resample": 2}
    return write_project(tmp_path, tiny_model, rewards=rewards, stages=STAGES, trl=trl, rollout=rollout)


def test_each_stage_trains_on_its_own_while_batches_overlap(staged):
    run = pipeline.train("config.yaml", ["rollout.max_staleness=2"])
    before, *lines = read_lines(run / "metrics.jsonl")
    assert [(line["stage"], line["staleness"]) for line in lines] == [(1, 0), (2, 1), (2, 2), (3, 2)]
    first, *second, third = lines
    assert first["reward"] == pytest.approx(3 * first["rewards/letters"] + 0.5 * first["rewards/calls"])
    assert third["reward"] == pytest.approx(third["rewards/letters"] + 0.5 * third["rewards/calls"])
    assert (first["rewards/calls"], third["rewards/calls"]) == (2.5, 6.5 + first["resample/groups"])
    for line in (before, third):
        assert line["eval/reward"] == pytest.approx(line["eval/rewards/letters"] + 0.5 * line["eval/rewards/calls"])

    # The two steps are one epoch, in which half the rows are flat and the others have a mean of 1.5.
    assert not any("rewards/letters" in line for line in second)
    assert sum(line["reward"] for line in second) / 2 == 0.75
    assert sum(line["frac_reward_zero_std"] for line in second) / 2 == 0.5
    replaced = sum(line["resample/replaced"] for line in second)
    assert 0 < replaced <= sum(line["resample/groups"] for line in second) <= 8
    assert 4 * sum(line["resample/frac_zero_std"] for line in second) == 4 - replaced

    for line in lines:
        assert line["time/waiting"] + line["time/training"] + line["time/weights"] == pytest.approx(line["step_time"])
        assert all(line[f"time/{name}"] > 0 for name in ("generation", "scoring", "weights", "tokens_per_second"))
    assert before["time/evaluation"] > 0
    assert (run / "reward_files/more.py").exists()


def test_a_resume_at_the_edge_of_a_stage_or_inside_it_makes_the_same_run(staged):
    same = ["trl.eval_strategy=no", "trl.optim=adamw_8bit"]
    same += ["trl.model_init_kwargs.quantization_config.load_in_4bit=true"]
    unbroken = pipeline.train("config.yaml", [*same, "output_dir=unbroken"])
    for steps in (1, 2):
        pipeline.train("config.yaml", [*same, f"trl.max_steps={steps}"])
    assert_same_run(pipeline.train("config.yaml", same), unbroken)


@pytest.mark.long
def test_two_learners_in_4_bits_resume_with_stale_batches_and_the_rewards_state(staged):
    same = ["trl.eval_strategy=no", "learners.count=2", "rollout.max_staleness=1", "trl.beta=0.1"]
    same += ["trl.model_init_kwargs.quantization_config={load_in_4bit: true, bnb_4bit_compute_dtype: bfloat16}"]
    pipeline.train("config.yaml", [*same, "trl.max_steps=2"])
    lines = read_lines(pipeline.train("config.yaml", same) / "metrics.jsonl")
    assert [(line["stage"], line["staleness"]) for line in lines] == [(1, 0), (2, 1), (2, 0), (3, 1)]
    assert lines[1]["reward"] + lines[2]["reward"] == 1.5
    assert lines[3]["rewards/calls"] == 6.5 + lines[0]["resample/groups"]
    assert lines[2]["sampling/sampling_logp_difference/mean"] < 0.05
