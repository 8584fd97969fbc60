"""Whole runs of a tiny real model that calls tools."""

import os
import signal
from contextlib import suppress

import numpy as np
import psutil
import pytest
import torch

import pipeline
from actors.generation.handle import GeneratorHandle
from actors.scoring.usage import own_memory
from pipeline.config.load import load_config
from pipeline.events import Trained
from pipeline.run import prepare_to_resume, run_prepared
from tests.agents import TOOLS_FILE, write_agent_project
from tests.commands import assert_kept_to_itself, is_alive, train
from tests.projects import assert_same_run, read_lines, weights
from tests.tune.test_sweep import run_sweep

# Its calls take uneven times, its `reset` draws a guest, and its reward can hold the run up.
UNEVEN = """
import os, pathlib, random, time

class Uneven(Desk):
    def reset(self, **row):
        return super().reset(random.choice(list(ROOMS)))

    def lookup(self, name: str) -> str:
        '''Find a guest's room.

        Args:
            name: The guest.
        '''
        time.sleep(os.urandom(1)[0] / 5000)
        return super().lookup(name)

def pausing(environments, trainer_state):
    while trainer_state.global_step == 3 and os.path.exists("pause"):
        pathlib.Path("paused").touch()
        time.sleep(0.1)
    return few_calls(environments)
"""
UNEVEN_KEYS = ["environment=hotel.py:Uneven", "rewards=[hotel.py:pausing]", "trl.max_steps=5", "trl.save_steps=2"]


def uneven_project(folder, model):
    folder.mkdir(exist_ok=True)
    write_agent_project(folder, model, environment=True)
    (folder / "hotel.py").write_text(TOOLS_FILE + UNEVEN)
    return folder


def assert_tools_were_trained_with(run):
    lines = [line for line in read_lines(run / "metrics.jsonl") if line["step"]]
    assert all(line["tools/call_frequency"] > 0 and not line["tools/failed_episodes"] for line in lines)
    assert any(line["grad_norm"] > 0 for line in lines)
    for line in (line for line in lines if not line["staleness"]):
        assert line["sampling/sampling_logp_difference/max"] < 1e-3
    return lines


@pytest.mark.slow
def test_a_killed_run_ends_with_the_bits_of_an_unbroken_one(agent_model, tmp_path):
    unbroken, broken = (uneven_project(tmp_path / name, agent_model) for name in ("unbroken", "broken"))
    outcome = train(unbroken, "config.yaml", *UNEVEN_KEYS, threads=1)
    assert outcome.code == 0, outcome.stderr
    assert_kept_to_itself(outcome)
    assert_tools_were_trained_with(unbroken / "run")

    def kill(root):
        os.killpg(root.pid, signal.SIGKILL)

    (broken / "pause").touch()
    assert train(broken, "config.yaml", *UNEVEN_KEYS, once=((broken / "paused").exists, kill), threads=1).code == -9
    (broken / "pause").unlink()
    resumed = train(broken, "config.yaml", *UNEVEN_KEYS, "environment_pool.min_workers=3", threads=1)
    assert resumed.code == 0, resumed.stderr
    assert "Resuming from step 2" in resumed.stderr
    assert_same_run(broken / "run", unbroken / "run")


def test_top_k_is_replayed_across_the_tools_tokens(in_process, agent_model, tmp_path, monkeypatch):
    monkeypatch.chdir(write_agent_project(tmp_path, agent_model))
    assert_tools_were_trained_with(pipeline.train("config.yaml", ["trl.top_k=3", "trl.temperature=1.5"]))


@pytest.mark.slow
def test_a_trial_of_a_sweep_equals_the_same_run_alone(in_process, agent_model, tmp_path, monkeypatch):
    space = {"rewards.few_calls.weight": [1.0, 20.0]}
    tune = {"space": space, "metric": "eval/rewards/Desk", "early_stopping": "none", "max_concurrent": 2}
    monkeypatch.chdir(write_agent_project(tmp_path, agent_model, environment=True, tune=tune))
    rows = run_sweep()
    assert len(rows) == 2
    for row in rows:
        keys = [f"output_dir=alone-{row['trial']}", f"rewards.1.weight={row['rewards.few_calls.weight']}"]
        alone = pipeline.train("config.yaml", keys)
        torch.testing.assert_close(weights(tmp_path / "run" / row["trial"]), weights(alone), rtol=0, atol=0)


