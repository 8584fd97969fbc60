"""The hardware plan: what runs where, decided from the config and the cluster before anything starts."""

import logging
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from actors.errors import InputError
from actors.generation.config import EngineSpec, GeneratorsConfig
from actors.generation.vllm_engine import LORA_RANKS
from actors.learning.config import LearnerSpec
from actors.model.tokenizer import pickle_tokenizer
from actors.runtime.placement import Placement
from actors.scoring.script_calls import needs_workers
from pipeline.cluster.engines import ServedJudge, decide_engine, plan_judges
from pipeline.cluster.hardware import Hardware
from pipeline.cluster.resources import VLLM_MEMORY_ALONE, ResourceAllocator, check_room, fraction, judge_roles
from pipeline.cluster.shipping import STORAGE_SECRETS, with_driver_files
from pipeline.config.schema import Config
from pipeline.inputs.judges import served_models

if TYPE_CHECKING:  # It imports TRL, and the learners are placed before that has been imported.
    from pipeline.inputs.prepare import PreparedRun

log = logging.getLogger("grpo")

_VLLM_MEMORY_SHARED, _JUDGES_MEMORY_SHARED = 0.3, 0.2
_MICRO_BATCH_TOKENS_CPU, _MICRO_BATCH_TOKENS_GPU = 512, 8192
_ROOM_AFTER_PROMPT = 1536


@dataclass(frozen=True)
class Plan:
    hardware: Hardware
    max_staleness: int
    engine: EngineSpec
    learner: LearnerSpec
    generators: Placement
    reward_workers: Placement
    learners: Placement
    judges: list[ServedJudge]
    most_reward_workers: int

    @property
    def roles(self) -> dict[str, Placement]:
        """Each role's placement, by the section of the config that describes it."""
        roles = {"generators": self.generators, "learners": self.learners, "reward_pool": self.reward_workers}
        return roles | judge_roles(self.judges)

    @property
    def shares_a_gpu(self) -> bool:
        return self.hardware.gpus == 1

    def describe(self) -> str:
        def each(role: Placement) -> str:
            return f"{role.gpus:g} GPU each" if role.gpus else f"{role.threads} thread{'s' * (role.threads > 1)} each"

        gpus, engine = self.hardware.gpus, self.engine.config
        placements = (self.generators, self.learners, *(judge.placement for judge in self.judges))
        used = round(sum(role.count * role.gpus for role in placements))
        machine = {0: "CPU only", 1: "one GPU, shared"}.get(gpus, f"{used} of {gpus} GPUs")
        more = " (generators.count and learners.count use more)" if used < gpus else ""
        weights = f"LoRA r{self.engine.lora_rank}" if self.engine.lora_rank else "every weight"
        weights += " on a 4-bit base" if self.learner.source.quantization else ""
        memory = f", {engine.gpu_memory_utilization:.0%} of its memory" if gpus and engine.engine == "vllm" else ""
        trainer = "TRL with FSDP" if self.learner.strategy == "fsdp" else "TRL"
        workers = dict.fromkeys([self.reward_workers.count, self.most_reward_workers])
        judges = [
            f"{j.placement.count} x {j.engine.config.engine} for {j.model.name}, {each(j.placement)}"
            for j in self.judges
        ]
        pace = "overlap" if self.max_staleness else "take turns"
        roles = {
            "generators": f"{self.generators.count} x {engine.engine}, {engine.dtype}, {each(self.generators)}{memory}",
            "reward workers": " to ".join(map(str, workers)) if self.most_reward_workers else "none, in this process",
            **({"judges": "; ".join(judges)} if judges else {}),
            "learners": f"{self.learners.count} x {trainer}, {weights}, {each(self.learners)}",
            "max_staleness": f"{self.max_staleness} (sampling and training {pace})",
        }
        lines = "".join(f"\n  {role:<16}{text}" for role, text in roles.items())
        return f"Plan: {machine}{more}, {self.hardware.cpus} cores{lines}"


def _micro_batch_tokens(prepared: "PreparedRun", on_gpu: bool) -> int:
    """Leave room after the longest prompt, or that prompt would be computed again for each completion."""
    least = _MICRO_BATCH_TOKENS_GPU if on_gpu else _MICRO_BATCH_TOKENS_CPU
    prompt = max(prompts.longest for prompts in [prepared.train, *prepared.stage_data.values()])
    return max(least, prompt + min(2 * prompt, _ROOM_AFTER_PROMPT))


def place_learners(config: Config, hardware: Hardware) -> Placement:
    """The learners' part of the plan, which needs only the config."""
    judge_count = len(served_models(config.all_rewards)) * (config.judge_generators.count or 1)
    _, gpus, _ = _gpus_each(config, judge_count, hardware)
    return _allocator(config, judge_count, hardware).placement(config.learners, (config.learners.count or 1), gpus)


