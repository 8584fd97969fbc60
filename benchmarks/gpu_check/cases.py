"""The tests of parity and of the engine contract, on a GPU and in its precision. pytest runs this file."""

import asyncio
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from actors.generation.config import GeneratorsConfig
from tests.actors.generation import test_engine_contract as contract
from tests.actors.learning.test_fsdp import in_precision
from tests.actors.learning.test_parity import compare
from tests.learners import LORA

DEVICE, ENGINE = os.environ["GPU_CHECK_DEVICE"], os.environ["GPU_CHECK_ENGINE"]
ENGINES = {
    "whole_float32": (None, "float32", 1),
    "lora_bfloat16": (LORA, "bfloat16", 1),  # the GPU's LoRA kernels have no float32
    "parallel": (None, "bfloat16", 2),
}
_BFLOAT16_GAP = 0.3  # in any one log-probability: twice what rounding gives on a CPU at temperature 0.5

globals().update({name: test for name, test in vars(contract).items() if name.startswith("test_")})


@pytest.fixture(scope="module", params=ENGINES)
def served(request: pytest.FixtureRequest, tiny_model: Path) -> Iterator[contract.Served]:
    """The learners that it is compared with stay on the CPU, in float32."""
    lora, dtype, parallel = ENGINES[request.param]
    for_vllm = {
        "gpu_memory_utilization": 0.3 if DEVICE == "cuda" else None,
        "vllm_args": {"enforce_eager": True} if dtype == "float32" else {},  # which no run uses, so spare the compiling
    }
    options = {"engine": ENGINE, "dtype": dtype, "max_model_len": 200, "tensor_parallel": parallel}
    config = GeneratorsConfig.model_validate(options | (for_vllm if ENGINE == "vllm" else {}))
    with pytest.MonkeyPatch.context() as patch, asyncio.Runner() as runner:
        patch.setenv("VLLM_HOST_IP", "127.0.0.1")
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        served = contract.Served(runner, tiny_model, lora, config)
        if dtype == "bfloat16":
            served.tolerance = served.least_update = _BFLOAT16_GAP
        yield served
        served.engine.close()


@pytest.mark.parametrize("lora", [LORA, None], ids=["lora", "full"])
@pytest.mark.parametrize(("loss_type", "beta"), [("dapo", 0.2), ("grpo", 0.0)])
def test_the_learner_matches_trl(
    tiny_model: Path, tmp_path: Path, monkeypatch: pytest.MonkeyPatch, loss_type: str, beta: float, lora: Any
) -> None:
    """Its updates are small, because rounding decides whether a ratio at the bound is clipped."""
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    options = {"loss_type": loss_type, "beta": beta, "learning_rate": 0.002 if lora else 0.0002}
    with in_precision("bf16" if DEVICE == "cpu" else None):
        compare(tiny_model, tmp_path, lora, device=DEVICE, bf16=True, gradient_checkpointing=True, **options)
