"""Whole sweeps of a tiny model."""

import errno
import json
import logging
import operator
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import ray
import torch
import yaml

import pipeline
from actors.errors import RunError
from pipeline.config.load import load_config
from pipeline.driver.evaluate import evaluate
from pipeline.run_folder.folder import RunFolder
from tests.clusters import kill_tree
from tests.commands import assert_kept_to_itself
from tests.judges import by_length, error, scripted_server
from tests.projects import read_lines, snapshot, weights, write_lines, write_project
from tests.sweeps import trials, tune
from tune.sweep import sweep

REWARDS = """
import pathlib, time

def letters(completions, trainer_state, question, breaks=False):
    with pathlib.Path(__file__).with_name("calls.txt").open("a") as file:
        print(trainer_state.global_step, len(completions), file=file)
    hold = pathlib.Path(__file__).with_name(f"hold-at-{trainer_state.global_step}")
    while hold.exists() and pathlib.Path(hold.read_text()).exists():
        hold.with_name(f"{hold.name}-reached").touch()
        time.sleep(0.1)
    if breaks and trainer_state.global_step == 1 and len(completions) == 8:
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


def run_sweep(*overrides):
    printed = []
    sweep("config.yaml", overrides, printed.append)
    return trials(Path(printed[-1]))


@contextmanager
def held(project, trial, step):
    """Keeps a trial from getting past `step`. Yields a function that says whether it is waiting there."""
    hold = project / f"hold-at-{step}"
    hold.write_text(str(project / "run" / trial))
    try:
        yield (project / f"hold-at-{step}-reached").exists
    finally:
        hold.unlink()


def statuses(project):
    return [trial["status"] for trial in json.loads((project / "run/sweep.json").read_text())["trials"]]


def ray_usage():
    actors = {key for key, actor in ray._private.state.actors().items() if actor["State"] != "DEAD"}
    groups = {key for key, group in ray.util.placement_group_table().items() if group["state"] != "REMOVED"}
    return actors | groups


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
    arguments = ["../config.yaml", f"output_dir={folder / 'run'}", "trl.report_to=wandb"]
    outcome = tune(folder / "elsewhere", *arguments, threads=1)
    assert outcome.code == 0, outcome.stderr
    return folder, outcome


@pytest.mark.slow
def test_a_sweep_ranks_its_trials_and_goes_on_past_a_crash(swept):
    folder, outcome = swept
    rows = trials(folder / "run")
    assert sorted(row["status"] for row in rows) == ["completed"] * 4 + ["failed"]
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
    with_other_args = sum(row["rewards.letters.args.breaks"] == "false" for row in trials(folder / "run"))
    assert calls.count("0 1") == 3 * (1 + with_other_args)  # There are three held-out prompts.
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
def test_best_yaml_run_alone_gives_the_same_weights_as_its_trial(swept, in_process, monkeypatch):
    folder, _ = swept
    monkeypatch.chdir(folder / "elsewhere")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    pipeline.train(folder / "run/best.yaml", ["trl.report_to=none"])
    best = folder / "run" / trials(folder / "run")[0]["trial"]
    torch.testing.assert_close(weights(folder / "run/best"), weights(best), rtol=0, atol=0)
    written = yaml.safe_load((folder / "run/best.yaml").read_text())
    assert "tune" not in written
    in_config = yaml.safe_load((folder / "config.yaml").read_text())["trl"]
    assert written["trl"].keys() == {*in_config, "report_to"}  # report_to came from the command line.


@pytest.mark.slow
@pytest.mark.usefixtures("in_process")
def test_halving_pauses_trials_and_grows_and_its_winner_has_the_bits_of_a_run_alone(project, tiny_model, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    write_sweep(project, tiny_model, space={"learning_rate": [1e-4, 3e-3, 1e-2]}, early_stopping="halving")
    write_lines(project / "eval.jsonl", [{"question": f"What is {n} + 50?", "answer": "0"} for n in range(20)])
    # No completion of the tiny model is right, so no trial can collapse, and the rungs alone decide the cost.
    keys = ["trl.lr_scheduler_type=constant", "tune.metric=eval/rewards/strict_format", "tune.max_concurrent=1"]
    keys += ['rewards=["mine.py:letters", {fn: strict_format, eval_only: true}]', "trl.eval_steps=null"]

    def progress(rows):
        return [(row["status"], int(row["completions"]), int(row["prompts"])) for row in rows]

    rows = run_sweep(*keys, "trl.max_steps=3")
    assert progress(rows) == [("completed", 48, 20), ("stopped", 16, 16), ("stopped", 16, 16)]
    first_batches = {file: file.stat().st_mtime_ns for file in project.glob("run/*/completions/train-000001.jsonl")}

    rows = run_sweep(*keys, "trl.max_steps=5", "tune.space.learning_rate=[1e-4, 3e-3, 1e-2, 2e-2]")
    assert sorted(count for _, count, _ in progress(rows)) == [16, 16, 48, 80]
    assert {file: file.stat().st_mtime_ns for file in first_batches} == first_batches

    pipeline.train("run/best.yaml")
    torch.testing.assert_close(
        weights(project / "run/best"), weights(project / "run" / rows[0]["trial"]), rtol=0, atol=0
    )


@pytest.mark.long
@pytest.mark.usefixtures("local_ray")
class TestOnOneRay:
    def test_halving_that_is_killed_at_each_rung_ends_as_an_unbroken_sweep(self, project, tiny_model, monkeypatch):
        monkeypatch.setenv("OMP_NUM_THREADS", "1")
        space = {"learning_rate": [1e-3, 3e-3, 1e-2, 2e-2]}
        write_sweep(project, tiny_model, space=space, early_stopping="halving", reduction_factor=2, max_concurrent=1)
        keys = ["trl.max_steps=8", "trl.eval_steps=2"]  # The rungs are at steps 2, 4 and 8.
        for trial, step in [("trial-003", 2), ("", 3), ("", 4), ("", 7), ("", 8)]:
            with held(project, trial, step) as is_waiting:
                tune(project, "config.yaml", *keys, once=(is_waiting, kill_tree))
                assert is_waiting()
            assert "running" in statuses(project)
        rows, expected = run_sweep(*keys), run_sweep(*keys, "output_dir=unbroken")
        assert rows == expected
        assert {row["status"] for row in rows} == {"completed", "stopped"}
        for row in rows:
            ours, theirs = (weights(project / folder / row["trial"]) for folder in ("run", "unbroken"))
            torch.testing.assert_close(ours, theirs, rtol=0, atol=0)

    @pytest.mark.usefixtures("in_process")
    def test_above_staleness_0_a_pause_drops_no_sampled_batch(self, project, tiny_model):
        write_sweep(project, tiny_model, space={"beta": [0, 0.1, 0.2]}, early_stopping="halving", seeds=2, leaders=1)
        rows = run_sweep("rollout.max_staleness=1", "trl.max_steps=6", "tune.max_concurrent=1")
        assert [(row["status"], row["repeat_of"]) for row in rows[:2]] == [
            ("completed", ""),
            ("completed", rows[0]["trial"]),
        ]
        groups = sum(line.endswith(" 4") for line in (project / "calls.txt").read_text().splitlines())
        assert 4 * groups == sum(int(row["completions"]) for row in rows)

    def test_a_sweep_resumes_after_signals_and_a_kill_and_ends_as_an_unbroken_one(
        self, project, tiny_model, monkeypatch, caplog
    ):
        monkeypatch.setenv("OMP_NUM_THREADS", "1")
        space = {"learning_rate": {"loguniform": [1e-3, 1e-1]}}
        write_sweep(project, tiny_model, space=space, trials=3, search="optuna", max_concurrent=1, min_evaluations=2)
        keys = ["trl.max_steps=12", "tune.early_stopping=asha"]  # The first evaluation is at step 3.

        for step, sent, code in [(1, signal.SIGTERM, 143), (2, signal.SIGINT, 130)]:
            with held(project, "trial-002", step) as is_waiting:
                send = operator.methodcaller("send_signal", sent)
                outcome = tune(project, "config.yaml", *keys, once=(is_waiting, send))
            assert outcome.code == code, outcome.stderr
            assert [status for status in statuses(project) if status != "pending"] == ["completed", "interrupted"]
            assert (project / f"run/trial-002/checkpoints/checkpoint-{step}").is_dir()
            assert "Traceback" not in outcome.stderr
            assert outcome.left_behind == []
        with held(project, "trial-002", 4) as is_waiting:
            tune(project, "config.yaml", *keys, once=(is_waiting, kill_tree))
        assert "running" in [row["status"] for row in trials(project / "run")]

        caplog.set_level(logging.INFO, "grpo")
        first = snapshot(project / "run/trial-001")
        assert len(run_sweep(*keys)) == 3
        assert snapshot(project / "run/trial-001") == first
        assert "starts over" not in caplog.text
        run_sweep(*keys, "output_dir=unbroken", "tune.trials=2")
        for name in ("trial-001", "trial-002"):
            ours, expected = (weights(project / folder / name) for folder in ("run", "unbroken"))
            torch.testing.assert_close(ours, expected, rtol=0, atol=0)

        last = snapshot(project / "run/trial-003")
        run_sweep(*keys)
        assert "This sweep is finished" in caplog.text
        assert snapshot(project / "run/trial-003") == last

    def test_trials_side_by_side_match_those_in_turn_and_leave_nothing_behind(self, project, tiny_model, monkeypatch):
        monkeypatch.setenv("OMP_NUM_THREADS", "1")
        write_sweep(project, tiny_model, space={"lora.r": [2, 8], "learning_rate": [0.01, 0.03]})
        free, before = ray.available_resources()["CPU"], ray_usage()
        run_sweep("output_dir=in-turn", "tune.max_concurrent=1")
        rows = run_sweep("tune.max_concurrent=2", "trl.max_steps=4")
        for row in rows:
            ours, expected = (weights(project / name / row["trial"]) for name in ("run", "in-turn"))
            torch.testing.assert_close(ours, expected, rtol=0, atol=0)

        rows = run_sweep("output_dir=asha", "tune.early_stopping=asha", "rollout.max_staleness=1")
        stopped = [row for row in rows if row["status"] == "stopped"]
        assert stopped
        assert all(int(row["completions"]) < 64 for row in stopped)
        deadline = time.monotonic() + 60  # Ray removes actors in the background.
        while ray_usage() - before or ray.available_resources().get("CPU", 0) < free:
            assert time.monotonic() < deadline, (ray_usage() - before, ray.available_resources())
            time.sleep(0.1)
        configs = "".join(file.read_text() for file in project.glob("*/trial-*/config.yaml"))
        adapters = Path(tempfile.gettempdir()).glob("grpo-scratch-*/*-a*-v*")  # Each is named after its run's id.
        assert [path for path in adapters if path.name.rpartition("-a")[0] in configs] == []

    @pytest.mark.usefixtures("in_process")
    def test_a_fault_that_is_not_the_trials_own_stops_the_sweep_and_it_resumes(self, project, tiny_model, monkeypatch):
        write_sweep(project, tiny_model, space={"beta": [0, 0.1]})
        (project / "mine.py").write_text(REWARDS.replace("    if breaks", SERVICE + "    if breaks"))
        commit = RunFolder.commit_checkpoint

        def on_a_full_disk(folder, *arguments):
            if folder.path.name == "trial-002":
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return commit(folder, *arguments)

        keys = ["trl.log_completions=false", "tune.max_concurrent=1", "trl.eval_steps=4"]
        with monkeypatch.context() as patch, pytest.raises(RunError, match="A disk is full"):
            patch.setattr(RunFolder, "commit_checkpoint", on_a_full_disk)
            run_sweep(*keys)
        assert statuses(project) == ["completed", "interrupted"]

        for step in (1, 4):  # while it trains, and at its evaluation
            (project / f"down-at-{step}").touch()
            with pytest.raises(RunError, match=r"now fails on a completion that it scored before.*service is down"):
                run_sweep(*keys)
            assert statuses(project) == ["completed", "interrupted"]
            for file in project.glob("down*"):
                file.unlink()

        assert [(row["status"], bool(row["ci_low"])) for row in run_sweep(*keys)] == [("completed", True)] * 2
        assert not list(project.glob("run/*/completions/*"))

    @pytest.mark.usefixtures("in_process")
    def test_whole_weights_that_diverge_are_recorded_and_the_time_budget_ends_the_sweep(
        self, project, tiny_model, monkeypatch
    ):
        space = {"learning_rate": [1e30, 1e-3, 1e-4, 1e-5, 1e-6]}
        write_sweep(project, tiny_model, {"lora": None}, space=space, max_concurrent=1, time_budget_s=3600)
        with held(project, "trial-004", 1) as is_waiting:
            clock = SimpleNamespace(monotonic=lambda: time.monotonic() + (3600 if is_waiting() else 0))
            monkeypatch.setattr("tune.trials.runner.time", clock)
            run_sweep()
        assert statuses(project) == ["diverged", "completed", "completed", "interrupted", "pending"]

    @pytest.mark.usefixtures("in_process")
    def test_trials_share_a_judges_cache_and_budget_and_wait_out_its_outage(self, project, tiny_model, caplog):
        began = []

        def down_for_a_while(seen):
            began.append(time.monotonic())
            return error(503) if len(began) > 10 and time.monotonic() - began[10] < 4 else by_length(seen)

        with scripted_server(down_for_a_while) as server:
            args = {"model": "m", "base_url": server.url, "rubric": "Good?", "outage_wait_s": 1, "budget_calls": 90}
            # No trial falls below the base model in this metric, so there is a best.yaml.
            rewards = [{"fn": "judge", "args": args}, {"fn": "strict_format", "eval_only": True}]
            metric = "eval/rewards/strict_format"
            write_sweep(project, tiny_model, {"rewards": rewards}, space={"beta": [0, 0.1, 0.2]}, metric=metric)
            with pytest.raises(RuntimeError, match=r"budget is spent.*resumes the sweep"):
                run_sweep()
            assert {row["status"] for row in trials(project / "run")} - {"pending"} == {"completed", "interrupted"}

            with caplog.at_level("INFO"):
                rows = run_sweep("rewards.0.args.budget_calls=1000")
            assert re.match(r"judge: calls \d+, input tokens", caplog.messages[-1])
            assert [os.path.relpath(path, project) for path in project.rglob("judge.sqlite")] == ["run/judge.sqlite"]

            asked = len(server.requests)
            evaluate(load_config("run/trial-001"), [None, project / "run/trial-001/model"])
            pipeline.train("run/best.yaml")
            assert len(server.requests) == asked
        assert [row["status"] for row in rows] == ["completed"] * 3
        for name in ("trial-002", "trial-003"):  # every trial's first batch is the same
            first = read_lines(project / "run" / name / "metrics.jsonl")[1]
            assert (first["judges/judge/calls"], first["judges/judge/cache_hits"]) == (0, 16)
        assert 90 < sum(int(row["judge_calls"]) for row in rows) <= len(server.requests)
        assert "Input tokens" in (project / "run/report.html").read_text()
