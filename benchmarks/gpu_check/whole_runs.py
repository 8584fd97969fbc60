"""The checks that run the commands, on models with random weights: a tiny one, but for those in real shapes."""

import csv
import json
import os
from pathlib import Path
from typing import Any

from actors.runtime.storage import StoragePath
from benchmarks.gpu_check import random_model
from benchmarks.gpu_check.on_one_node import cases
from benchmarks.gpu_check.sites import CheckFailedError, Site, SkippedError, python
from pipeline.config.ray_job import OUTPUT_ROOT

STEPS = 3
_MOST_GAP = 0.05  # between the sampler's log-probabilities and the learner's, a token; bfloat16 explains that much
_LEAST_KL = 0.02  # after one update. A sampler that had missed it would be off by about the root of twice this.
_WITH_LORA: dict[str, Any] = {
    "lora": {"r": 8, "lora_alpha": 16, "target_modules": "all-linear"},
    "trl": {"learning_rate": 0.01},
}
_EXPERTS = {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}


def weight_updates(site: Site) -> str:
    return f"whole weights reach the generator: {_train(site, 'weights')}"


def one_gpu(site: Site) -> str:
    site.need_vllm()
    whole, adapter = _train(site, "one-gpu", max_gpus=1), _train(site, "one-gpu-lora", max_gpus=1, **_WITH_LORA)
    return f"vLLM sleeps while the learner works. Every weight: {whole}. LoRA: {adapter}"


def stream(site: Site) -> str:
    """A sampler that lags by design has a wide gap, so this relies on the run's own verification of each update."""
    site.need_vllm()
    if site.gpus < 2 and not site.rehearsal:
        raise SkippedError("it needs 2 GPUs")
    rollout = {"completions_per_step": 16, "max_staleness": 1}
    generators = {"count": 2 if site.gpus > 2 else 1}
    run = _run(site, "stream", ["pipeline", "train"], rollout=rollout, generators=generators)
    if max(lags := [step["staleness"] for step in _steps(run)]) > 1:
        raise CheckFailedError(f"its steps have the staleness {lags}")
    return f"weights were streamed to {generators['count']} x vLLM while it sampled"


def experts(site: Site) -> str:
    from tests.tiny import save_model

    model = save_model(site.scratch / "experts-model", **_EXPERTS)
    whole = _followed(_run(site, "experts", ["pipeline", "train"], model))
    if site.rehearsal and site.has_vllm:
        return f"a mixture of experts. Every weight: {whole}. vLLM's kernels for LoRA on experts need a GPU"
    adapter = _followed(_run(site, "experts-lora", ["pipeline", "train"], model, **_WITH_LORA))
    return f"a mixture of experts. Every weight: {whole}. LoRA: {adapter}"


def real_shapes(site: Site) -> str:
    return f"every weight of {site.shapes}, {_at_real_size(site, 'real-shapes', None)}"