@pytest.mark.long
def test_processes_and_memory_are_flat_after_1000_episodes_of_which_some_hang(
    local_ray, agent_model, tmp_path, monkeypatch
):
    monkeypatch.chdir(uneven_project(tmp_path, agent_model))
    hanging = "time.sleep(10**6 if self.guest == name == 'Ada' and random.random() < 0.05 else 0.01)"
    (tmp_path / "hotel.py").write_text(TOOLS_FILE + UNEVEN.replace("time.sleep(os.urandom(1)[0] / 5000)", hanging))
    figures, failures = [], []

    def measure(event):
        if isinstance(event, Trained):
            family = [psutil.Process(), *filter(is_alive, psutil.Process().children(recursive=True))]
            with suppress(psutil.NoSuchProcess):
                figures.append((len(family), sum(map(own_memory, family)) / 1e6))
            failures.extend(record["failures"] for record in event.records if record["finish_reason"] != "failed")

    keys = [*UNEVEN_KEYS, "trl.max_steps=80", "trl.learning_rate=1e-5", "trl.save_strategy=no", "data.eval=null"]
    keys += ["environment_pool={timeout_s: 2, min_workers: 4, max_workers: 4}", "reward_pool.max_workers=2"]
    run = run_prepared(prepare_to_resume(load_config("config.yaml", keys)), measure)
    early, late = (np.median(some, axis=0) for some in (figures[6:16], figures[-10:]))  # 1,024 episodes apart
    hangs = (run / "warnings.jsonl").read_text().count("starts again")
    print(f"processes and MB: {early} and then {late}, with {hangs} calls that hung")
    assert hangs
    assert not any(failures)
    assert late[0] <= early[0] + 1
    assert late[1] < early[1] + 100


@pytest.mark.vllm
@pytest.mark.parametrize(
    "overrides",
    [["generators.count=2"], pytest.param(["lora=null", "trl.learning_rate=1e-4"], marks=pytest.mark.long)],
    ids=["lora", "full"],
)
def test_on_vllm_each_episode_runs_freely_and_stays_with_its_generator(
    local_ray, agent_model, tmp_path, monkeypatch, overrides
):
    generate, sent = GeneratorHandle.generate, []

    def noting(generator, policy, requests):
        sent.extend((policy.version, request.prompt.ids, generator, len(requests)) for request in requests)
        return generate(generator, policy, requests)

    monkeypatch.setattr(GeneratorHandle, "generate", noting)
    # Each task is unique, so that a later turn's prompt shows which episode it belongs to.
    folder = uneven_project(tmp_path, agent_model)
    unique = 'return f"{random.getrandbits(20)} " + super().reset(random.choice(list(ROOMS)))'
    (folder / "hotel.py").write_text(
        TOOLS_FILE + UNEVEN.replace("return super().reset(random.choice(list(ROOMS)))", unique)
    )
    monkeypatch.chdir(folder)
    keys = [*UNEVEN_KEYS, "trl.max_steps=3", "generators.engine=vllm", "rollout.max_staleness=1", *overrides]
    assert_tools_were_trained_with(pipeline.train("config.yaml", [*keys, "data.eval=null"]))

    assert {count for *_, count in sent} == {1}
    pairs = [(a, b) for a in sent for b in sent if len(a[1]) < len(b[1]) and b[1][: len(a[1])] == a[1]]
    assert pairs
    assert all(first[2] is later[2] for first, later in pairs)
    if "lora=null" not in overrides:
        assert len({generator for _, _, generator, _ in sent}) == 2
        assert all(first[0] == later[0] for first, later in pairs)
