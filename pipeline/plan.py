"""The hardware plan: what runs where, decided from the config and the cluster before anything starts."""

import logging
import math
import os
from dataclasses import dataclass, replace

from actors.errors import InputError
from actors.generation.config import EngineSpec, GeneratorsConfig
from actors.generation.vllm_engine import LORA_RANKS, check_extra_arguments
from actors.learning.checks import unusual_options
from actors.learning.config import LearnerSpec
from actors.placement import Placement
from pipeline.cluster import Hardware
from pipeline.config import Config
from pipeline.job import Job

log = logging.getLogger("grpo")

_VLLM_MEMORY_SHARED, _VLLM_MEMORY_ALONE = 0.3, 0.85
_MICRO_BATCH_TOKENS_CPU, _MICRO_BATCH_TOKENS_GPU = 512, 8192
_VLLM_ONLY = ("gpu_memory_utilization", "vllm_args")


@dataclass(frozen=True)
class Plan:
    hardware: Hardware
    max_staleness: int
    engine: EngineSpec
    learner: LearnerSpec
    generators: Placement
    reward_workers: Placement
    learners: Placement

    @property
    def shares_a_gpu(self) -> bool:
        return self.hardware.gpus == 1

    def describe(self) -> str:
        def each(role: Placement) -> str:
            return f"{role.gpus:g} GPU each" if role.gpus else f"{role.threads} thread{'s' * (role.threads > 1)} each"

        gpus, engine = self.hardware.gpus, self.engine.config
        used = round(self.generators.count * self.generators.gpus + self.learners.count * self.learners.gpus)
        machine = {0: "CPU only", 1: "one GPU, shared"}.get(gpus, f"{used} of {gpus} GPUs")
        more = " (generators.count and learners.count use more)" if used < gpus else ""
        weights = f"LoRA r{self.engine.lora_rank}" if self.engine.lora_rank else "every weight"
        memory = f", {engine.gpu_memory_utilization:.0%} of its memory" if gpus and engine.engine == "vllm" else ""
        roles = {
            "generators": f"{self.generators.count} x {engine.engine}, {engine.dtype}, {each(self.generators)}{memory}",
            "reward workers": self.reward_workers.count,
            "learners": f"{self.learners.count} x TRL, {weights}, {each(self.learners)}",
            "max_staleness": f"{self.max_staleness} (stages {'overlap' if self.max_staleness else 'take turns'})",
        }
        lines = "".join(f"\n  {role:<16}{text}" for role, text in roles.items())
        return f"Plan: {machine}{more}, {self.hardware.cpus} cores{lines}"


