"""What a reward knows reaches its workers, and nothing that the run writes."""

import functools
import json
import stat

import pytest
import yaml
from safetensors.torch import load

import pipeline
from actors import masking
from actors.errors import InputError
from actors.masking import MASK, masked
from actors.runtime.storage import files_in, locate
from actors.scoring.config import RewardConfig
from pipeline.cluster.shipping import pack
from pipeline.commands.trained_run import open_run
from pipeline.config.load import load_config
from pipeline.inputs.reward_files import edited_files, files_to_keep, reward_digests, secrets_in
from tests.projects import write_project
from tests.stored_runs import WEIGHTS, gcs_server, record_steps, start_of

NO_EVAL = "data.eval=null"
KEY = "rewards.0.args.api_key"
GRADER = """
import os
import helper

def grade(completions, api_key, max_tokens=1):
    assert api_key.startswith("in-args-")
    if len(completions) == 1 or completions[0] == max(completions, key=str):
        raise PermissionError(f"refused {api_key}, {helper.TOKEN}, {os.environ['GRADER_PASSWORD']}")
    return [len(set(completion[0]["content"])) for completion in completions]
"""


@pytest.fixture(autouse=True)
def _nothing_remembered(monkeypatch):
    monkeypatch.setattr(masking, "_remembered", set())


@pytest.fixture
def graded(project, tiny_model, monkeypatch):
    grader = {"fn": "grader.py:grade", "args": {"api_key": "in-args-0001", "max_tokens": 5}}
    write_project(project, tiny_model, rewards=[grader, "mine.py:letters"])
    (project / "grader.py").write_text(GRADER)
    (project / "grader.py").chmod(0o600)
    (project / "helper.py").write_text("TOKEN = 'in-helper-0001'")
    monkeypatch.setenv("GRADER_PASSWORD", "in-variable-0001")
    return project


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.py", "API_KEY: str = 'abc-123-xyz'"),
        ("a.py", "class A:\n    def __init__(self): self.token = 'abc-123-xyz'"),
        ("a.py", "Client(password='abc-123-xyz')"),
        ("a.py", "H = {'X-Api-Key': 'abc-123-xyz'}"),
        ("a.py", "def f(a, *, secret='abc-123-xyz'): pass"),
        ("a.py", "k = os.environ.get('MY_TOKEN', 'abc-123-xyz')"),
        ("a.py", "os.environ['MY_TOKEN'] = 'abc-123-xyz'"),
        ("a.py", "# see https://me:abc-123-xyz@host/"),
        (".env", "A=1\nexport MY_TOKEN='abc-123-xyz'"),
        ("settings.json", '{"token": "abc-123-xyz"}'),
        ("key.txt", "abc-123-xyz\n"),
    ],
)
def test_a_secret_in_a_file_is_found(name, text):
    assert secrets_in(name, text.encode()) == {"abc-123-xyz"}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.py", "API_KEY = os.environ['MY_API_KEY']; KEY = 'answer'; f(max_tokens=5, api_key='EMPTY', token='</s>')"),
        ("a.py", "SECRET_WORD = 'banana'; sorted(x, key=len); tokenizer = 'org/name-7b'"),
        ("schema.json", '{"properties": {"password": {"type": "string"}}}'),
        ("rubric.md", "Does it keep the secret: whatever happens?"),
    ],
)
def test_an_ordinary_file_holds_no_secret(name, text):
    assert secrets_in(name, text.encode()) == set()


def test_a_file_with_a_secret_is_not_copied_and_the_others_keep_their_mode(graded):
    copies = record_steps([2]).path / "reward_files"
    modes = {file.name: stat.S_IMODE(file.stat().st_mode) for file in copies.iterdir()}
    assert modes == {"grader.py": 0o600, "mine.py": stat.S_IMODE((graded / "mine.py").stat().st_mode)}


def test_a_masked_config_resumes_and_a_new_key_is_no_change(graded, caplog):
    args = record_steps([4]).saved_config()["rewards"][0]["args"]
    assert args == {"api_key": MASK, "max_tokens": 5}
    (graded / "helper.py").write_text("TOKEN = 'in-helper-0002'")
    caplog.clear()
    assert start_of(NO_EVAL, f"{KEY}=in-args-0002").finished
    assert caplog.messages == []
    with pytest.raises(InputError, match="max_tokens"):
        start_of(NO_EVAL, "rewards.0.args.max_tokens=6")


