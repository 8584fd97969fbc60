"""Runs whose rewards cost money, go away, or keep state."""

import math

import pytest
import torch

import pipeline
from tests.judges import by_length, error, scripted_server
from tests.projects import read_lines, untimed, weights, write_project

pytestmark = [pytest.mark.usefixtures("in_process"), pytest.mark.slow]

KEY = "sk-only-for-this-test"
COUNTER = """
def calls(completions, state):
    state["calls"] = state.get("calls", 0) + 1
    return [state["calls"]] * len(completions)
"""


def test_a_run_stops_at_a_checkpoint_for_its_budget_and_for_an_outage_and_ends_as_an_unbroken_one(
    project, tiny_model, monkeypatch, capfd
):
    monkeypatch.setenv("JUDGE_KEY", KEY)
    (project / "counter.py").write_text(COUNTER)
    with scripted_server() as server:
        args = {"model": "m", "base_url": server.url, "rubric": "Is it {answer}?", "api_key_env": "JUDGE_KEY"}
        rewards = [
            {"fn": "judge", "args": args | {"retries": 1}},
            {"fn": "adaptive", "args": {"reward": "mine.py:letters", "threshold": 100}},
            {"fn": "counter.py:calls", "stateful": True},
            {"fn": "length", "name": "held_out_only", "eval_only": True, "args": {"min_tokens": 1}},
            {"fn": "strict_format"},
        ]
        write_project(project, tiny_model, rewards=rewards)
        unbroken = pipeline.train("config.yaml", ["output_dir=unbroken"])
        assert "Reward 'strict_format' has given every completion 0 so far" in capfd.readouterr().err
        requests = len(server.requests)

        with pytest.raises(RuntimeError, match=r"budget is spent.*Step 1 is saved"):
            pipeline.train("config.yaml", ["rewards.0.args.budget_calls=25"])
        assert len(server.requests) == requests + 25

        server.script = lambda seen: (
            error(503, KEY) if (project / "run/completions/train-000003.jsonl").exists() else by_length(seen)
        )
        with pytest.raises(RuntimeError, match=r"out of reach.*HTTP 503.*Step 3 is saved") as stopped:
            pipeline.train("config.yaml", ["rewards.0.args.outage_wait_s=1"])

        server.script = by_length
        run = pipeline.train("config.yaml")

    torch.testing.assert_close(weights(run), weights(unbroken), rtol=0, atol=0)
    lines, expected = (read_lines(folder / "metrics.jsonl") for folder in (run, unbroken))
    for ours, theirs in zip(lines, expected, strict=True):
        same = [key for key in untimed(theirs) if "judges/" not in key]
        assert [ours[key] for key in same] == [theirs[key] for key in same]
    assert lines[2]["judges/judge/cache_hits"] >= 6  # paid for before the budget ran out

    first, *trained = expected
    assert [line["rewards/calls"] for line in trained] == [2.5, 6.5, 10.5, 14.5]
    assert (first["eval/rewards/calls"], trained[-1]["eval/rewards/calls"]) == (1, 17)
    assert trained[-1]["eval/logged/adaptive/weight"] == pytest.approx(math.exp(16 * 0.05 * 0.5))
    assert "rewards/held_out_only" not in trained[-1]
    totalled = [f"eval/rewards/{name}" for name in ("judge", "adaptive", "calls")]
    assert (first["eval/rewards/held_out_only"], first["eval/reward"]) == (
        1,
        pytest.approx(sum(map(first.get, totalled))),
    )
    counted = {
        name: sum(value for line in expected for key, value in line.items() if key.endswith(f"judges/judge/{name}"))
        for name in ("calls", "tokens", "failures")
    }
    assert counted == {"calls": requests, "tokens": 30 * requests, "failures": 0}

    assert KEY not in str(stopped.value) + capfd.readouterr().err
    assert not [file for file in run.rglob("*") if file.is_file() and KEY.encode() in file.read_bytes()]


def test_a_run_trains_on_a_judge_that_it_serves_itself(project, tiny_model):
    args = {"model": str(tiny_model), "rubric": "{completion}", "verdict": "probability"}
    write_project(project, tiny_model, rewards=[{"fn": "judge", "args": args}])
    lines = read_lines(pipeline.train("config.yaml", ["trl.max_steps=2", "rollout.max_staleness=1"]) / "metrics.jsonl")
    for line in lines[1:]:
        assert (line["judges/judge/calls"] + line["judges/judge/cache_hits"], line["reward_failures/judge"]) == (16, 0)
        assert min(line["reward_std"], line["grad_norm"]) > 0