def make_plan(job: Job, hardware: Hardware) -> Plan:
    config, on_gpu = job.config, hardware.gpus > 0
    generator_gpus, learner_gpus = _gpus_each(config, hardware)
    staleness = config.rollout.max_staleness
    if staleness is None:
        staleness = 1 if hardware.gpus > 1 else 0
    if not hardware.cpus:
        raise InputError("the cluster has no CPUs for this run. Add a worker node.")

    # Reservations are fractions that pack exactly and leave half the cluster free; threads do the real sharing.
    actors = config.generators.count + config.learners.count + config.reward_pool.size
    cpus = math.floor(1e4 / math.ceil(2 * actors / hardware.cpus)) / 1e4
    cores = hardware.most_cpus_on_a_node // (2 if staleness or on_gpu else 1)

    def placement(count: int, gpus: float) -> Placement:
        return Placement(count, cpus, gpus, threads=_threads_from_environment() or max(1, cores // count))

    if not on_gpu and (config.trl.bf16 or config.trl.fp16 or config.trl.tf32):
        log.warning("There is no GPU, so trl.bf16, trl.fp16 and trl.tf32 are read as false.")
    tokens = config.learners.micro_batch_tokens or (_MICRO_BATCH_TOKENS_GPU if on_gpu else _MICRO_BATCH_TOKENS_CPU)
    return Plan(
        hardware,
        staleness,
        EngineSpec(job.model.source, _generators(job, hardware), job.model.lora_rank, live_versions=staleness + 1),
        replace(job.learner, on_gpu=on_gpu, micro_batch_tokens=tokens),
        placement(config.generators.count, generator_gpus),
        Placement(config.reward_pool.size, cpus),
        placement(config.learners.count, learner_gpus),
    )


def _threads_from_environment() -> int:
    threads = os.environ.get("OMP_NUM_THREADS", "")
    return int(threads) if threads.isdecimal() else 0


def _gpus_each(config: Config, hardware: Hardware) -> tuple[float, float]:
    """The GPUs of each generator and each learner."""
    generators, parallel, learners = config.generators.count, config.generators.tensor_parallel, config.learners.count
    if hardware.gpus == 0 and parallel == 1:
        return 0, 0
    if hardware.gpus == generators == parallel == learners == 1:
        return 0.5, 0.5
    needed = generators * parallel + learners
    if needed > hardware.gpus:
        raise InputError(
            f"this run needs {needed} GPUs (generators.count {generators} x generators.tensor_parallel {parallel} + "
            f"learners.count {learners}), and the cluster has {hardware.gpus}. Lower those keys or add GPUs."
        )
    if (room := sum(gpus // parallel for _, gpus in hardware.nodes)) < generators:
        raise InputError(
            f"generators.tensor_parallel needs {parallel} GPUs on one node for each generator, and the nodes have "
            f"room for {room} of the {generators}. Lower it or generators.count."
        )
    return parallel, 1


def _generators(job: Job, hardware: Hardware) -> GeneratorsConfig:
    """The section with every `auto` decided."""
    section, on_gpu = job.config.generators, hardware.gpus > 0
    engine = section.engine
    if engine == "auto":
        engine = "vllm" if on_gpu and hardware.has_vllm else "transformers"
        if on_gpu and not hardware.has_vllm:
            log.warning("vLLM is not installed, so generation will be slow. Install this package's extra 'vllm'.")
    dtype = "float32" if section.dtype == "auto" and not on_gpu else section.dtype
    if engine == "transformers":
        if section.tensor_parallel > 1:
            raise InputError("generators.tensor_parallel needs vLLM. Install it and use engine vllm, or set this to 1.")
        for key in _VLLM_ONLY:
            if getattr(section, key):
                log.warning("generators.%s is for vLLM, and this run uses the transformers engine.", key)
        return section.model_copy(update={"engine": engine, "dtype": dtype})

    _check_vllm(job, hardware, dtype)
    longest = max(len(prompt.ids) for prompt in job.train + job.held_out) + job.sampling.max_tokens
    memory = {0: None, 1: _VLLM_MEMORY_SHARED}.get(hardware.gpus, _VLLM_MEMORY_ALONE)
    return section.model_copy(
        update={
            "engine": engine,
            "dtype": dtype,
            "max_model_len": section.max_model_len or longest,
            "gpu_memory_utilization": section.gpu_memory_utilization or memory,
        }
    )


def _check_vllm(job: Job, hardware: Hardware, dtype: str) -> None:
    fix = "or set generators.engine=transformers."
    if not hardware.has_vllm:
        raise InputError(
            f"generators.engine is vllm, which is not installed. Install this package's extra 'vllm', {fix}"
        )
    check_extra_arguments(job.config.generators.vllm_args)
    if job.model.adapter is None:
        return
    if unusual := unusual_options(job.model.adapter):
        raise InputError(f"vLLM cannot serve an adapter with lora.{unusual[0]}. Remove that, {fix}")
    if (job.model.lora_rank or 0) > max(LORA_RANKS):
        raise InputError(f"vLLM serves adapters up to rank {max(LORA_RANKS)}. Lower lora.r, {fix}")
    if hardware.gpus and dtype == "float32":
        raise InputError(f"vLLM's LoRA kernels have no float32. Use generators.dtype=bfloat16, {fix}")
