"""What release 0.1.0 stored still resumes, evaluates and exports. README.md says how it was made."""

import asyncio
import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

import pipeline
from pipeline.cli import app
from pipeline.config.load import load_config
from pipeline.run_folder.evaluations import read_results
from rewards import judge
from tests.judges import scripted_server
from tests.projects import read_lines, snapshot, weights
from tests.sweeps import trials
from tune.sweep import sweep

STORED = Path(__file__).parent / "v1"
ONE_WORKER = "reward_pool.max_workers=1"
TEXT_FILES = (".json", ".jsonl", ".yaml")


@pytest.fixture
def stored(tmp_path, monkeypatch):
    folder = shutil.copytree(STORED, tmp_path / "project")
    for file in folder.rglob("*"):
        if file.suffix in TEXT_FILES:
            file.write_text(file.read_text().replace("/project", str(folder)))
    monkeypatch.chdir(folder)
    return folder


def grpo(*arguments):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_finished_runs_are_left_as_they_are(stored):
    before = snapshot(stored / "lora")
    assert pipeline.train("lora.yaml") == stored / "lora"
    assert snapshot(stored / "lora") == before


def test_the_judges_cache_answers_without_the_judge(stored):
    args = yaml.safe_load((stored / "lora.yaml").read_text())["rewards"][2]["args"]
    answers = {row["question"]: row["answer"] for row in read_lines(stored / "train.jsonl")}
    records = read_lines(stored / "lora/completions/train-000001.jsonl")
    cached = judge(**args, cache="lora/judge.sqlite", folder="unused", budget_calls=0)
    scores = cached(
        completions=[record["completion"] for record in records],
        prompts=[record["prompt"] for record in records],
        answer=[answers[record["prompt"][0]["content"]] for record in records],
    )
    assert asyncio.run(scores) == [record["rewards"]["judge"] for record in records]


def test_a_judge_in_a_reward_state_has_all_that_a_new_one_has():
    restored = pickle.loads((STORED / "judge.pickle").read_bytes())
    assert vars(restored).keys() == vars(judge(**restored.given)).keys()
    assert (restored.given["rubric"], restored.calls_per_completion) == ("Is it right?", 1)


def test_a_best_config_that_places_the_coordinator_opens_with_a_notice(stored, caplog):
    best = stored / "sweep/best.yaml"
    best.write_text(best.read_text() + "coordinator: {labels: {team: research}, max_restarts: 2}\n")
    assert load_config(best).coordinator.max_restarts == 2
    assert "coordinator.labels" in caplog.text


@pytest.mark.parametrize(
    ("run", "kind"),
    [
        ("lora", AutoPeftModelForCausalLM),
        ("whole", AutoModelForCausalLM),
        ("sweep/trial-002", AutoPeftModelForCausalLM),
    ],
)
def test_runs_export_the_model_that_they_trained(stored, run, kind):
    grpo("export", run, "exported")
    ids = torch.tensor([[0, 50, 100, 150]])
    trained = kind.from_pretrained(stored / run / "model")(ids).logits
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained("exported")(ids).logits, trained)
    assert not torch.equal(AutoModelForCausalLM.from_pretrained("base")(ids).logits, trained)
    assert ("pass@1" in Path("exported/README.md").read_text()) == (run == "lora")  # from its evaluation.json


def test_a_sweep_is_reported_from_its_folder_alone_and_exports_its_winner(stored):
    grpo("export", "sweep", "exported")
    assert "Chosen on eval.jsonl: the model is the winner" in Path("exported/README.md").read_text()
    for name in ("sweep.yaml", "train.jsonl", "eval.jsonl", "mine.py", "sweep/report.html"):
        (stored / name).unlink()
    shutil.rmtree(stored / "base")
    assert grpo("report", "sweep") == f"{stored / 'sweep/report.html'}\n"
    assert "trial-002" in Path("sweep/report.html").read_text()


@pytest.mark.slow
@pytest.mark.usefixtures("in_process")
class TestOnRay:
    def test_a_run_evaluates_as_it_did_and_resumes_with_its_rewards_state(self, stored):
        then, lines = json.loads(Path("lora/evaluation.json").read_text()), read_lines(stored / "lora/metrics.jsonl")
        with scripted_server() as server:
            moved = f"rewards.2.args.base_url={server.url}"
            grpo("eval", "lora", moved, ONE_WORKER)
            now = json.loads(Path("lora/evaluation.json").read_text())
            pipeline.train("lora.yaml", [moved, "trl.max_steps=3", ONE_WORKER])
        earlier_result, _ = read_results(stored / "lora").values()
        assert earlier_result.printed().items() >= then.items()
        for name, measure in then["measures"].items():
            assert now["measures"][name]["trained"]["mean"] == pytest.approx(measure["trained"]["mean"]), name
        *earlier, last = read_lines(stored / "lora/metrics.jsonl")
        assert earlier == lines
        assert (last["step"], last["rewards/calls"]) == (3, 5.5)

    def test_a_run_whose_data_is_now_read_rightly_says_so_and_records_the_new_hash(self, stored, capfd):
        def data_hash():
            return yaml.safe_load(Path("whole/config.yaml").read_text())["run"]["data_hash"]

        old_hash, old_weights = data_hash(), weights(stored / "whole")
        pipeline.train("whole.yaml", ["trl.max_steps=3", ONE_WORKER])
        said = " ".join(capfd.readouterr().err.split())
        assert "Resuming from step 2" in said
        assert "hash" in said
        assert data_hash() != old_hash
        assert [line["step"] for line in read_lines(stored / "whole/metrics.jsonl")] == [0, 1, 2, 3]
        moved = max((weights(stored / "whole")[name] - old).abs().max() for name, old in old_weights.items())
        assert 0 < moved < 0.01  # one step from the checkpoint, at a third of the rate

    def test_a_sweep_keeps_its_trials_and_takes_one_more(self, stored):
        before = {row["trial"]: row["metric"] for row in trials(stored / "sweep")}
        sweep("sweep.yaml", ["tune.trials=3"], lambda _: None)
        after = {row["trial"]: row for row in trials(stored / "sweep")}
        assert {name: after[name]["metric"] for name in before} == before
        assert (after["trial-003"]["learning_rate"], after["trial-003"]["status"]) == ("0.001", "completed")
