"""`ray job submit` on a head and two workers that see none of each other's files, with the run folder on S3."""

import csv
import json
import shutil
import time
from pathlib import Path

import psutil
import pytest
import torch
import yaml

from actors.runtime.storage import copy_files, locate
from tests.agents import write_agent_project
from tests.clusters import S3_KEYS, kill_tree, ray_cluster, wait_until
from tests.judges import scripted_server
from tests.projects import assert_same_run, read_lines, weights, write_project

pytestmark = pytest.mark.cluster

KEYS = {"JUDGE_KEY": "judge-secret-of-this-test", "HF_TOKEN": "hub-secret-of-this-test", "WANDB_API_KEY": "w" * 40}
STEPS = 8
# It stands outside the job's folder, so Ray does not upload it.
FAR_REWARD = """
import os, pathlib, time

def vowels(completions, trainer_state, control):
    from helper import count

    assert all(name in os.environ for name in ("JUDGE_KEY", "HF_TOKEN", "WANDB_API_KEY"))
    assert os.environ["TORCH_CPP_LOG_LEVEL"] == "FATAL"
    while (pause := pathlib.Path(control, f"pause-{trainer_state.global_step}")).exists():
        pause.with_suffix(".reached").touch()
        time.sleep(0.1)
    return [count(completion[0]["content"]) for completion in completions]
"""
HELPER = """
import pathlib

def count(text):
    return sum(letter in (pathlib.Path(__file__).parent / "vowels.txt").read_text() for letter in text)
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, s3):
    with ray_cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.start_head(**s3, **KEYS, GRPO_OUTPUT_ROOT="s3://bucket/runs")
        cluster.add_node("--labels=ray.io/market-type=on-demand", apart=True)
        cluster.add_node("--labels=ray.io/market-type=spot", apart=True)
        yield cluster


@pytest.fixture(scope="module")
def judge():
    with scripted_server() as server:
        yield server


@pytest.fixture(scope="module")
def submit(cluster, judge, tiny_model):
    private = cluster.folder / "private"
    model = shutil.copytree(tiny_model, private / "model")
    for name, text in {"far.py": FAR_REWARD, "helper.py": HELPER, "vowels.txt": "aeiou"}.items():
        (private / name).write_text(text)
    (folder := private / "project").mkdir()
    (folder / "rubric.txt").write_text("Is it {answer}?")
    (folder / "rewards.py").write_text("from mine import letters")
    args = {"model": "m", "base_url": judge.url, "rubric_file": "rubric.txt", "api_key_env": "JUDGE_KEY"}
    rewards = [
        {"fn": "rewards.py:letters"},
        {"fn": f"{private}/far.py:vowels", "timeout_s": 900, "args": {"control": str(cluster.folder)}},
        {"fn": "judge", "name": "judged", "args": args | {"cache": "s3://bucket/verdicts"}},
    ]
    trl = {"num_generations": 4, "max_completion_length": 8, "max_steps": STEPS, "learning_rate": 0.01, "beta": 0.04}
    write_project(
        folder, model, rewards=rewards, trl=trl | {"save_steps": 2, "save_total_limit": 2, "report_to": "wandb"}
    )
    variables = {"env_vars": {"TORCH_CPP_LOG_LEVEL": "FATAL"}}

    def submit(*overrides):
        (folder / "edited").write_text(str(len(cluster.api("/api/jobs/"))))  # so each job has a new working copy
        return cluster.submit(
            folder, "train", "config.yaml", *overrides, options=["--runtime-env-json", json.dumps(variables)]
        )

    return submit


@pytest.fixture(scope="module")
def download(tmp_path_factory):
    def download(name):
        copy_files(locate(f"s3://bucket/runs/{name}"), folder := tmp_path_factory.mktemp(name))
        return folder

    return download


@pytest.fixture(scope="module")
def unbroken(submit, download):
    job = submit("output_dir=unbroken")
    return job, job.ends("SUCCEEDED"), download("unbroken")


def test_the_run_folder_is_on_s3_and_the_log_reads_as_text(unbroken):
    _, log, run = unbroken
    assert "s3://bucket/runs/unbroken" in log.splitlines()
    assert f"step 3/{STEPS}  reward" in log
    assert ("\x1b" not in log, "Traceback" not in log) == (True, True), log
    lines = read_lines(run / "metrics.jsonl")
    assert [line["step"] for line in lines] == list(range(STEPS + 1))
    assert {value for line in lines for key, value in line.items() if "reward_failures" in key} == {0}
    assert sorted(path.name for path in run.glob("checkpoints/*")) == ["checkpoint-6", "checkpoint-8"]
    kept = {str(path.relative_to(run / "reward_files")) for path in run.glob("reward_files/**/*.*")}
    assert {Path(name).name for name in kept} == {"far.py", "helper.py", "rewards.py", "mine.py", "rubric.txt"}
    base = json.loads((run / "model/adapter_config.json").read_text())["base_model_name_or_path"]
    assert base == yaml.safe_load((run / "config.yaml").read_text())["model"]


def test_keys_reach_their_users_and_stand_in_no_runtime_env_log_or_file(unbroken, cluster, judge):
    job, log, run = unbroken
    assert {seen.authorization for seen in judge.requests} == {f"Bearer {KEYS['JUDGE_KEY']}"}
    texts = [log, json.dumps([job.details, cluster.listed("actors"), cluster.listed("runtime_envs")])]
    files = [*run.rglob("*"), *Path(cluster.temporary).glob("ray/session_latest/logs/**/*")]
    for node in cluster.nodes[1:]:
        files += Path(f"/proc/{node.pid}/root{cluster.temporary}").glob("ray/session_2*/logs/**/*")
    texts += [file.read_bytes().decode("latin-1") for file in files if file.is_file()]
    assert not [key for key in (*KEYS.values(), S3_KEYS["AWS_SECRET_ACCESS_KEY"]) if any(key in text for text in texts)]


def test_the_jobs_variable_wins_over_the_runs_default(unbroken, cluster):
    actors = {actor["class_name"]: actor for actor in cluster.listed("actors")}
    for name in ("Generator", "RayTrainWorker"):
        assert json.loads(actors[name]["serialized_runtime_env"])["env_vars"]["TORCH_CPP_LOG_LEVEL"] == "FATAL"
    assert json.loads(actors["Generator"]["serialized_runtime_env"])["env_vars"]["OMP_NUM_THREADS"] == "2"


@pytest.mark.long
def test_after_any_loss_the_run_ends_with_the_bits_of_an_unbroken_one(unbroken, cluster, submit, download, judge):
    pauses = [cluster.folder / f"pause-{step}" for step in range(1, STEPS)]
    for pause in pauses:
        pause.touch()
    asked = len(judge.requests)

    def at_step(job, step, strike):
        """The reward holds the run after that step's update."""
        job.reaches(pauses[step - 1].with_suffix(".reached").exists)
        strike()
        pauses[step - 1].unlink(missing_ok=True)

    def kill(title):
        processes = cluster.processes(title)
        assert processes
        for process in processes:
            process.kill()

    def kill_in_a_weight_update():
        (generator,) = cluster.processes("ray::Generator")
        generator.suspend()
        since_ms = time.time() * 1000
        pauses[1].unlink()
        # Ray lists no calls to a generator. The coordinator passes a shard on as soon as it has received it.
        wait_until(
            lambda: any(
                (task["end_time_ms"] or 0) > since_ms for task in cluster.listed("tasks", "LearnerGroup.receive")
            )
        )
        generator.kill()

    def kill_a_node():
        (learner,) = cluster.processes("ray::RayTrainWorker")
        kill_tree(cluster.node_of(learner))
        cluster.add_node("--labels=ray.io/market-type=on-demand", apart=True)

    job = submit("output_dir=broken")
    at_step(job, 1, lambda: (kill("ray::Generator"), kill("ray::RewardWorker")))
    at_step(job, 2, kill_in_a_weight_update)
    (cluster.folder / "die-in-checkpoint-4").touch()
    at_step(job, 3, lambda: None)
    job.reaches(lambda: "Resuming from step 2" in job.log)
    pauses[3].with_suffix(".reached").unlink(missing_ok=True)  # the run had gone on while the checkpoint was written
    at_step(job, 4, lambda: kill("ray::LearnerGroup"))
    at_step(job, 5, kill_a_node)
    second = submit("output_dir=broken")
    assert "another run is using s3://bucket/runs/broken" in second.ends("FAILED")
    at_step(job, 6, lambda: psutil.Process(int(job.details["driver_info"]["pid"])).kill())
    log = job.ends("FAILED")
    assert log.count("A generator was lost") >= 2, log
    assert log.count("The attempt has ended") == 3, log
    assert not (cluster.folder / "die-in-checkpoint-4").exists()

    job = submit("output_dir=broken")
    job.reaches(pauses[6].with_suffix(".reached").exists)
    cluster.ray_job("stop", "--no-wait", job.name)
    assert "Step 7 is saved" in job.ends("STOPPED")
    pauses[6].unlink()
    assert "Resuming from step 7" in submit("output_dir=broken").ends("SUCCEEDED")

    run = download("broken")
    assert_same_run(run, unbroken[2], but="judges/")
    assert sorted(path.name for path in run.glob("checkpoints/*")) == ["checkpoint-7", "checkpoint-8"]
    assert len(judge.requests) == asked  # the cache is shared between jobs
    runs = {path.name.rpartition("-")[2] for path in cluster.folder.glob("home/wandb/offline-run-*")}
    assert runs == {yaml.safe_load((each / "config.yaml").read_text())["run"]["id"] for each in (run, unbroken[2])}


