"""Whole sweeps of a tiny model."""

import errno
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
import ray
import torch
import yaml

from actors.errors import RunError
from pipeline.run_folder.folder import RunFolder
from tests.clusters import kill_tree
from tests.commands import assert_kept_to_itself, train
from tests.judges import by_length, error, scripted_server
from tests.projects import read_lines, snapshot, weights, write_project
from tests.sweeps import trials, tune
from tune.sweep import sweep

REWARDS = """
import pathlib

def letters(completions, trainer_state, question, breaks=False):
    with pathlib.Path(__file__).with_name("calls.txt").open("a") as file:
        print(trainer_state.global_step, len(completions), file=file)
    if breaks and trainer_state.global_step == 1:
        return "no list"
    return [sum(c.isalpha() for c in completion[0]["content"]) / 10 for completion in completions]

def spaces(completions):
    return [completion[0]["content"].count(" ") for completion in completions]
"""

# For `letters`: from a step on, the service behind it is down for every text.
SERVICE = """
    here, name = pathlib.Path(__file__), "dow" + "n"
    if here.with_name(f"{name}-at-{trainer_state.global_step}").exists():
        here.with_name(name).touch()
    if here.with_name(name).exists():
        raise ConnectionError("the service is down")
"""


def write_sweep(folder, model, sections=None, **section):
    rewards = [{"fn": "mine.py:letters"}, {"fn": "mine.py:spaces", "eval_only": True}]
    section = {"metric": "eval/rewards/spaces", "early_stopping": "none"} | section
    write_project(folder, model, tune=section, **{"rewards": rewards} | (sections or {}))
    (folder / "mine.py").write_text(REWARDS)


def in_this_process(*overrides):
    printed = []
    sweep("config.yaml", overrides, printed.append)
    return trials(Path(printed[-1]))


def wandb_records(run):
    command = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", *run.glob("wandb/offline-run-*/*.wandb")]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@pytest.fixture(scope="module")
def swept(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("swept")
    space = {"num_generations": [4, 8], "rewards.letters.args.breaks": [True, False]}
    write_sweep(folder, tiny_model, space=space, seeds=2, leaders=1)
    (folder / "tune.py").write_text("raise SystemExit('the script of a user')")
    (folder / "elsewhere").mkdir()
    outcome = tune(folder / "elsewhere", "../config.yaml", f"output_dir={folder / 'run'}", "trl.report_to=wandb")
    assert outcome.code == 0, outcome.stderr
    return folder, outcome


@pytest.mark.slow
def test_a_sweep_ranks_its_trials_and_goes_on_past_a_crash(swept):
    folder, outcome = swept
    rows = trials(folder / "run")
    assert sorted(row["status"] for row in rows) == ["completed"] * 3 + ["failed"] * 2
    for row in rows:
        if row["status"] == "failed":
            assert (row["rewards.letters.args.breaks"], row["rank"]) == ("true", "")
            assert "returned a str" in row["error"]
            continue
        last = read_lines(folder / "run" / row["trial"] / "metrics.jsonl")[-1]
        assert float(row["metric"]) == pytest.approx(last["eval/rewards/spaces"])
        assert float(row["ci_low"]) <= float(row["metric"]) <= float(row["ci_high"])
        assert float(row["kl"]) > 0, "it is measured although beta is 0"
        assert row["completions"] == "64"
    assert [row["repeat_seed"] for row in rows if row["repeat_of"]] == ["43"]
    assert outcome.stdout.splitlines()[-1] == str(folder / "run")
    assert f"{rows[0]['trial']} leads" in outcome.stdout
    assert (folder / "run/report.html").read_text().count("<svg") >= 4
    assert_kept_to_itself(outcome)


@pytest.mark.slow
def test_the_starting_model_is_scored_once_for_each_setting_of_the_rewards(swept):
    folder, _ = swept
    calls = (folder / "calls.txt").read_text().splitlines()
    assert calls.count("0 1") == 3 * (1 + 3)  # the held-out prompts: at first, and in each trial with other args
    starts = {json.dumps(read_lines(run / "completions/eval-000000.jsonl")) for run in folder.glob("run/trial-*")}
    assert len(starts) == 1


@pytest.mark.slow
def test_wandb_has_one_group_with_a_finished_run_for_each_trial(swept):
    folder, _ = swept
    group = f"run-{json.loads((folder / 'run/sweep.json').read_text())['id']}"
    for row in trials(folder / "run")[:3]:
        records = "".join(wandb_records(folder / "run" / row["trial"]).split())
        assert group in records
        assert row["trial"] in records
        assert '"exit":' in records
        assert not list((folder / "run" / row["trial"]).glob("wandb/**/*.table.json")), "nobody set log_completions"
        assert '"step":{"num":4}' in records


