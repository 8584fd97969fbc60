import re
import subprocess
import sys

from pipeline.config.load import load_config
from pipeline.inputs.prepare import prepare
from tests.projects import read_lines, snapshot


def test_help_imports_nothing_heavy():
    for arguments in (["--help"], ["eval", "--help"]):
        command = [sys.executable, "-X", "importtime", "-m", "pipeline", *arguments]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
        imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()}
        assert "typer" in imported
        assert not imported & {"torch", "ray", "transformers", "trl", "datasets", "numpy", "pyarrow"}


def test_the_project_passes_every_check_and_its_answers_are_right(grpo, tmp_path, tiny_model):
    folder = tmp_path / "my project"
    assert f"cd '{folder}'" in grpo("init", folder).stdout
    prepared = prepare(load_config(folder / "config.yaml", [f"model={tiny_model}"]))
    assert [reward.name for reward in prepared.rewards] == ["correctness", "brevity"]
    assert len(prepared.held_out) == 64

    calculations = []
    for row in read_lines(folder / "train.jsonl") + read_lines(folder / "eval.jsonl"):
        first, second = map(int, re.findall(r"\d+", row["question"]))
        terms = (first, second if "more" in row["question"] else -second)
        assert int(row["answer"]) == sum(terms)
        calculations.append(tuple(sorted(terms)))
    assert len(set(calculations)) == len(calculations)


def test_a_script_in_the_new_folder_can_import_the_built_in_rewards(grpo, tmp_path):
    grpo("init", tmp_path)
    (tmp_path / "script.py").write_text("from rewards import correctness")
    subprocess.run([sys.executable, "script.py"], cwd=tmp_path, check=True)


def test_nothing_is_overwritten(grpo, tmp_path):
    (tmp_path / "eval.jsonl").write_text("mine")
    before = snapshot(tmp_path)
    assert "already has eval.jsonl" in grpo("init", tmp_path, code=2).stderr
    assert "cannot write" in grpo("init", tmp_path / "eval.jsonl", code=2).stderr
    assert snapshot(tmp_path) == before
