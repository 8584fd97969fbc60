from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.commands import assert_kept_to_itself, train
from tests.projects import read_lines

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.slow
def test_a_real_model_learns(tmp_path, monkeypatch):
    for kind in (AutoTokenizer, AutoModelForCausalLM):  # downloaded first, so that the run needs no network
        kind.from_pretrained(MODEL)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    outcome = train(tmp_path, Path(__file__).parents[1] / "examples/quickstart.yaml")
    assert outcome.code == 0, outcome.stderr
    assert_kept_to_itself(outcome)
    first, *_, last = read_lines(tmp_path / "runs/quickstart/metrics.jsonl")
    assert first["eval/rewards/correctness"] < 0.2
    assert last["eval/rewards/correctness"] > 0.7
