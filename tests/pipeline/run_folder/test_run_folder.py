"""A run folder loses nothing, on a disk and on GCS."""

import json
import os
import shutil
import socket
import stat

import pytest
import torch
import yaml

import pipeline
from actors.errors import InputError, RunError
from actors.runtime import storage
from actors.runtime.storage import files_in, listing, locate
from pipeline.commands.trained_run import open_run
from pipeline.config.load import load_config
from pipeline.run_folder import checkpoint_files
from pipeline.run_folder.checkpoint_files import checkpoint_damage, model_damage
from tests.projects import snapshot
from tests.stored_runs import RELEASED, WEIGHTS, record_steps, start_of, step_in
from tests.tiny import nudge

NO_EVAL = "data.eval=null"


def names(checkpoints):
    return [checkpoint.name for checkpoint in checkpoints]


def cut(data):
    return data[: len(data) // 2]


def zeroed(data):
    return data[:200] + bytes(len(data) // 2) + data[200 + len(data) // 2 :]


DAMAGE = [
    ("optimizer.pt", cut),
    ("optimizer.pt", zeroed),
    ("scheduler.pt", lambda _: b""),
    ("rng_state.pth", cut),
    (WEIGHTS, lambda data: data[:-1]),
    (WEIGHTS, lambda data: bytes(len(data))),
    ("trainer_state.json", cut),
    ("adapter_config.json", cut),
    ("tokenizer.json", cut),
    ("cursor.json", cut),
    ("cursor.json", lambda _: b"[1, 2]"),
    ("cursor.json", lambda _: b"{}"),
    ("cursor.json", lambda data: json.dumps(json.loads(data) | {"position": "8"}).encode()),
    ("cursor.json", lambda data: json.dumps(json.loads(data) | {"step": 7}).encode()),
    ("cursor.json", lambda data: json.dumps(json.loads(data) | {"reward_states": {"a": "?"}}).encode()),
    *((name, None) for name in (WEIGHTS, "adapter_config.json", "optimizer.pt", "cursor.json")),
]


@pytest.mark.parametrize("written_by", ["the first release", "this one"])
@pytest.mark.parametrize(("name", "change"), DAMAGE)
def test_damage_is_found_and_named(tmp_path, written_by, name, change):
    checkpoint = shutil.copytree(RELEASED, tmp_path / RELEASED.name)
    if written_by == "this one":
        checkpoint_files.write_cursor(checkpoint, *checkpoint_files.read_cursor(checkpoint))
    assert checkpoint_damage(checkpoint) is None
    file = checkpoint / name
    file.write_bytes(change(file.read_bytes())) if change else file.unlink()
    assert name.removeprefix("adapter_model") in checkpoint_damage(checkpoint)


def test_files_too_large_to_read_are_checked_by_size_and_structure(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint_files, "_MAX_CHECKSUM_BYTES", 0)
    checkpoint = shutil.copytree(RELEASED, tmp_path / RELEASED.name)
    checkpoint_files.write_cursor(checkpoint, *checkpoint_files.read_cursor(checkpoint))
    assert checkpoint_damage(checkpoint) is None
    (checkpoint / "optimizer.pt").write_bytes(bytes((checkpoint / "optimizer.pt").stat().st_size))
    assert checkpoint_damage(checkpoint) == "optimizer.pt is unreadable"


def test_a_missing_shard_is_damage(tmp_path, tiny_model):
    from transformers import AutoModelForCausalLM

    AutoModelForCausalLM.from_pretrained(tiny_model).save_pretrained(tmp_path, max_shard_size="20KB")
    assert model_damage(tmp_path) is None
    (shard := min(tmp_path.glob("model-*"))).unlink()
    assert model_damage(tmp_path) == f"it has no {shard.name}"


def test_a_damaged_checkpoint_is_set_aside_and_the_run_resumes_from_the_one_before(output_dir, caplog):
    folder = record_steps([2, 4], output_dir)
    torn = cut((folder.checkpoints()[-1] / WEIGHTS).read_bytes())
    (folder.checkpoints()[-1] / WEIGHTS).write_bytes(torn)
    assert start_of(NO_EVAL, output_dir).cursor.step == 2
    assert f"is damaged: {WEIGHTS} is cut short" in caplog.text
    with open_run(output_dir.partition("=")[2]) as run:
        assert (step_in(run.weights), run.cursor.step) == ({4}, 4)
    with pytest.raises(RunError, match="is left as it was"):
        folder.export_model()

    folder = record_steps([3], output_dir, export=False)
    assert names(folder.checkpoints()) == ["checkpoint-2", "checkpoint-3"]
    assert (folder.path / "checkpoints/damaged-checkpoint-4" / WEIGHTS).read_bytes() == torn
    assert step_in(folder.model) == {4}


def test_a_finished_run_whose_only_checkpoint_is_damaged_keeps_its_model(project):
    folder = record_steps([4])
    (folder.checkpoints()[0] / WEIGHTS).write_bytes(b"torn")
    before = snapshot(folder.path)
    pipeline.train("config.yaml", [NO_EVAL])
    with pytest.raises(InputError, match=r"checkpoint-4 is damaged.*no sound checkpoint"):
        pipeline.train("config.yaml", [NO_EVAL, "trl.max_steps=5"])
    assert snapshot(folder.path) == before


def test_an_older_model_does_not_pass_for_that_of_a_damaged_checkpoint(project):
    record_steps([2], "trl.max_steps=2")
    folder = record_steps([4], keep=1, export=False)
    (folder.checkpoints()[0] / WEIGHTS).write_bytes(b"torn")
    with pytest.raises(InputError, match="no sound checkpoint"):
        start_of(NO_EVAL)


def test_training_further_deletes_nothing_that_the_run_did_not_write(output_dir):
    folder = record_steps([2], output_dir, "trl.max_steps=2")
    added = ["model/notes/a.txt", "model/README.md", "model/model.safetensors", "checkpoints/checkpoint-2/scores.csv"]
    for name in (*added, "model/chat_template.jinja"):
        storage.atomic_write(folder.path / name, b"mine")

    folder = record_steps([3, 4], output_dir, keep=1)
    assert (step_in(folder.model), names(folder.checkpoints())) == ({4}, ["checkpoint-4"])
    for name in (*added, "model/chat_template.jinja.before-step-4"):
        assert (folder.path / name).read_bytes() == b"mine"
    assert (folder.model / "chat_template.jinja").read_bytes() == (RELEASED / "chat_template.jinja").read_bytes()
    assert set(listing(folder.path / "checkpoints")) == {"checkpoint-2", "checkpoint-4"}
    assert list(files_in(folder.path / "checkpoints/checkpoint-2")) == ["scores.csv"]
    assert start_of(NO_EVAL, output_dir).finished


def test_the_shards_of_an_older_model_are_the_runs_own(tmp_path):
    old, new = ["model-00001-of-00002.safetensors", "model.safetensors.index.json"], ["model.safetensors"]
    for name in (*(f"old/{name}" for name in [*old, "merged.safetensors"]), f"new/{new[0]}"):
        storage.atomic_write(tmp_path / name, b"")
    assert sorted(checkpoint_files.own_model_files(tmp_path / "old", tmp_path / "new")) == old


def test_an_interim_checkpoint_lasts_until_the_next_and_pushes_out_no_other(project):
    assert names(record_steps([1, 2, 3], keep=1, interim=[2, 3]).checkpoints()) == ["checkpoint-1", "checkpoint-3"]
    assert names(record_steps([4], keep=2).checkpoints()) == ["checkpoint-1", "checkpoint-4"]


def test_a_checkpoint_is_on_the_disk_before_it_shows_and_is_as_readable_as_the_files_beside_it(project, monkeypatch):
    synced, fsync = set(), os.fsync

    def noting(descriptor):
        if not (project / "run/checkpoints/checkpoint-4").exists():
            synced.add(os.fstat(descriptor).st_ino)
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", noting)
    folder = record_steps([4])
    files = [*folder.checkpoints()[0].iterdir(), folder.metrics.path]
    assert {file.stat().st_ino for file in files} <= synced
    modes = {stat.S_IMODE(file.stat().st_mode) for file in (*files, *folder.model.iterdir())}
    assert modes == {stat.S_IMODE((project / "config.yaml").stat().st_mode)}


def test_a_bucket_out_of_reach_is_refused_after_a_few_tries(project, monkeypatch):
    monkeypatch.setattr(storage, "_GCS_RETRY_S", 1)
    monkeypatch.setattr(storage, "_PAUSES_S", ())
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        uri = f"gs://anonymous@bucket/run?endpoint_override=127.0.0.1:{closed.getsockname()[1]}&scheme=http"
        with pytest.raises(InputError, match="cannot use the run's storage"):
            pipeline.train("config.yaml", [f"output_dir={uri}"])


def test_gcs_lists_and_removes_folders_as_a_disk_does(new_uri, tmp_path):
    for root in (tmp_path, locate(new_uri())):
        for name in ("a/b/c", "ab", "d/e"):
            storage.atomic_write(root / name, b"1")
        storage.remove_tree(root / "d")
        storage.remove_tree(root / "missing")
        assert listing(root) == {"a": None, "ab": 1}
        assert listing(root / "a", recursive=True) == {"b": None, "b/c": 1}


def test_starting_over_gets_a_new_id_and_resuming_keeps_it(project):
    first = record_steps([], export=False).saved_config()["run"]["id"]
    second = record_steps([2], "trl.learning_rate=0.1").saved_config()["run"]["id"]
    assert first != second == record_steps([4]).saved_config()["run"]["id"]


def test_the_base_may_move_but_not_change(project, tiny_model):
    from transformers import AutoModelForCausalLM

    record_steps([2])
    moved = shutil.copytree(tiny_model, project / "moved")
    assert start_of(NO_EVAL, "model=moved").cursor.step == 2
    record_steps([3], "model=moved")
    with torch.no_grad():
        nudge(AutoModelForCausalLM.from_pretrained(tiny_model), 0.05).save_pretrained(moved)
    with pytest.raises(InputError, match="does not hold the base model that this run started from"):
        start_of(NO_EVAL, "model=moved")


def test_an_edit_to_a_reward_is_named_with_its_step_and_both_files_are_kept(output_dir, project, caplog):
    first = (project / "mine.py").read_bytes()
    record_steps([2], output_dir, "trl.max_steps=2")
    (project / "mine.py").write_bytes(second := first.replace(b"/ 10", b"/ 20"))
    with pytest.raises(InputError, match=r"finished at step 2, before mine\.py changed.*Raise trl\.max_steps"):
        start_of(NO_EVAL, output_dir, "trl.max_steps=2")

    folder = record_steps([4], output_dir)
    assert "changed after step 2: mine.py was edited" in caplog.text
    assert folder.saved_config()["run"]["edits"] == [{"step": 2, "files": ["mine.py"]}]
    copies = folder.path / "reward_files"
    kept = {name: (copies / name).read_bytes() for name in files_in(copies, recursive=True)}
    assert kept == {"mine.py": second, "until-step-2/mine.py": first}
    assert start_of(NO_EVAL, output_dir).finished


def test_a_try_that_makes_no_step_changes_nothing(project, local_ray, monkeypatch):
    def cannot_start(*_):
        raise RunError("no worker starts.")

    folder = record_steps([2], "trl.max_steps=2")
    folder.metrics.add(3, {})
    (project / "mine.py").write_text("def letters(completions): return [0] * len(completions)")
    before = snapshot(folder.path)
    monkeypatch.setattr("pipeline.run.supervise", cannot_start)
    with pytest.raises(RunError, match="no worker starts"):
        pipeline.train("config.yaml")
    assert snapshot(folder.path) == before


def test_a_run_that_trained_and_has_no_model_fails(project, local_ray, monkeypatch):
    monkeypatch.setattr("pipeline.run._train", lambda prepared, context, start, folder, *_: folder.add_metrics(1, {}))
    with pytest.raises(RunError, match="has trained, but"):
        pipeline.train("config.yaml")


def test_a_jobs_model_and_rewards_outlive_its_folder(project, output_dir, tiny_model, tmp_path_factory, monkeypatch):
    (project / "mine.py").write_text("WORDS = open('words.txt').read()\ndef letters(completions): return []")
    (project / "words.txt").write_text("red blue")
    prepared = shutil.copytree(
        project, tmp_path_factory.mktemp("ray") / "runtime_resources/working_dir_files/_ray_pkg_1"
    )
    shutil.copytree(tiny_model, prepared / "base")
    (prepared / "base/keys.env").write_text("")
    monkeypatch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
    monkeypatch.chdir(prepared)
    folder = record_steps([2], output_dir, "model=base")
    monkeypatch.chdir(project)
    shutil.rmtree(prepared)

    run = output_dir.partition("=")[2]
    config = load_config(run)
    assert config.rewards[0].fn == f"{project}/mine.py:letters"
    assert set(os.listdir(config.model)) == set(os.listdir(tiny_model))
    for adapter in (folder.model, folder.checkpoints()[0]):
        base = json.loads((adapter / "adapter_config.json").read_bytes())["base_model_name_or_path"]
        assert base == ("./base" if run.startswith("gs://") else config.model)
    assert start_of(config=run).cursor.step == 2


def test_a_stored_config_of_the_first_release_did_not_ask_for_completions_in_wandb(tmp_path):
    values = {"model": "a/b", "data": {"train": "c/d"}, "rewards": ["correctness"], "trl": {"log_completions": True}}
    for record, expected in (({}, None), ({"digests": {}}, True)):
        (tmp_path / "config.yaml").write_text(yaml.safe_dump(values | {"run": {"format_version": 1} | record}))
        assert load_config(tmp_path).trl.log_completions is expected


@pytest.mark.parametrize("lost", ["model-00002-of-00002.safetensors", "optimizer-00001-of-00002.pt"])
def test_a_checkpoint_in_shards_is_whole_only_with_all_of_them(tmp_path, lost):
    checkpoint = shutil.copytree(RELEASED, tmp_path / RELEASED.name)
    cursor = checkpoint_files.read_cursor(checkpoint)
    for old, new in ((WEIGHTS, "model-{}-of-00002.safetensors"), ("optimizer.pt", "optimizer-{}-of-00002.pt")):
        shutil.copy(checkpoint / old, checkpoint / new.format("00001"))
        (checkpoint / old).rename(checkpoint / new.format("00002"))
    checkpoint_files.write_cursor(checkpoint, *cursor)
    assert checkpoint_damage(checkpoint) is None
    assert not [name for name in checkpoint_files.model_files(checkpoint) if "optimizer" in name]

    (checkpoint / lost).unlink()
    assert checkpoint_damage(checkpoint) == f"it has no {lost}"
    with pytest.raises(RunError, match=f"{lost} is not in"):  # as when a learner's node has a disk of its own there
        checkpoint_files.write_cursor(checkpoint, *cursor)


def test_a_file_is_held_to_the_checksum_that_it_was_given_under_an_earlier_limit(tmp_path, monkeypatch):
    checkpoint = shutil.copytree(RELEASED, tmp_path / RELEASED.name)
    checkpoint_files.write_cursor(checkpoint, *checkpoint_files.read_cursor(checkpoint))
    monkeypatch.setattr(checkpoint_files, "_MAX_CHECKSUM_BYTES", 0)
    assert checkpoint_damage(checkpoint) is None
    (checkpoint / WEIGHTS).write_bytes(zeroed((checkpoint / WEIGHTS).read_bytes()))
    assert checkpoint_damage(checkpoint) == f"{WEIGHTS} is not as it was written"


def test_resampling_may_change_when_a_run_resumes(project):
    record_steps([2])
    assert start_of("data.eval=null", "rollout.resample=2").cursor.step == 2