def test_a_run_that_stored_its_keys_loses_them_when_it_goes_on(graded):
    run = record_steps([2]).path
    saved = yaml.safe_load((run / "config.yaml").read_text().replace(MASK, "in-args-0000"))
    saved["run"]["files"][str(graded / "helper.py")] = "reward_files/helper.py"
    del saved["run"]["digests"]
    (run / "config.yaml").write_text(yaml.safe_dump(saved))
    (run / "reward_files/helper.py").write_text("TOKEN = 'in-helper-0000'")
    record_steps([4])
    assert not [file for file in run.rglob("*") if file.is_file() and b"-0000'" in file.read_bytes()]
    assert "in-args" not in (run / "config.yaml").read_text()


def test_a_mask_is_never_taken_for_the_key(graded, monkeypatch):
    run = record_steps([4]).path
    with pytest.raises(InputError, match=f"without its secrets. Give {KEY} again"):
        load_config(run)
    assert load_config(run, [f"{KEY}=in-args-0002"]).rewards[0].args["api_key"] == "in-args-0002"
    with open_run(str(run), trust_folder=False) as opened:
        assert opened.cursor.step == 4

    monkeypatch.setenv("GRADER_KEY", "in-args-0001")
    record_steps([5], "trl.max_steps=5")
    assert load_config(run).rewards[0].args["api_key"] == "in-args-0001"


def test_keys_in_named_files_and_in_reward_objects_are_masked(graded):
    (graded / "key.txt").write_text("in-file-0001\n")
    (graded / "helper.py").write_text("def token(): return open('key.txt').read()")
    config = load_config("config.yaml")
    pack(config, [*config.rewards, RewardConfig(fn=functools.partial(print, api_key="in-object-0001"))])
    assert masked("in-file-0001 in-object-0001") == f"{MASK} {MASK}"


def test_a_reward_gets_the_variables_that_it_names_but_not_a_nodes_own(graded, monkeypatch):
    wanted = ["GRADER_PASSWORD", "IN_HELPER", "IN_COMMAND", "APP_LIMIT", "IN_ARGS", "IN_CLOSURE"]
    for name in (*wanted[1:], "NOT_NAMED", "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "LD_LIBRARY_PATH"):
        monkeypatch.setenv(name, "1")
    names = ["IN_HELPER", "echo ${IN_COMMAND}", "APP_", "PATH", "HOME", "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS"]
    (graded / "helper.py").write_text(f"NAMES = {[*names, 'LD_LIBRARY_PATH']}")
    config = load_config("config.yaml", ["rewards.0.args.variable=IN_ARGS"])
    typed = eval("lambda: 'IN_CLOSURE'", {"__name__": "typed"})
    sent = pack(config, [*config.rewards, RewardConfig(fn=typed)]).driver_files.secrets
    assert {name for name in sent if not name.endswith(("_API_KEY", "HF_TOKEN"))} == set(wanted)


def test_an_edit_to_a_reward_that_is_passed_as_an_object_is_seen():
    def first(completions):
        return [1]

    def second(completions):
        return [2]

    old, new = ([RewardConfig(fn=functools.partial(fn), name="mine")] for fn in (first, second))
    assert edited_files(reward_digests(old, []), reward_digests(new, [])) == ["callables/mine.py"]
    assert [data for _, data in files_to_keep(old, []).values()] == [b"def first(completions):\n    return [1]\n"]


@pytest.mark.slow
def test_a_run_on_gcs_trains_resumes_past_damage_and_leaks_no_secret(graded, local_ray, capfd):
    with gcs_server() as new_uri:
        uri = new_uri()
        run, options = (
            locate(uri),
            [f"output_dir={uri}", "trl.max_steps=2", "trl.save_steps=1", "health.failing_reward=warn"],
        )
        pipeline.train("config.yaml", options)
        trained = load((run / "model" / WEIGHTS).read_bytes())
        (run / "checkpoints/checkpoint-2/optimizer.pt").write_bytes(b"torn")
        pipeline.train("config.yaml", [*options, "trl.save_total_limit=1"])
        files = {name: (run / name).read_bytes() for name in files_in(run, recursive=True)}

    said = " ".join(capfd.readouterr().err.split())
    assert "Resuming from step 1" in said
    assert all((tensor == trained[name]).all() for name, tensor in load(files[f"model/{WEIGHTS}"]).items())
    assert {name.split("/")[1] for name in files if name.startswith("checkpoints/")} == {
        "checkpoint-2",
        "damaged-checkpoint-2",
    }
    assert [json.loads(line)["step"] for line in files["metrics.jsonl"].splitlines()] == [0, 1, 2]
    assert not [name for name in files if "before-step" in name]
    refusal = f"refused {MASK}, {MASK}, <masked secret: $GRADER_PASSWORD>"
    assert refusal in said
    assert refusal.encode() in files["completions/train-000001.jsonl"]
    for name, data in (files | {"the terminal": said.encode()}).items():
        assert not any(secret in data for secret in (b"in-args-0001", b"in-helper-0001", b"in-variable-0001")), name
