"""The part of `grpo check` that is about hardware: a cluster that the user describes, and the plan's memory."""

import logging
import re
from typing import Any

import psutil

from actors.errors import InputError
from pipeline.cluster.hardware import Hardware, Node
from pipeline.cluster.plan import Plan
from pipeline.config.schema import Config
from pipeline.sizing.generators import GeneratorSize
from pipeline.sizing.gpus import GB, Gpu, in_gb, itemised
from pipeline.sizing.learners import LearnerSize
from pipeline.text import table

log = logging.getLogger("grpo")

_CORES = 1024  # of a described node, so that only its GPUs can be too few
_MOST_GPUS = 16384


def described_hardware(gpus: str, nodes: int) -> Hardware:
    """`gpus` is the option --gpus, which describes one node."""
    match = re.fullmatch(r"([1-9]\d*)\s*[x×]\s*([1-9]\d*(?:\.\d+)?)\s*(?:gb?)?", gpus.strip().lower())  # noqa: RUF001
    if not match:
        raise InputError(f"--gpus {gpus!r} should be a node's number of GPUs and the GB of each, as in 8x80 or 1x24.")
    if int(match[1]) * nodes > _MOST_GPUS:
        raise InputError(f"--gpus and --nodes describe more than {_MOST_GPUS} GPUs. Lower them.")
    node = Node(_CORES, int(match[1]), measured=Gpu(float(match[2]) * GB))
    return Hardware((node,) * nodes, has_vllm=True, is_own=False)


def on_any_node(config: Config) -> Config:
    """Described nodes are all alike and have no names, so no role can choose among them."""
    roles = ("generators", "judge_generators", "reward_pool", "environment_pool", "learners")
    sections = {role: getattr(config, role) for role in roles}
    choosy = [role for role, section in sections.items() if section.accelerator_type or section.labels]
    if choosy:
        log.info("With --gpus, every node is taken to suit the accelerator_type and labels of %s.", ", ".join(choosy))
    anywhere: dict[str, Any] = {"accelerator_type": None, "labels": {}}
    return config.model_copy(update={role: sections[role].model_copy(update=anywhere) for role in choosy})


def describe_memory(plan: Plan) -> str:
    layout, on_gpus = plan.layout, plan.hardware.gpus > 0
    assert layout.generators
    assert layout.learners
    roles: list[tuple[str, GeneratorSize | LearnerSize]] = [("generator", layout.generators)]
    roles += [("learner", layout.learners)]
    roles += [(f"judge {judge.shape.source.base}", judge) for judge in layout.judges]
    rows = [[f"{size.count} x {name}", in_gb(sum(size.memory.values())), itemised(size.memory)] for name, size in roles]
    if on_gpus:
        note = "vLLM's cache takes all that is left of its share." if layout.generators.is_vllm else ""
        note += " The generator and the learner hold theirs in turns." if layout.sleeps else ""
        return f"Memory on each GPU, from the model's shape. {note}\n{table(rows, '  ')}\n"

    total, ram = sum(size.count * sum(size.memory.values()) for _, size in roles), psutil.virtual_memory().total
    if plan.hardware.is_own and total > ram:
        message = "The run may need %s, and this machine has %s. Try LoRA or a smaller model."
        log.warning(message, in_gb(total), in_gb(ram))
    return (
        f"Memory for each actor, from the model's shape. It can be off by a factor of two.\n{table(rows, '  ')}\n"
        f"  In all {in_gb(total)}, without Ray, the libraries and whatever the rewards load.\n"
    )


def plan_as_json(plan: Plan) -> dict[str, Any]:
    layout = plan.layout
    assert layout.generators
    assert layout.learners
    learners = {key: getattr(layout.learners, key) for key in ("count", "strategy", "micro_batch_tokens")}
    return {
        "gpus_used": plan.gpus_used,
        "max_staleness": plan.max_staleness,
        "generators": _engine(layout.generators) | {"sleeps": layout.sleeps},
        "learners": learners | _memory(layout.learners.memory) | {"slow_path": plan.slow_path},
        "judges": [{"model": judge.shape.source.base} | _engine(judge) for judge in layout.judges],
    }


def _engine(size: GeneratorSize) -> dict[str, Any]:
    config = size.config
    keys = config.model_dump(include={"count", "engine", "tensor_parallel", "gpu_memory_utilization", "max_model_len"})
    limits = {key: config.vllm_args.get(key) for key in ("max_num_seqs", "max_num_batched_tokens")}
    return keys | limits | _memory(size.memory)


def _memory(parts: dict[str, float]) -> dict[str, Any]:
    return {
        "memory_gb": round(sum(parts.values()) / GB, 3),
        "memory_parts_gb": {name: round(size / GB, 3) for name, size in parts.items() if size},
    }
