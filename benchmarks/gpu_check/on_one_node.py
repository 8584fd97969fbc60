"""The checks that need the GPUs of one node, and no cluster."""

import json
from pathlib import Path

from benchmarks.gpu_check.sites import CheckFailedError, Site, SkippedError, python

# The rest of the contract asks for the very same tokens, which a near tie in bfloat16 would break.
_IN_BFLOAT16 = "each_request or weight_update or importance_ratios or stop_id or adapters"


def parity(site: Site) -> str:
    return f"against TRL in bfloat16: {cases(site, 'matches_trl')}"


def attention(site: Site) -> str:
    if site.rehearsal:
        raise SkippedError("FlashAttention needs a GPU")
    return cases(site, "the_real_kernel", file="tests/actors/kernels/test_varlen.py")


def contract(site: Site) -> str:
    chosen = f"(whole_float32 and not two_runs) or (lora_bfloat16 and ({_IN_BFLOAT16}))"
    return f"{site.engine}, with whole weights in float32 and adapters in bfloat16: {cases(site, chosen)}"


def cases(site: Site, chosen: str, gpus: int = 1, file: str = "benchmarks/gpu_check/cases.py") -> str:
    def work(folder: Path, environment: dict[str, str]) -> str:
        options = ["-p", "tests.conftest", "--gpu", "-q", "--tb=short", "--disable-warnings", "-p", "no:cacheprovider"]
        options += [f"--basetemp={folder / 'cases'}", "-k", chosen]
        # Triton's attention would otherwise round float32 to TF32.
        environment |= {"TRITON_F32_DEFAULT": "ieee", "GPU_CHECK_DEVICE": "cpu" if site.rehearsal else "cuda"}
        environment |= {"GPU_CHECK_ENGINE": site.engine}
        return python(["-m", "pytest", *options, file], environment).partition(",")[0]

    return site.on_gpus(gpus, work)


def benchmark(site: Site) -> str:
    def work(folder: Path, environment: dict[str, str]) -> str:
        python(["-m", "benchmarks.gpu_check.random_model", site.shapes, model := folder / "model"], environment)
        options = ["--data", "examples/arithmetic/train.jsonl", "--model", model, "--trl", "plain", "--length-only"]
        options += ["--steps=1", "--prompts=1", "--new-tokens=4"] if site.rehearsal else []
        result = json.loads(python(["benchmarks/vs_trl.py", *options], environment))
        if result["device"] != ("cpu" if site.rehearsal else "gpu"):
            raise CheckFailedError(f"it ran on the {result['device']}")
        ours, theirs = result["pipeline"]["step_s"], result["trl_plain"]["step_s"]
        pace = f"a step takes {ours} s against TRL's {theirs} s, which is {result['speedup']} times as fast"
        return f"LoRA on {site.shapes}, sampled by {site.engine}: {pace}"

    return site.on_gpus(1, work)


def learner(site: Site) -> str:
    def work(folder: Path, environment: dict[str, str]) -> str:
        python(["-m", "benchmarks.gpu_check.random_model", site.shapes, model := folder / "model"], environment)
        small = ["--prompts=1", "--new-tokens=16", "--steps=1", "--micro-batches=8"] if site.rehearsal else []
        speedups = []
        for tokens in (20, 100) if site.rehearsal else (200, 4000):
            command = ["benchmarks/learner_vs_trl.py", "--model", model, f"--prompt-tokens={tokens}", *small]
            speedups.append(f"{json.loads(python(command, environment))['speedup']} with prompts of {tokens} tokens")
        return f"times as fast as TRL's, with LoRA on {site.shapes}: {', and '.join(speedups)}"

    return site.on_gpus(1, work)
