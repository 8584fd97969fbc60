"""The trackers' own readers find what a run has logged."""

import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from transformers import TrainerState
from transformers.integrations import integration_utils

import pipeline
from actors.errors import InputError, RunError
from pipeline import GRPOConfig, GRPOTrainer
from pipeline.monitor.integrations import ConfigArguments, integration_callbacks
from pipeline.monitor.tracking import tracking
from tests.projects import read_lines
from tests.recordings import attempt, config_for

# The trackers are imported where they are used, because the vLLM environment collects this file and lacks them.

SECRET = "swordfish-0123"


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/mlflow.db"


@pytest.fixture
def client(database, tmp_path, monkeypatch):
    """MLflow's reader. Each test has an experiment of its own."""
    import mlflow

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", database)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", tmp_path.name)
    monkeypatch.setattr(mlflow.tracking.fluent, "_active_experiment_id", None)
    yield mlflow.MlflowClient(database)
    os.environ.pop("MLFLOW_EXPERIMENT_ID", None)  # set_experiment sets it


def mlflow_runs(client):
    import mlflow

    mlflow.flush_async_logging()
    return client.search_runs([client.get_experiment_by_name(os.environ["MLFLOW_EXPERIMENT_NAME"]).experiment_id])


def in_mlflow(client, run, name):
    """By step, the value that was logged last."""
    history = sorted(client.get_metric_history(run.info.run_id, name), key=lambda each: each.timestamp)
    return {each.step: each.value for each in history}


def in_tensorboard(folder, name):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return [(event.step, event.value) for event in EventAccumulator(str(folder)).Reload().Scalars(name)]


def config_with(folder, *trackers, **trl):
    return config_for(folder, trl={"max_steps": 9, "report_to": list(trackers)} | trl)


@pytest.mark.slow
def test_a_resumed_run_is_one_curve_with_the_values_of_metrics_jsonl(project, in_process, client):
    (project / "mine.py").write_text("def size(completions, api_key): return [len(str(c)) for c in completions]")
    keys = [f"rewards=[{{fn: 'mine.py:size', args: {{api_key: {SECRET}}}}}]", "trl.report_to=[tensorboard, mlflow]"]
    pipeline.train("config.yaml", [*keys, "trl.max_steps=1"])
    lines = read_lines(pipeline.train("config.yaml", [*keys, "trl.max_steps=2"]) / "metrics.jsonl")
    (run,), (folder,) = mlflow_runs(client), project.glob("run/runs/*")
    for ours, board, flow in (("reward", "train/reward", "reward"), ("eval/reward", "eval/reward", "eval_reward")):
        expected = {line["step"]: line[ours] for line in lines if ours in line}
        assert in_mlflow(client, run, flow) == expected
        assert in_tensorboard(folder, board) == [(step, pytest.approx(value)) for step, value in expected.items()]
    assert (run.info.status, run.data.params["trl.learning_rate"]) == ("FINISHED", "0.01")
    assert run.data.params["rewards.0.args.api_key"] == "<masked secret>"
    assert not any(SECRET.encode() in file.read_bytes() for file in folder.iterdir())


def test_a_script_logs_through_the_same_callbacks(tiny_model, tmp_path, in_process, client):
    import mlflow

    def train(steps, **options):
        small = {"per_device_train_batch_size": 2, "num_generations": 2, "max_completion_length": 4, "logging_steps": 1}
        args = GRPOConfig("out", max_steps=steps, report_to=["tensorboard", "mlflow"], logging_dir="board", **small)
        trainer = GRPOTrainer(str(tiny_model), lambda completions: [0, 1], args, [{"prompt": "one"}])
        trainer.train(**options)
        return trainer

    train(1)
    mlflow.tracking.fluent._active_experiment_id = None  # as in a new process
    del os.environ["MLFLOW_EXPERIMENT_ID"]
    train(2, resume_from_checkpoint=True).log({"afterwards": 7})
    (run,) = mlflow_runs(client)
    assert (in_mlflow(client, run, "afterwards"), mlflow.active_run()) == ({2: 7}, None)
    assert in_mlflow(client, run, "reward") == {1: 0.5, 2: 0.5}
    assert in_tensorboard(tmp_path / "board", "train/reward") == [(1, 0.5), (2, 0.5)]


def test_a_scripts_own_mlflow_run_is_used_but_not_one_that_an_error_left_open(client):
    import mlflow

    def begin():
        (callback,) = integration_callbacks(["mlflow"], None)
        callback.on_train_begin(ConfigArguments("out"), TrainerState(), None)
        return callback, mlflow.active_run().info.run_id

    with mlflow.start_run() as own:
        callback, used = begin()
        callback.on_train_end(None, None, None)
        assert used == own.info.run_id == mlflow.active_run().info.run_id
    (_, interrupted), (callback, second) = begin(), begin()
    callback.on_train_end(None, None, None)
    assert [client.get_run(each).info.status for each in (interrupted, second)] == ["KILLED", "FINISHED"]


def test_what_trackers_record_of_a_script_has_no_secret():
    secrets = {"rewards.0.args.api_key": "marlin-4567", "rewards.1.args.api_key": "short", "a.credentials.user": "bo"}
    args = GRPOConfig(hub_token="hf_mine", overrides=[*map("=".join, secrets.items()), "learners.count=2"])
    recorded = json.loads(args.to_json_string())
    assert recorded["overrides"] == [*(f"{key}=<masked secret>" for key in secrets), "learners.count=2"]
    assert "hf_mine" not in str(recorded)


