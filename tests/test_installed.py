"""The package as users get it: installed in a clean environment, and used outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from peft import PeftModel
from transformers import AutoModelForCausalLM

from tests.answers import greedy_answer
from tests.projects import REWARD_FILE, read_lines

pytestmark = pytest.mark.long

ROOT = Path(__file__).parents[1]
PACKAGES = ("actors", "pipeline", "rewards", "tune")
PLAIN_TRANSFORMERS = """
import json, sys
from transformers import AutoModelForCausalLM, AutoTokenizer
model, tokenizer = AutoModelForCausalLM.from_pretrained("model"), AutoTokenizer.from_pretrained("model")
inputs = tokenizer.apply_chat_template(json.loads(sys.argv[1]), add_generation_prompt=True, return_tensors="pt")
output = model.generate(**inputs, max_new_tokens=24)[0, inputs["input_ids"].shape[1]:]
print(json.dumps(tokenizer.decode(output, skip_special_tokens=True)))
"""


def call(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository of the files as they are now, so that no build lands in the checkout."""
    folder = tmp_path_factory.mktemp("source")
    for name in call("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    call("git", "init", "--quiet", cwd=folder)
    call("git", "add", "--all", cwd=folder)
    call("git", "-c", "user.name=Test", "-c", "user.email=test@localhost", "commit", "-qm", "Copy", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    call(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", source, cwd=folder)
    (file,) = folder.glob("*.whl")
    return file


def test_the_wheel_holds_every_file_of_the_packages_and_no_other(source, wheel):
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert packed == set(call("git", "ls-files", *PACKAGES, cwd=source).splitlines())
    assert "pipeline/commands/templates/config.yaml" in packed


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_from_init_to_export(origin, request, source, tiny_model, tmp_path):
    package = request.getfixturevalue("wheel") if origin == "wheel" else f"git+{source.as_uri()}"
    python, grpo, project = tmp_path / "env/bin/python", tmp_path / "env/bin/grpo", tmp_path / "project"
    call(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    request.addfinalizer(lambda: shutil.rmtree(tmp_path / "env"))
    call(python, "-m", "pip", "install", "-q", "--no-compile", "-c", source / "constraints.txt", package, cwd=tmp_path)

    call(grpo, "init", "project", cwd=tmp_path)
    (project / "rewards.py").write_text(REWARD_FILE)  # a user's own file may have the package's name
    rewards = "rewards=[correctness, 'rewards.py:letters', 'my_rewards.py:brevity']"
    keys = [f"model={tiny_model}", rewards, "trl.max_steps=2", "trl.learning_rate=0.01", "trl.max_completion_length=24"]
    run = Path(call(grpo, "train", "config.yaml", *keys, "data.max_eval_prompts=4", cwd=project).strip())
    measures = json.loads(call(grpo, "eval", run, "--json", cwd=project))["measures"]
    lines = [line for line in read_lines(run / "metrics.jsonl") if "eval/reward" in line]
    for side, line in (("base", lines[0]), ("trained", lines[-1])):
        for name in ("rewards/letters", "rewards/brevity"):
            assert measures[name][side]["mean"] == pytest.approx(line[f"eval/{name}"])

    call(grpo, "export", run, "model", cwd=project)
    record = read_lines(run / "completions/eval-000002.jsonl")[0]
    answer = json.loads(call(python, "-c", PLAIN_TRANSFORMERS, json.dumps(record["prompt"]), cwd=project))
    base = AutoModelForCausalLM.from_pretrained(tiny_model)
    assert answer != greedy_answer(base, record["prompt"], 24)
    assert answer == greedy_answer(PeftModel.from_pretrained(base, run / "model"), record["prompt"], 24)
    assert answer == record["completion"][0]["content"]
