"""`grpo train` from start to end, on a Ray of its own."""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest
import torch
import yaml
from peft import AutoPeftModelForCausalLM

from pipeline.run_folder.folder import CONTENTS
from tests.clusters import wait_until
from tests.commands import assert_kept_to_itself, is_alive, titled, train
from tests.projects import assert_same_run, read_lines, snapshot, write_project

# A file with the name of the built-in package, a helper beside it, an async reward and a noisy one.
REWARDS = """
import asyncio, pathlib
from helper import count_letters

async def letters(completions, trainer_state):
    while trainer_state.global_step == 3 and pathlib.Path("pause").exists():
        pathlib.Path("paused").touch()
        await asyncio.sleep(0.2)
    print("said by a reward")
    return [count_letters(completion[0]["content"]) for completion in completions]
"""
THREADS = 1  # the low bits depend on it
SECTIONS = {
    "rewards": [{"fn": "rewards.py:letters", "weight": 0.1}, {"fn": "mine.py:letters"}, {"fn": "correctness"}],
    "trl": {
        **{"num_generations": 4, "max_completion_length": 8, "max_steps": 6, "learning_rate": 0.01, "beta": 0.04},
        **{"eval_steps": 4, "save_steps": 2, "save_total_limit": 2},
    },
}


def make_project(folder, model):
    (folder / "rewards.py").write_text(REWARDS)
    (folder / "helper.py").write_text("def count_letters(text): return sum(map(str.isalpha, text))")
    return write_project(folder, model, **SECTIONS)


@pytest.fixture(scope="module")
def finished(tmp_path_factory, tiny_model):
    folder = make_project(tmp_path_factory.mktemp("project"), tiny_model)
    outcome = train(folder, "config.yaml", "trl.report_to=wandb", threads=THREADS)
    assert outcome.code == 0, outcome.stderr
    return folder / "run", outcome


@pytest.mark.slow
def test_results_go_to_stdout_and_the_plan_and_progress_to_stderr(finished):
    run, outcome = finished
    assert outcome.stdout == f"{run}\n"
    assert "Plan: CPU only" in outcome.stderr
    assert re.search(r"step 3/6  reward \d\.\d+  KL 0\.\d+  \d:\d\d:\d\d left", outcome.stderr)
    assert "said by a reward" in outcome.stderr
    assert "Traceback" not in outcome.stderr


@pytest.mark.slow
def test_its_ray_stays_on_loopback_contacts_nobody_and_leaves_nothing(finished):
    assert_kept_to_itself(finished[1])


@pytest.mark.slow
def test_metrics_have_a_line_a_step_and_a_key_a_reward(finished):
    lines = read_lines(finished[0] / "metrics.jsonl")
    assert [line["step"] for line in lines] == list(range(7))
    assert [line["step"] for line in lines if "eval/rewards/correctness" in line] == [0, 4, 6]
    for line in lines[1:]:
        assert line["rewards/letters"] == pytest.approx(10 * line["rewards/letters_2"])
        assert line["reward"] == pytest.approx(2 * line["rewards/letters_2"] + line["rewards/correctness"])
        assert line["reward_std"] > 0
        # The generators had the learner's weights and its ids.
        assert (line["staleness"], line["sampling/sampling_logp_difference/max"]) == (0, pytest.approx(0, abs=1e-3))
    assert lines[1]["kl"] == pytest.approx(0, abs=1e-9)
    assert lines[-1]["kl"] > 1e-3


@pytest.mark.slow
def test_the_run_folder(finished):
    run, _ = finished
    assert {p.name for p in run.iterdir()} == {
        "config.yaml",
        "metrics.jsonl",
        "completions",
        "checkpoints",
        "model",
        "wandb",
        "reward_files",
        "warnings.jsonl",
        "report.html",
        ".rayignore",
    }
    assert {path.name for path in run.iterdir()} - set(CONTENTS) == {"wandb", ".rayignore"}
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["checkpoint-4", "checkpoint-6"]
    assert sorted(path.name for path in (run / "reward_files").iterdir()) == ["helper.py", "mine.py", "rewards.py"]
    config = yaml.safe_load((run / "config.yaml").read_text())
    assert (config["run"]["format_version"], config["trl"]["loss_type"]) == (1, "dapo")
    assert config["run"]["packages"]["torch"] == torch.__version__
    assert len(read_lines(run / "completions/train-000003.jsonl")) == 16
    assert not (run / "model/optimizer.pt").exists()
    model = AutoPeftModelForCausalLM.from_pretrained(run / "model")
    assert any(weight.any() for name, weight in model.named_parameters() if "lora_B" in name)


