"""A run folder and a judge's files on a real S3 server."""

import json
import shutil
import uuid
from types import SimpleNamespace

import pyarrow
import pytest
import torch
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

import pipeline
from actors.errors import InputError
from actors.model.tensor_files import open_pickles
from actors.runtime.storage import copy_files, listing, locate, write_with
from pipeline.cli import app
from pipeline.cluster import judge_storage
from pipeline.config.load import load_config
from pipeline.inputs.prepare import prepare
from pipeline.inputs.reward_files import files_to_keep
from pipeline.inputs.schedule import TrainingPosition
from pipeline.run_folder.remote import open_run_folder
from pipeline.run_folder.resume import find_start
from tests.judges import scripted_server
from tests.projects import write_lines, write_project
from tests.stored_runs import learner_writes
from tests.tiny import save_model

pytestmark = [pytest.mark.cluster, pytest.mark.usefixtures("s3")]


@pytest.fixture
def uri():
    return f"s3://bucket/{uuid.uuid4().hex}"


def train_to_step_3(job):
    """Checkpoints 1 to 3 are committed, and 4 is torn."""
    folder, files = open_run_folder(job.config.output_dir), files_to_keep(job.rewards, job.config.search_path)
    with (
        folder.locked(),
        folder.attempt(job.config.plain() | {"run": find_start(folder, job).record()}, TrainingPosition(), files),
    ):
        for step in (1, 2, 3, 4):
            folder.add_metrics(step, {"reward": step})
            folder.write_completions("train", step, [{}])
            learner_writes(folder, step)
            if step < 4:
                folder.commit_checkpoint(TrainingPosition(step, step, 4 * step), keep=2)


def test_a_torn_checkpoint_is_invisible_and_is_cleared_away(project, uri):
    train_to_step_3(job := prepare(load_config("config.yaml", [f"output_dir={uri}"])))
    folder = open_run_folder(locate(uri))
    with folder.locked():
        start = find_start(folder, job)
        assert start.cursor.step == 3
        with folder.attempt(job.config.plain() | {"run": start.record()}, start.cursor):
            assert (folder.path / "completions/train-000004.jsonl").is_file()  # until this attempt has a step to record
            folder.begin()
            assert not folder.holds_final_model()
            folder.export_model()
            assert folder.holds_final_model()
    files = {name for name, size in listing(folder.path, recursive=True).items() if size}
    assert {name.split("/")[1] for name in files if name.startswith("checkpoints/")} == {"checkpoint-2", "checkpoint-3"}
    assert {"completions/train-000003.jsonl", "model/adapter_config.json"} <= files
    assert not {"completions/train-000004.jsonl", "model/optimizer.pt"} & files
    assert [json.loads(line)["step"] for line in (folder.path / "metrics.jsonl").read_bytes().splitlines()] == [1, 2, 3]
    assert not [name for name in files if name.startswith(".lease")]


def test_a_large_upload_queues_little_and_is_read_back_in_parts(uri):
    file, tensor, queued = locate(uri) / "optimizer.pt", torch.arange(50_000_000).view(-1, 1000), []

    def write(stream):
        def noting(data):
            stream.write(data)
            queued.append(pyarrow.total_allocated_bytes())

        torch.save(tensor, SimpleNamespace(write=noting, flush=stream.flush))

    before = pyarrow.total_allocated_bytes()
    write_with(file, write)
    assert max(queued) - before < 100e6 < tensor.nbytes / 3
    ((_, piece),) = open_pickles([file])[0].pieces(range(40_000, 40_010))
    assert torch.equal(piece.read(), tensor[40_000:40_010])


