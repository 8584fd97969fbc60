from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from tests.commands import assert_kept_to_itself, train
from tests.projects import read_lines

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.slow
def test_a_real_model_learns(tmp_path, monkeypatch):
    snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    outcome = train(tmp_path, Path(__file__).parents[1] / "examples/quickstart.yaml")
    assert outcome.code == 0, outcome.stderr
    assert_kept_to_itself(outcome)
    first, *_, last = read_lines(tmp_path / "runs/quickstart/metrics.jsonl")
    assert first["eval/rewards/correctness"] < 0.2
    assert last["eval/rewards/correctness"] > 0.7