def _staleness(config: Config, hardware: Hardware) -> int:
    default = 1 if hardware.gpus > 1 else 0
    return default if config.rollout.max_staleness is None else config.rollout.max_staleness


def _allocator(config: Config, judge_count: int, hardware: Hardware) -> ResourceAllocator:
    actors = (config.generators.count or 1) + (config.learners.count or 1) + config.reward_pool.size + judge_count
    return ResourceAllocator(hardware, actors, overlap=_staleness(config, hardware) > 0 or hardware.gpus > 0)


def make_plan(prepared: "PreparedRun", hardware: Hardware) -> Plan:
    config, on_gpu = prepared.config, hardware.gpus > 0
    judge_count = len(prepared.judges) * (config.judge_generators.count or 1)
    generator_gpus, learner_gpus, judge_gpus = _gpus_each(config, judge_count, hardware)
    staleness = _staleness(config, hardware)
    allocator = _allocator(config, judge_count, hardware)

    if not on_gpu and (config.trl.bf16 or config.trl.fp16 or config.trl.tf32):
        log.warning("There is no GPU, so trl.bf16, trl.fp16 and trl.tf32 are read as false.")
    tokens = config.learners.micro_batch_tokens or _micro_batch_tokens(prepared, on_gpu)
    judge_memory = _JUDGES_MEMORY_SHARED / max(1, judge_count) if hardware.gpus == 1 else VLLM_MEMORY_ALONE
    judge_placement = allocator.placement(config.judge_generators, (config.judge_generators.count or 1), judge_gpus)
    generators = _generators(prepared, hardware)
    learner = replace(
        prepared.learner,
        source=with_driver_files(prepared.model.source, STORAGE_SECRETS),
        on_gpu=on_gpu,
        micro_batch_tokens=tokens,
        generator_dtype=generators.dtype,
    )
    engine = EngineSpec(
        with_driver_files(prepared.model.source),
        generators,
        prepared.model.lora_rank,
        live_versions=staleness + 1,
        tokenizer=pickle_tokenizer(prepared.model.tokenizer),
    )
    plan = Plan(
        hardware,
        staleness,
        engine,
        learner,
        allocator.placement(config.generators, (config.generators.count or 1), generator_gpus),
        allocator.reward_workers(config.reward_pool),
        allocator.placement(config.learners, (config.learners.count or 1), learner_gpus),
        plan_judges(prepared.judges, config.judge_generators, hardware, judge_placement, judge_memory),
        config.reward_pool.largest_size if needs_workers(prepared.rewards) else 0,
    )
    allocator.check(plan.roles)
    return plan


def _gpus_each(config: Config, judges: int, hardware: Hardware) -> tuple[float, float, float]:
    """The GPUs of each generator, each learner and each of the judges' generators."""
    generators, parallel = config.generators.count or 1, config.generators.tensor_parallel or 1
    learners = config.learners.count or 1
    judge_parallel = (config.judge_generators.tensor_parallel or 1) if judges else 1
    if hardware.gpus == 0 and parallel == judge_parallel == 1:
        return 0, 0, 0
    if hardware.gpus == generators == parallel == learners == judge_parallel == 1:
        share = fraction(2 + judges)
        return share, share, share
    needed = generators * parallel + learners + judges * judge_parallel
    if needed > hardware.gpus:
        more = f" + {judges * judge_parallel} for judge_generators" if judges else ""
        raise InputError(
            f"this run needs {needed} GPUs (generators.count {generators} x generators.tensor_parallel {parallel} + "
            f"learners.count {learners}{more}), and the cluster has {hardware.gpus} at most. "
            "Lower those keys or add GPUs."
        )
    check_room(hardware, "generators", generators, parallel)
    check_room(hardware, "judge_generators", judges, judge_parallel)
    return parallel, 1, judge_parallel


def _generators(prepared: "PreparedRun", hardware: Hardware) -> GeneratorsConfig:
    from actors.learning.checks import unusual_options

    longest = max(prompts.longest for prompts in prepared.prompt_sets) + prepared.sampling.max_tokens
    memory = _VLLM_MEMORY_SHARED if hardware.gpus == 1 else VLLM_MEMORY_ALONE
    section = decide_engine(prepared.config.generators, "generators", hardware, memory, longest)
    if section.engine == "vllm" and prepared.model.adapter is not None:
        fix = "or set generators.engine=transformers."
        if unusual := unusual_options(prepared.model.adapter):
            raise InputError(f"vLLM cannot serve an adapter with lora.{unusual[0]}. Remove that, {fix}")
        if (prepared.model.lora_rank or 0) > max(LORA_RANKS):
            raise InputError(f"vLLM serves adapters up to rank {max(LORA_RANKS)}. Lower lora.r, {fix}")
        if hardware.gpus and section.dtype == "float32":
            raise InputError(f"vLLM's LoRA kernels have no float32. Use generators.dtype=bfloat16, {fix}")
    return section
