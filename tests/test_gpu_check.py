"""What can be known of `make gpu-check` without a GPU."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks.gpu_check import random_model


@pytest.mark.parametrize(
    ("shapes", "billions"),
    [("smollm2-135m", 0.135), ("qwen3-0.6b", 0.6), ("qwen2.5-1.5b", 1.54), ("qwen3-1.7b", 1.7), ("qwen3-8b", 8.2)],
)
def test_a_random_model_is_as_large_as_the_one_it_is_named_for(shapes, billions):
    with torch.device("meta"):
        assert random_model.make_model(shapes).num_parameters() == pytest.approx(billions * 1e9, rel=0.02)


def test_every_id_of_a_random_model_decodes_to_text():
    tokenizer = random_model.make_tokenizer(2000)
    assert len(tokenizer) == 2000
    assert all(tokenizer.decode([number]) for number in range(2000))


@pytest.mark.long
def test_it_runs_without_vllm_and_lists_what_it_skipped():
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--rehearse", "--only", "real-shapes", "tensor-parallel"]
    table = subprocess.run(command, cwd=Path(__file__).parents[1], check=True, stdout=subprocess.PIPE, text=True).stdout
    statuses = {words[0]: words[1] for line in table.splitlines() if len(words := line.split()) > 1}
    assert (statuses["real-shapes"], statuses["tensor-parallel"]) == ("passed", "skipped")
    assert "vLLM" in table.partition("Skipped:")[2]