@pytest.mark.slow
def test_best_yaml_run_alone_gives_the_same_weights_as_its_trial(swept):
    folder, _ = swept
    outcome = train(folder / "elsewhere", folder / "run/best.yaml")
    assert outcome.code == 0, outcome.stderr
    best = folder / "run" / trials(folder / "run")[0]["trial"]
    torch.testing.assert_close(weights(folder / "run/best"), weights(best), rtol=0, atol=0)
    assert "tune" not in yaml.safe_load((folder / "run/best.yaml").read_text())


@pytest.mark.long
def test_a_killed_sweep_resumes_and_ends_as_an_unbroken_one(project, tiny_model):
    write_sweep(project, tiny_model, space={"learning_rate": {"loguniform": [1e-3, 1e-1]}}, trials=4, search="optuna")
    arguments = ["config.yaml", "trl.max_steps=24", "tune.early_stopping=asha", "tune.min_evaluations=2"]
    assert tune(project, *arguments, "output_dir=unbroken").code == 0

    tune(project, *arguments, once=(lambda: any(project.glob("run/trial-002/checkpoints/*")), kill_tree))
    assert "running" in [row["status"] for row in trials(project / "run")]
    first = snapshot(project / "run/trial-001")
    resumed = tune(project, *arguments)
    assert resumed.code == 0, resumed.stderr
    assert snapshot(project / "run/trial-001") == first
    assert len(trials(project / "run")) == 4
    assert "starts over" not in resumed.stderr
    for name in ("trial-001", "trial-002"):
        torch.testing.assert_close(
            weights(project / "run" / name), weights(project / "unbroken" / name), rtol=0, atol=0
        )

    everything = snapshot(project / "run/trial-004")
    assert "This sweep is finished" in tune(project, *arguments).stderr
    assert snapshot(project / "run/trial-004") == everything


@pytest.mark.long
@pytest.mark.parametrize(("sent", "code"), [(signal.SIGTERM, 143), (signal.SIGINT, 130)])
def test_a_signal_saves_the_running_trial(project, tiny_model, sent, code):
    write_sweep(project, tiny_model, space={"beta": [0, 0.1]})
    once = (lambda: (project / "run/trial-001/completions/train-000003.jsonl").exists(), lambda r: r.send_signal(sent))
    outcome = tune(project, "config.yaml", "trl.max_steps=4000", once=once)
    assert outcome.code == code, outcome.stderr
    assert sorted(row["status"] for row in trials(project / "run")) == ["interrupted", "pending"]
    assert any(project.glob("run/trial-001/checkpoints/*"))
    assert "Traceback" not in outcome.stderr
    assert outcome.left_behind == []