@pytest.mark.long
def test_sharded_learners_save_a_whole_model_there_and_a_single_one_goes_on(tmp_path, uri, monkeypatch):
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "initializer_range": 0.02}  # enough for several files
    monkeypatch.chdir(write_project(tmp_path, save_model(tmp_path / "model", **sizes), lora=None, output_dir=uri))
    same = ["trl.beta=0.1", "trl.learning_rate=1e-4", "trl.save_steps=1", "trl.save_total_limit=2", "data.eval=null"]
    pipeline.train("config.yaml", [*same, "trl.max_steps=3", "learners={count: 2, strategy: fsdp}"])
    stored = listing(locate(uri), recursive=True)
    assert listing(locate(uri) / "checkpoints").keys() == {"checkpoint-2", "checkpoint-3"}
    assert "model/model.safetensors.index.json" in stored
    assert any(name.startswith("checkpoints/checkpoint-3/optimizer-00002-of-") for name in stored)
    assert CliRunner().invoke(app, ["export", uri, "exported"]).exit_code == 0

    pipeline.train("config.yaml", [*same, "trl.max_steps=4"])
    copy_files(locate(uri), tmp_path / "run")
    assert [file.name for file in tmp_path.glob("run/model/*.safetensors*")] == ["model.safetensors"]
    folders = ("model", "exported", "run/checkpoints/checkpoint-3", "run/model")
    base, exported, third, last = (AutoModelForCausalLM.from_pretrained(name).lm_head.weight for name in folders)
    assert torch.equal(exported, third)
    assert 0 < (last - third).norm() < (third - base).norm()
    optimiser = torch.load(tmp_path / "run/checkpoints/checkpoint-4/optimizer.pt")
    assert {state["step"].item() for state in optimiser["state"].values()} == {4}


def test_the_folder_is_usable_by_its_uri_where_the_project_is_not(project, uri, tmp_path_factory, monkeypatch):
    (project / "mine.py").write_text("from lib.count import letters")
    (project / "lib").mkdir()
    (project / "lib/count.py").write_text("def letters(completions): return [1] * len(completions)")
    train_to_step_3(prepare(load_config("config.yaml", [f"output_dir={uri}"])))
    elsewhere = tmp_path_factory.mktemp("elsewhere")
    for name in ("train.jsonl", "eval.jsonl"):
        shutil.move(project / name, elsewhere)
    monkeypatch.chdir(elsewhere)
    monkeypatch.setenv("HOME", str(elsewhere))
    shutil.rmtree(project)

    job, folder = (
        prepare(load_config(uri, ["data.train=train.jsonl", "data.eval=eval.jsonl"])),
        open_run_folder(locate(uri)),
    )
    with folder.locked():
        assert find_start(folder, job).cursor.step == 3
    assert job.rewards[0].fn.startswith(str(elsewhere))


def test_a_lease_holds_and_a_bucket_out_of_reach_is_refused_without_its_key(uri, s3, monkeypatch):
    with open_run_folder(locate(uri)).locked(), pytest.raises(InputError, match="another run is using"):  # noqa: SIM117
        with open_run_folder(locate(uri)).locked():
            pass
    monkeypatch.setattr("actors.runtime.storage._PAUSES_S", ())
    wrong = f"s3://me:wrong-secret@bucket/run?endpoint_override={s3['AWS_ENDPOINT_URL']}&region=us-east-1"
    with (
        pytest.raises(InputError, match=r"s3://bucket/run.* cannot be used") as refusal,
        open_run_folder(locate(wrong)).locked(),
    ):
        pass
    assert "wrong-secret" not in str(refusal.value)


def test_a_judges_budget_and_cache_live_at_the_uri(project, tiny_model, local_ray, uri, monkeypatch):
    monkeypatch.setattr(judge_storage, "_MOST_SHARDS", 1)
    with scripted_server() as server:
        args = {"model": "m", "base_url": server.url, "rubric": "Good?", "budget_calls": 3}
        write_project(project, tiny_model, output_dir=uri, rewards=[{"fn": "judge", "args": args}])

        def score(*texts):
            write_lines(project / "rows.jsonl", [{"question": "q", "completion": text} for text in texts])
            return CliRunner().invoke(app, ["score", "config.yaml", "rows.jsonl"], catch_exceptions=False).exit_code

        assert [score("a", "b"), score("a", "c", "d"), score("a", "b")] == [0, 1, 0]
    assert len(server.requests) == 3
    (shard,) = (name for name in listing(locate(uri) / "judge") if name.startswith("verdicts-"))
    saved = json.loads((locate(uri) / "judge" / shard).read_bytes())
    assert (saved["format_version"], list(saved["verdicts"].values())) == (1, [0.1] * 3)