def test_a_scripts_curves_outlast_its_job_and_go_on_in_the_next(tmp_path, client, monkeypatch):
    monkeypatch.setenv("GRPO_OUTPUT_ROOT", str(tmp_path / "root"))
    for step in (1, 2):
        (job := tmp_path / f"runtime_resources/working_dir_files/_ray_pkg_{step}").mkdir(parents=True)
        monkeypatch.chdir(job)
        for callback in integration_callbacks(["tensorboard", "mlflow"], None):
            callback.on_train_begin(ConfigArguments("out"), TrainerState(global_step=step - 1), None)
            callback.on_log(None, TrainerState(global_step=step), None, {"reward": step})
            callback.on_train_end(None, None, None)
    (run,) = mlflow_runs(client)
    assert in_mlflow(client, run, "reward") == {1: 1, 2: 2}
    assert in_tensorboard(tmp_path / "root/out/runs/1", "train/reward") == [(1, 1), (2, 2)]


def test_steps_that_are_done_again_replace_their_first_values(tmp_path, client):
    config = config_with(tmp_path / "run", "tensorboard", "mlflow")
    with pytest.raises(RunError), tracking(config, "id") as track:
        for step, value in ((1, 1), (2, 1), (3, 1), (2, 2), (3, 2), (4, 2)):  # A worker is lost after step 3.
            track(step, {"reward": value, "kl": None})
        raise RunError("out of memory")
    assert mlflow_runs(client)[0].info.status == "FAILED"
    with tracking(config, "id", first_step=2) as track:
        track(3, {"reward": 3})
    assert in_tensorboard(tmp_path / "run/runs/1", "train/reward") == [(1, 1), (2, 2), (3, 3)]
    assert in_mlflow(client, mlflow_runs(client)[0], "reward") == {1: 1, 2: 2, 3: 3, 4: 2}

    with tracking(config, "starts over") as track:
        track(1, {"reward": 4})
    assert (in_tensorboard(tmp_path / "run/runs/2", "train/reward"), len(mlflow_runs(client))) == ([(1, 4)], 2)


def test_trials_in_threads_keep_their_own_runs_across_a_pause(tmp_path, client):
    together = threading.Barrier(2, timeout=120)

    def trial(number, step):
        config = config_with(tmp_path / f"trial-{number}", "tensorboard", "mlflow", logging_dir=str(tmp_path / "all"))
        with attempt(config, first_step=step - 1, group="sweep") as made:
            together.wait()
            made.train({"reward": 10 * number + step})
            together.wait()

    for step in (1, 2):
        with ThreadPoolExecutor(2) as threads:
            list(threads.map(trial, (1, 2), (step, step)))
    runs = {run.info.run_name: in_mlflow(client, run, "reward") for run in mlflow_runs(client)}
    assert runs == {"sweep-trial-1-abc123": {1: 11, 2: 12}, "sweep-trial-2-abc123": {1: 21, 2: 22}}
    assert in_tensorboard(tmp_path / "all/trial-2", "train/reward") == [(1, 21), (2, 22)]


def test_trackio_has_each_trial_by_step(tmp_path):
    from trackio.sqlite_storage import SQLiteStorage

    def trial(number, step):
        with tracking(config_with(tmp_path / f"t{number}", "trackio"), "id", "sweep", step - 5) as track:
            track(step, {"reward": 10 * number + step})

    for step in (5, 10):
        with ThreadPoolExecutor(2) as threads:
            list(threads.map(trial, (1, 2), (step, step)))
    for number in (1, 2):
        logs = SQLiteStorage.get_logs("ray-grpo", f"sweep-t{number}-id")
        assert [(each["step"], each["train/reward"]) for each in logs] == [(n, 10 * number + n) for n in (5, 10)]


def test_a_tracker_that_fails_does_not_end_the_run(tmp_path, client, monkeypatch, caplog):
    def refuse(**_):
        raise ConnectionError("the server is gone")

    monkeypatch.setattr("mlflow.log_metrics", refuse)
    with tracking(config_with(tmp_path / "run", "mlflow", "tensorboard"), "id") as track:
        for step in (1, 2):
            track(step, {"reward": 1})
    assert caplog.text.count("MLflow has stopped recording") == 1
    assert len(in_tensorboard(tmp_path / "run/runs/1", "train/reward")) == 2


def test_a_tracker_that_is_missing_or_cannot_start_is_refused(tmp_path, client, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nothing://here")
    with pytest.raises(InputError, match="MLflow cannot start"), tracking(config_with(tmp_path, "mlflow"), "id"):
        pass
    monkeypatch.setattr(integration_utils, "is_mlflow_available", lambda: False)
    with (
        pytest.raises(InputError, match=r"report_to 'mlflow'.*Install it"),
        tracking(config_with(tmp_path, "mlflow"), ""),
    ):
        pass


@pytest.mark.slow
def test_a_learner_imports_no_tracker():
    code = """if True:
        import sys
        from actors.learning.worker import import_trainer
        import_trainer()
        assert "trl.trainer.grpo_trainer" in sys.modules
        assert not {"wandb", "mlflow", "trackio"} & sys.modules.keys()"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_by_default_no_tracker_is_even_imported(tmp_path):
    code = """if True:
        import sys
        from pipeline.config.load import load_config
        from pipeline.monitor.tracking import tracking
        with tracking(load_config({"model": "m", "data": {"train": "d"}, "rewards": ["length"]}), "id") as track:
            track(1, {"reward": 1})
        assert not {"wandb", "mlflow", "trackio", "tensorboard"} & sys.modules.keys()"""
    subprocess.run([sys.executable, "-c", code], check=True)