@pytest.mark.long
@pytest.mark.usefixtures("local_ray")
class TestOnOneRay:
    def test_trials_side_by_side_match_those_in_turn_and_leave_nothing_behind(self, project, tiny_model, monkeypatch):
        monkeypatch.setenv("OMP_NUM_THREADS", "1")
        write_sweep(project, tiny_model, space={"lora.r": [2, 8], "learning_rate": [0.01, 0.03]})
        free, adapters = ray.available_resources()["CPU"], set(Path(tempfile.gettempdir()).glob("grpo-scratch-*/*-v*"))
        in_this_process("output_dir=in-turn", "tune.max_concurrent=1")
        rows = in_this_process("tune.max_concurrent=2", "trl.max_steps=4")
        for row in rows:
            ours, expected = (weights(project / name / row["trial"]) for name in ("run", "in-turn"))
            torch.testing.assert_close(ours, expected, rtol=0, atol=0)

        rows = in_this_process("output_dir=asha", "tune.early_stopping=asha", "rollout.max_staleness=1")
        stopped = [row for row in rows if row["status"] == "stopped"]
        assert stopped
        assert all(int(row["completions"]) < 64 for row in stopped)
        time.sleep(3)
        assert ray.available_resources()["CPU"] == free
        alive = {a["ActorClassName"] for a in ray._private.state.actors().values() if a["State"] != "DEAD"}
        assert alive <= {"_AutoscalingCoordinatorActor"}  # Ray Train's own, one for a cluster
        assert {group["state"] for group in ray.util.placement_group_table().values()} == {"REMOVED"}
        assert set(Path(tempfile.gettempdir()).glob("grpo-scratch-*/*-v*")) <= adapters

    def test_a_fault_that_is_not_the_trials_own_stops_the_sweep_and_it_resumes(self, project, tiny_model, monkeypatch):
        write_sweep(project, tiny_model, space={"beta": [0, 0.1]})
        (project / "mine.py").write_text(REWARDS.replace("    if breaks", SERVICE + "    if breaks"))
        commit = RunFolder.commit_checkpoint

        def on_a_full_disk(folder, *arguments):
            if folder.path.name == "trial-002":
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return commit(folder, *arguments)

        def statuses():
            return [
                trial_record["status"]
                for trial_record in json.loads((project / "run/sweep.json").read_text())["trials"]
            ]

        keys = ["trl.log_completions=false", "tune.max_concurrent=1", "trl.eval_steps=4"]
        with monkeypatch.context() as patch, pytest.raises(RunError, match="A disk is full"):
            patch.setattr(RunFolder, "commit_checkpoint", on_a_full_disk)
            in_this_process(*keys)
        assert statuses() == ["completed", "interrupted"]

        for step in (1, 4):  # while it trains, and at its evaluation
            (project / f"down-at-{step}").touch()
            with pytest.raises(RunError, match=r"now fails on a completion that it scored before.*service is down"):
                in_this_process(*keys)
            assert statuses() == ["completed", "interrupted"]
            for file in project.glob("down*"):
                file.unlink()

        assert [(row["status"], bool(row["ci_low"])) for row in in_this_process(*keys)] == [("completed", True)] * 2
        assert not list(project.glob("run/*/completions/*"))

    def test_whole_weights_that_diverge_are_recorded_and_the_time_budget_ends_the_sweep(self, project, tiny_model):
        write_sweep(project, tiny_model, {"lora": None}, space={"learning_rate": [1e30, 1e-3, 1e-4]})
        rows = {row["learning_rate"]: row["status"] for row in in_this_process()}
        assert rows == {"1e+30": "diverged", "0.001": "completed", "0.0001": "completed"}
        endless = ["trl.max_steps=100000", "trl.eval_steps=2", "tune.space={beta: [0, 0.1]}", "tune.time_budget_s=90"]
        assert [row["status"] for row in in_this_process("output_dir=late", *endless)] == ["interrupted", "pending"]

    def test_trials_share_a_judges_cache_and_budget_and_wait_out_its_outage(self, project, tiny_model):
        began = []

        def down_for_a_while(seen):
            began.append(time.monotonic())
            return error(503) if len(began) > 10 and time.monotonic() - began[10] < 4 else by_length(seen)

        with scripted_server(down_for_a_while) as server:
            args = {"model": "m", "base_url": server.url, "rubric": "Good?", "outage_wait_s": 1, "budget_calls": 90}
            rewards = [{"fn": "judge", "args": args}]
            write_sweep(project, tiny_model, {"rewards": rewards}, space={"beta": [0, 0.1, 0.2]}, metric="eval/reward")
            with pytest.raises(RuntimeError, match=r"budget is spent.*resumes the sweep"):
                in_this_process()
            assert {row["status"] for row in trials(project / "run")} - {"pending"} == {"completed", "interrupted"}

            rows = in_this_process("rewards.0.args.budget_calls=1000")
        assert [row["status"] for row in rows] == ["completed"] * 3
        for name in ("trial-002", "trial-003"):  # every trial's first batch is the same
            first = read_lines(project / "run" / name / "metrics.jsonl")[1]
            assert (first["judges/judge/calls"], first["judges/judge/cache_hits"]) == (0, 16)
        assert 90 < sum(int(row["judge_calls"]) for row in rows) <= len(server.requests)
        assert [os.path.relpath(path, project) for path in project.rglob("judge.sqlite")] == ["run/judge.sqlite"]
