"""The checks that need the GPUs of one node, and no cluster."""

import json
from pathlib import Path

from benchmarks.gpu_check.sites import CheckFailedError, Site, python
from benchmarks.work import MODEL

_DOWNLOAD_S = 90
_DOWNLOAD = f"""
from transformers import AutoModelForCausalLM, AutoTokenizer
AutoTokenizer.from_pretrained({MODEL!r}), AutoModelForCausalLM.from_pretrained({MODEL!r})
"""
# The same layers, with a small vocabulary that is built on the spot.
_RANDOM_MODEL = """
import sys, torch
from tests.tiny import make_model, make_tokenizer
sizes = dict(hidden_size=576, intermediate_size=1536, num_attention_heads=9, num_key_value_heads=3, head_dim=64)
model = make_model(**sizes, num_hidden_layers=int(sys.argv[2]), max_position_embeddings=2048, initializer_range=0.02)
model.to(torch.bfloat16).save_pretrained(sys.argv[1])
make_tokenizer().save_pretrained(sys.argv[1])
"""
# The rest of the contract asks for the very same tokens, which a near tie in bfloat16 would break.
_IN_BFLOAT16 = "each_request or weight_update or importance_ratios or stop_id or adapters"


def parity(site: Site) -> str:
    return f"against TRL in bfloat16: {cases(site, 'matches_trl')}"


def contract(site: Site) -> str:
    site.need_vllm()
    chosen = f"(whole_float32 and not two_runs) or (lora_bfloat16 and ({_IN_BFLOAT16}))"
    return f"vLLM, with whole weights in float32 and adapters in bfloat16: {cases(site, chosen)}"


def cases(site: Site, chosen: str, gpus: int = 1) -> str:
    """Without the tests' conftest.py, which hides every GPU."""

    def work(folder: Path, environment: dict[str, str]) -> str:
        options = ["--noconftest", "-q", "--tb=short", "--disable-warnings", "-p", "no:cacheprovider"]
        options += [f"--basetemp={folder / 'cases'}", "-k", chosen]
        # Triton's attention would otherwise round float32 to TF32.
        environment |= {"TRITON_F32_DEFAULT": "ieee", "GPU_CHECK_DEVICE": "cpu" if site.rehearsal else "cuda"}
        return python(["-m", "pytest", *options, "benchmarks/gpu_check/cases.py"], environment).partition(",")[0]

    return site.on_gpus(gpus, work)


def benchmark(site: Site) -> str:
    def work(folder: Path, environment: dict[str, str]) -> str:
        model = MODEL
        if site.rehearsal or not _downloads(environment):
            python(["-c", _RANDOM_MODEL, model := folder / "model", 2 if site.rehearsal else 30], environment)
        options = ["--data", "examples/arithmetic/train.jsonl", "--model", model, "--trl", "plain"]
        options += ["--steps=1", "--prompts=1", "--new-tokens=4"] if site.rehearsal else []
        result = json.loads(python(["benchmarks/vs_trl.py", *options], environment))
        if result["device"] != ("cpu" if site.rehearsal else "gpu"):
            raise CheckFailedError(f"it ran on the {result['device']}")
        ours, theirs = result["pipeline"]["step_s"], result["trl_plain"]["step_s"]
        name = MODEL if model == MODEL else "a randomly initialised model"
        return f"a step of {name} takes {ours} s against TRL's {theirs} s: {result['speedup']} times as fast"

    return site.on_gpus(1, work)


def _downloads(environment: dict[str, str]) -> bool:
    try:
        python(["-c", _DOWNLOAD], environment, _DOWNLOAD_S)
    except CheckFailedError:
        return False
    return True