def real_shapes_lora(site: Site) -> str:
    lora = {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"}
    return f"LoRA on {site.shapes}, {_at_real_size(site, 'real-shapes-lora', lora)}"


def _at_real_size(site: Site, name: str, lora: dict[str, Any] | None) -> str:
    """At a rate that such a model would be trained at, which moves it too little to show stale weights.

    The batch needs several full passes, because a learner's memory peaks in one that finds gradients already there.
    """
    if not (model := site.scratch / site.shapes).exists():
        random_model.save(site.shapes, model)
    completions, tokens = (16, 16) if site.rehearsal else (64, 256)
    sections: dict[str, Any] = {
        "lora": lora,
        "trl": {"learning_rate": 1e-5, "max_completion_length": tokens, "num_generations": 8, "save_strategy": "no"},
        "rollout": {"completions_per_step": completions, "max_staleness": 0},
        "generators": {"chunk_size": completions},
    }
    checked = _command(site, f"{name}-plan", ["pipeline", "check", "--json", "--rows=0"], model, **sections)
    planned = json.loads(checked)["plan"]["learners"]["memory_gb"]
    run = _run(site, name, ["pipeline", "train"], model, **sections)
    steps, memory = _steps(run), f"the learner's memory was planned as {planned:.1f} GB"
    if not site.rehearsal:
        taken = max(step["learner_memory_gb/max"] for step in steps)
        memory += f", and took {taken:.1f} GB"
        if taken > planned:
            raise CheckFailedError(memory)
    stages = {"sampling": "time/generator", "learning": "time/learner", "weights": "time/weights"}
    times = ", ".join(f"{stage} {steps[1][key]:.1f} s" for stage, key in stages.items())  # the first step warms up
    return f"sampled by {site.engine}: {_followed(run, least_kl=0)}; {memory}; {times}"


def tensor_parallel(site: Site) -> str:
    site.need_vllm()
    if site.gpus_on_one_node < 2 and not site.rehearsal:
        raise SkippedError("it needs 2 GPUs on one node")
    if site.gpus < 3 or site.rehearsal:
        passed = cases(site, "parallel and weight_update", gpus=2)
        return f"the engine alone, as a whole run needs a third GPU: {passed}"
    return f"one generator on 2 GPUs: {_train(site, 'tensor-parallel', generators={'tensor_parallel': 2})}"


def fsdp(site: Site) -> str:
    if site.gpus < 3 and not (site.rehearsal and site.gpus == 0):
        raise SkippedError("it needs 3 GPUs: 2 for learners and 1 for a generator")
    sharded = _train(site, "fsdp", learners={"count": 2, "strategy": "fsdp"})
    resumed = _run(site, "fsdp", ["pipeline", "train"], learners={"count": 1}, trl={"max_steps": STEPS + 1})
    return f"2 learners: {sharded}. Resumed on 1: {_followed(resumed, count=STEPS + 1)}"


def sweep(site: Site) -> str:
    if site.gpus < 2 and not site.rehearsal:
        raise SkippedError("it needs 2 GPUs")
    tune = {"space": {"learning_rate": [0.01, 0.02]}, "early_stopping": "none"}
    folder = _run(site, "sweep", ["tune"], lora=_WITH_LORA["lora"], tune=tune)
    trials = list(csv.DictReader((folder / "trials.csv").read_bytes().decode().splitlines()))
    if (statuses := [trial["status"] for trial in trials]) != ["completed"] * 2:
        raise CheckFailedError(f"its trials are {' and '.join(statuses)}")
    return f"2 trials with LoRA on shared generators: {'; '.join(_followed(folder / t['trial']) for t in trials)}"


def _train(site: Site, name: str, **sections: Any) -> str:
    return _followed(_run(site, name, ["pipeline", "train"], **sections))


def _steps(run: StoragePath, count: int = STEPS) -> list[dict[str, Any]]:
    lines = map(json.loads, (run / "metrics.jsonl").read_bytes().splitlines())
    steps = [line for line in lines if line["step"]]
    if len(steps) != count or any(step.get("skipped") for step in steps):
        raise CheckFailedError(f"{run} should have {count} steps, each with a finite gradient")
    return steps


def _followed(run: StoragePath, least_kl: float = _LEAST_KL, count: int = STEPS) -> str:
    """Fails unless the policy moved, and the sampler with it."""
    steps = _steps(run, count)
    gap, kl = max(step["sampling/sampling_logp_difference/mean"] for step in steps), steps[1]["kl"]
    if gap > _MOST_GAP:
        raise CheckFailedError(f"the sampler's log-probabilities are {gap:.3f} from the learner's, over {_MOST_GAP}")
    if kl <= least_kl:
        raise CheckFailedError(f"an update moved the policy by a KL of only {kl:.4f}, too little to show stale weights")
    return f"sampler's gap {gap:.3f}, KL {kl:.2g}"


def _run(site: Site, name: str, command: list[str], model: Path | None = None, **sections: Any) -> StoragePath:
    _command(site, name, command, model, **sections)
    return _folder(site, name)


def _folder(site: Site, name: str) -> StoragePath:
    if site.output is None:
        raise CheckFailedError(f"the nodes need storage in common. Set {OUTPUT_ROOT} in the job's runtime env")
    return site.output / name


def _command(site: Site, name: str, command: list[str], model: Path | None = None, **sections: Any) -> str:
    """Returns the last line that it printed. A second command with the same name resumes the first one's run."""
    from tests.projects import write_project
    from tests.tiny import save_model

    folder = _folder(site, name)
    (project := site.scratch / f"{name}-project").mkdir(exist_ok=True)
    trl = {"num_generations": 4, "max_completion_length": 16, "max_steps": STEPS, "num_completions_to_print": 0}
    settings = {
        "output_dir": str(folder) if isinstance(folder, Path) else "/".join(folder.below),  # under the root
        "lora": None,
        "rewards": ["mine.py:letters"],
        "rollout": {"completions_per_step": 16, "max_staleness": 0},
        "health": {"kl": "off"},
        **sections,
        "trl": trl | {"beta": 0.04, "learning_rate": 0.003, "lr_scheduler_type": "constant"} | sections.get("trl", {}),
        "generators": {"engine": site.engine, "dtype": "bfloat16"} | sections.get("generators", {}),
    }
    write_project(project, model or save_model(project / "model"), **settings)
    return python(["-m", *command, project / "config.yaml"], os.environ)