@pytest.mark.slow
def test_wandb_has_the_metrics(finished):
    run, _ = finished
    (file,) = run.glob("wandb/offline-run-*/*.wandb")
    command = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", file]
    records = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    for line in read_lines(run / "metrics.jsonl")[1:]:
        assert repr(line["reward_std"]) in records


@pytest.mark.slow
def test_the_same_command_on_a_finished_run_changes_nothing(finished):
    run, _ = finished
    before = snapshot(run)
    outcome = train(run.parent, "config.yaml", "trl.report_to=wandb")
    assert (outcome.code, "finished" in outcome.stderr) == (0, True)
    assert snapshot(run) == before


@pytest.mark.slow
def test_ctrl_c_a_frozen_learner_and_a_killed_one_change_no_bit_of_the_result(finished, tmp_path, tiny_model):
    folder = make_project(tmp_path, tiny_model)
    (folder / "pause").touch()
    interrupted = train(
        folder,
        "config.yaml",
        once=((folder / "paused").exists, lambda p: os.killpg(p.pid, signal.SIGINT)),
        threads=THREADS,
    )
    assert interrupted.code == 130, interrupted.stderr
    assert "Traceback" not in interrupted.stderr
    assert_kept_to_itself(interrupted)
    assert "Step 3 is saved" in interrupted.stderr

    def freeze(root):
        titled(root, "ray::RayTrainWorker")[0].suspend()
        (folder / "pause").unlink()

    (folder / "paused").unlink()
    (folder / "die-in-checkpoint-6").touch()
    settings = ["learners.timeout_s=10", "coordinator.save_every_s=0.001"]
    resumed = train(folder, "config.yaml", *settings, once=((folder / "paused").exists, freeze), threads=THREADS)
    assert resumed.code == 0, resumed.stderr
    said = " ".join(resumed.stderr.split())
    assert "the learners made no progress for 10 s (learners.timeout_s)" in said
    assert "a learner's process or node died" in said
    assert re.findall(r"Resuming from step (\d)", said) == ["3", "3", "5"]
    assert_kept_to_itself(resumed)
    assert_same_run(folder / "run", finished[0])
    # The interim checkpoint of step 5 has gone, and has not pushed out that of step 4.
    assert sorted(path.name for path in folder.glob("run/checkpoints/*")) == ["checkpoint-4", "checkpoint-6"]


@pytest.mark.long
def test_sigterm_ends_a_run_whose_learner_is_frozen_and_the_timed_checkpoint_stays(tmp_path, tiny_model):
    folder = make_project(tmp_path, tiny_model)
    (folder / "pause").touch()

    def strike(root):
        titled(root, "ray::RayTrainWorker")[0].suspend()
        (folder / "pause").unlink()
        time.sleep(5)
        root.terminate()

    settings = ["trl.save_steps=500", "coordinator.save_every_s=0.001"]
    outcome = train(folder, "config.yaml", *settings, once=((folder / "paused").exists, strike))
    assert outcome.code == 143, outcome.stderr
    assert_kept_to_itself(outcome)
    assert [path.name for path in folder.glob("run/checkpoints/*")] == ["checkpoint-3"]