@pytest.mark.long
def test_an_environment_runs_on_another_node_than_the_rewards_that_read_it(cluster, agent_model):
    folder = cluster.folder / "private/agent"
    folder.mkdir(parents=True)
    pools = {"environment_pool": "on-demand", "reward_pool": "spot"}
    pools = {section: {"labels": {"ray.io/market-type": kind}} for section, kind in pools.items()}
    write_agent_project(folder, agent_model, environment=True, **pools)
    cluster.submit(folder, "train", "config.yaml", "output_dir=agent").ends("SUCCEEDED")
    last = json.loads((locate("s3://bucket/runs/agent") / "metrics.jsonl").read_bytes().splitlines()[-1])
    assert last["rewards/few_calls"] == pytest.approx(-last["tools/call_frequency"] / 10)
    assert last["rewards/Desk"] > 0


@pytest.mark.long
def test_a_sweep_runs_as_a_job_with_its_folder_on_s3_and_so_does_its_best_config(cluster, tiny_model, tmp_path):
    folder = cluster.folder / "private/sweep"
    folder.mkdir()
    # Both trials run to the end, and neither can fall below a base model that gets nothing right.
    ranking = {"early_stopping": "none", "metric": "eval/rewards/correctness"}
    write_project(folder, tiny_model, tune={"space": {"learning_rate": [0.01, 0.03]}, "max_concurrent": 2} | ranking)
    log = cluster.submit(folder, "config.yaml", "output_dir=sweep", module="tune").ends("SUCCEEDED")
    assert "2 at a time" in log
    stored = locate("s3://bucket/runs/sweep")
    rows = list(csv.DictReader((stored / "trials.csv").read_bytes().decode().splitlines()))
    assert sorted(row["trial"] for row in rows if row["rank"]) == ["trial-001", "trial-002"]

    (folder / "notes.txt").write_text("With this, the next job has another copy of the folder.")
    cluster.submit(folder, "train", "s3://bucket/runs/sweep/best.yaml").ends("SUCCEEDED")
    for name in ("best", rows[0]["trial"]):
        copy_files(stored / name, tmp_path / name)
    torch.testing.assert_close(weights(tmp_path / "best"), weights(tmp_path / rows[0]["trial"]))
