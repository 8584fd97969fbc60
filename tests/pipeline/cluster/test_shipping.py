"""What has to be right for a config to run unchanged as a job."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from ray import cloudpickle

from actors.errors import advice
from actors.runtime.driver_files import FileBundle
from actors.runtime.placement import Placement
from actors.runtime.scratch import scratch_folder
from actors.runtime.storage import locate
from actors.scoring.config import RewardConfig
from pipeline.cluster.autoscaler import _read, most_gpus, nodes_to_come
from pipeline.cluster.hardware import Node, misfit
from pipeline.config.load import load_config
from pipeline.config.ray_job import users_variable
from pipeline.inputs.reward_files import files_to_keep, named_data, sources


def test_a_rewards_helpers_and_data_are_found_and_only_its_code_is_kept(tmp_path):
    files = {
        "mine.py": "import json, rewards\ndef f():\n    from lib.a import x\n    import beside\n    open('key.txt')",
        "beside.py": "import mine; WORDS = 'lists', '\\ud800', '\\0'",
        "lib/__init__.py": "",
        "lib/a.py": "from . import b",
        "lib/b.py": "",
        "lists/nouns.txt": "",
        "lists/run/metrics.jsonl": "",
        "key.txt": "",
        "unused.py": "",
        "json/data.py": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    rewards, search_path = [RewardConfig(fn=f"{tmp_path}/mine.py:f")], [str(Path(__file__).parents[3])]
    code = ["beside.py", "lib/__init__.py", "lib/a.py", "lib/b.py", "mine.py"]
    assert sources(rewards, search_path) == [tmp_path / name for name in code]
    assert named_data(sources(rewards, search_path), tmp_path) == [tmp_path / "key.txt", tmp_path / "lists/nouns.txt"]
    assert [name for name, _ in files_to_keep(rewards, search_path).values()] == [f"reward_files/{n}" for n in code]


@pytest.mark.parametrize("is_checkout", [False, True])
def test_another_checkout_of_ray_grpo_is_not_the_rewards_code(tmp_path, is_checkout):
    names = ["mine.py", "pipeline/__init__.py", *["actors/generation/router.py"] * is_checkout]
    for file in (tmp_path / name for name in names):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("import pipeline")
    found = sources([RewardConfig(fn=f"{tmp_path}/mine.py:f")], [str(tmp_path)])
    assert found == [tmp_path / name for name in names[: 1 if is_checkout else 2]]


@pytest.mark.parametrize(
    ("root", "given", "expected"),
    [
        ("s3://bucket/all/?region=x", "./runs/a", "s3://bucket/all/runs/a?region=x"),
        ("/shared", "runs/a", "/shared/runs/a"),
        ("/shared", "/own/a", "/own/a"),
        ("/shared", "gs://bucket/a", "gs://bucket/a"),
        ("", "file:///own/a%20b", "/own/a b"),
    ],
)
def test_a_relative_output_dir_is_below_the_clusters_root(monkeypatch, root, given, expected):
    monkeypatch.setenv("GRPO_OUTPUT_ROOT", root)
    config = load_config({"model": "a/b", "data": {"train": "c/d"}, "rewards": ["correctness"], "output_dir": given})
    assert config.plain()["output_dir"] == expected


@given(st.text("abc/+=:", min_size=1), st.lists(st.text("xyz-.", min_size=1), min_size=1))
def test_a_uri_keeps_its_query_and_never_shows_its_credentials(secret, names):
    place = locate(f"s3://me:{secret}@bucket/run?scheme=http") / "/".join(names)
    assert (str(place), repr(place)) == (f"s3://bucket/run/{'/'.join(names)}?scheme=http",) * 2
    assert (place.name, place.parent / place.name) == (names[-1], place)


def test_a_node_does_not_take_another_model_of_the_same_size_for_the_drivers(tmp_path):
    (tmp_path / "model.safetensors").write_bytes(bytes(10**6))
    bundle = FileBundle.of_model(tmp_path)
    assert bundle.is_here()
    (tmp_path / "model.safetensors").write_bytes(bytes(990_000) + b"1" * 10_000)
    assert not bundle.is_here()


def test_a_run_folder_as_the_config_goes_on_where_it_is_now_and_shows_no_credentials(tmp_path):
    cache = {"fn": "judge", "args": {"cache": "s3://me:secret@bucket/cache"}}
    values = {"model": "a/b", "data": {"train": "c/d"}, "rewards": [cache], "output_dir": "/before"}
    (tmp_path / "config.yaml").write_text(json.dumps(values | {"run": {"format_version": 1}}))
    plain = load_config(tmp_path).plain()
    assert (plain["output_dir"], plain["rewards"][0]["args"]) == (str(tmp_path), {"cache": "s3://bucket/cache"})


def test_in_a_job_only_its_own_variables_are_the_users(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    for variables, expected in (({}, ""), ({"OMP_NUM_THREADS": "3"}, "3")):
        monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", json.dumps({"runtime_env": {"env_vars": variables}}))
        assert users_variable("OMP_NUM_THREADS") == expected


@pytest.mark.parametrize(
    ("role", "room"),
    [
        (Placement(3, 1, 1), None),
        (Placement(4, 1, 1), 3),
        (Placement(2, 1, 2), 1),
        (Placement(3, 1, 1, accelerator_type="L4"), 1),
        (Placement(1, 1, 1, accelerator_type="A100"), 0),
        (Placement(9, 1, labels={"zone": "in(a, c)"}), 4),
        (Placement(9, 1, labels={"zone": "!a"}), 8),
        (Placement(9, 1, labels={"zone": "!in(a,b)"}), 4),
    ],
)
def test_roles_fit_by_node_accelerator_and_label(role, room):
    nodes = [Node(4, 1, frozenset({"L4"}), {"zone": "a"}), Node(4, 2, frozenset({"H100"}), {"zone": "b"}), Node(4, 0)]
    expected = None if room is None else f"role {role}, and beside the rest there is room for {room}"
    assert misfit({"role": role}, nodes) == expected


def test_the_autoscaler_can_add_what_is_not_up_yet():
    kinds = {
        "head": {"resources": {"CPU": 0}},
        "gpu": {"resources": {"CPU": 8, "GPU": 1, "accelerator_type:L4": 1}, "max_workers": 3},
        "cpu": {"resources": {"CPU": 4}, "labels": {"a": "b"}},
    }
    config = {"available_node_types": kinds, "head_node_type": "head", "max_workers": 5}
    coming = nodes_to_come(config, [Node(0, 0), Node(8, 1, frozenset({"L4"}))])
    assert coming == [Node(8, 1, frozenset({"L4"}), {}, False)] * 2 + [Node(4, 0, frozenset(), {"a": "b"}, False)] * 5
    assert (most_gpus(config, coming), most_gpus(config | {"max_workers": 1}, coming)) == (2, 1)


def test_real_errors_of_memory_and_disk_get_advice():
    import torch
    from safetensors.torch import save_file

    def caught(action):
        with pytest.raises(Exception) as raised:
            action()
        return advice(raised.value, "Lower it")

    assert "Memory ran out. Lower it." in caught(lambda: torch.empty(2**60, dtype=torch.uint8))
    assert "Memory ran out" in advice(torch.OutOfMemoryError("CUDA out of memory."), "")
    assert "A disk is full" in caught(lambda: torch.save(torch.ones(10_000), "/dev/full"))
    assert "A disk is full" in caught(lambda: Path("/dev/full").write_text("a"))
    assert caught(lambda: save_file({"a": 1}, "unused")) == ""


def test_a_scratch_folder_is_cleared_away_once_its_owner_is_gone(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with scratch_folder() as left:
        pass
    left.mkdir()
    with scratch_folder() as first, scratch_folder() as second:
        assert set(tmp_path.iterdir()) == {first, second}
    assert not list(tmp_path.iterdir())


def test_the_autoscalers_config_is_read_in_a_worker_beside_a_users_pipeline_py(tmp_path):
    (tmp_path / "pipeline.py").touch()
    script = "import pickle, sys; print(pickle.load(sys.stdin.buffer)('0'))"
    read = subprocess.check_output([sys.executable, "-c", script], input=cloudpickle.dumps(_read), cwd=tmp_path)
    assert read == b"{}\n"