@pytest.mark.long
def test_killed_and_frozen_actors_change_no_bit_of_the_result(finished, tmp_path, tiny_model):
    folder = make_project(tmp_path, tiny_model)
    (folder / "pause").touch()
    (folder / "die-in-checkpoint-4").touch()

    def strike(root):
        for worker in titled(root, "ray::RewardWorker"):
            worker.kill()
        generator, other = titled(root, "ray::Generator")
        generator.kill()
        other.suspend()
        # The learner dies in the next step, which would end the attempt before the freeze is noticed.
        wait_until(lambda: "it does not answer" in (folder / ".watch/stderr").read_text(), limit_s=60)
        (folder / "pause").unlink()

    settings = ["generators={count: 2, timeout_s: 5}"]
    outcome = train(folder, "config.yaml", *settings, once=((folder / "paused").exists, strike), threads=THREADS)
    assert outcome.code == 0, outcome.stderr
    said = " ".join(outcome.stderr.split())
    for text in (
        "lost: its process died",
        "lost: it does not answer",
        "a learner's process or node died",
        "Resuming from step 2",
    ):
        assert text in said
    assert_kept_to_itself(outcome)
    assert_same_run(folder / "run", finished[0])


@pytest.mark.long
def test_restarts_are_bounded(project):
    def kill_every_learner(root):
        while is_alive(root):
            with suppress(psutil.Error):
                for learner in titled(root, "ray::RayTrainWorker"):
                    learner.kill()
            time.sleep(1)

    started = (project / "run/completions/train-000001.jsonl").exists
    outcome = train(
        project, "config.yaml", "trl.max_steps=400", "coordinator.max_restarts=1", once=(started, kill_every_learner)
    )
    assert (outcome.code, outcome.stderr.count("The attempt has ended")) == (1, 2), outcome.stderr
    assert "coordinator.max_restarts (1)" in outcome.stderr


@pytest.mark.long
def test_a_full_disk_gives_advice_and_leaves_the_last_checkpoint_intact(project):
    (project / "small").mkdir()
    script = 'mount -t tmpfs -o size=12m none small && "$@" output_dir=small/run; echo $?; cp -r small/run run'
    settings = ["config.yaml", "lora=null", "trl.save_steps=1", "trl.max_steps=6"]
    command = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        script,
        "sh",
        sys.executable,
        "-m",
        "pipeline",
        "train",
    ]
    result = subprocess.run([*command, *settings], capture_output=True, text=True)
    assert (result.stdout, "A disk is full" in result.stderr, "Traceback" in result.stderr) == ("1\n", True, False), (
        result.stderr
    )
    resumed = train(project, *settings)
    assert (resumed.code, "Resuming from step" in resumed.stderr) == (0, True), resumed.stderr


@pytest.mark.long
@pytest.mark.vllm
def test_a_killed_vllm_generator_is_replaced_by_one_with_the_current_weights(project):
    started = (project / "run/completions/train-000002.jsonl").exists
    settings = ["generators.engine=vllm", "lora=null", "trl.learning_rate=1e-3", "trl.max_steps=20"]
    outcome = train(
        project, "config.yaml", *settings, once=(started, lambda root: titled(root, "ray::Generator")[0].kill())
    )
    assert (outcome.code, outcome.stderr.count("A generator was lost")) == (0, 1), outcome.stderr
    assert_kept_to_itself(outcome)
    assert (
        max(line["sampling/sampling_logp_difference/max"] for line in read_lines(project / "run/metrics.jsonl")[1:])
        < 1e-3
    )


@pytest.mark.vllm
@pytest.mark.parametrize(
    "overrides", [[], ["lora=null", "rollout.max_staleness=1", "trl.learning_rate=1e-4"]], ids=["lora", "full"]
)
def test_a_run_on_vllm(project, overrides):
    outcome = train(project, "config.yaml", "generators.engine=vllm", *overrides)
    assert outcome.code == 0, outcome.stderr
    assert_kept_to_itself(outcome)
    lines = read_lines(project / "run/metrics.jsonl")[1:]
    assert "could not be streamed" not in outcome.stderr
    assert lines[0]["staleness"] == 0
    assert {line["staleness"] for line in lines} <= (
        {0, 1} if overrides else {0}
    )  # an update may reach a batch in time
    for line in lines:
        assert (line["sampling/sampling_logp_difference/max"] < 1e-3) == (line["staleness"] == 0)
