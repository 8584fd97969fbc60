"""The hardware plan: what runs where, decided from the config and the cluster before anything starts."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from actors.errors import InputError
from actors.generation.config import EngineSpec, GeneratorsConfig
from actors.generation.vllm_engine import LORA_RANKS
from actors.generation.vllm_sampling import check_sampling
from actors.learning.config import LearnerSpec
from actors.model.tokenizer import pickle_tokenizer
from actors.runtime.placement import Placement
from actors.scoring.script_calls import needs_workers
from pipeline.cluster.engines import ServedJudge, decide_engine, wanted_judges
from pipeline.cluster.hardware import Hardware
from pipeline.cluster.layout import Layout, fit, whole_gpus
from pipeline.cluster.refusal import too_few_gpus, too_little_memory
from pipeline.cluster.resources import ResourceAllocator, fraction
from pipeline.cluster.shipping import STORAGE_SECRETS, with_driver_files
from pipeline.config.schema import Config
from pipeline.inputs.judges import JudgeModel, served_models
from pipeline.sizing.batch_size import BatchSize
from pipeline.sizing.generators import GeneratorSize
from pipeline.sizing.gpus import ASSUMED_GPU, GB
from pipeline.sizing.learner_memory import LearnerModel
from pipeline.sizing.learners import LearnerSize
from pipeline.sizing.model_shape import ModelShape

if TYPE_CHECKING:  # It imports TRL, and the learners are placed before that has been imported.
    from pipeline.inputs.prepare import PreparedRun

log = logging.getLogger("grpo")


@dataclass(frozen=True)
class Plan:
    hardware: Hardware
    layout: Layout
    max_staleness: int
    engine: EngineSpec
    learner: LearnerSpec
    generators: Placement
    reward_workers: Placement
    learners: Placement
    judges: list[ServedJudge]
    most_reward_workers: int
    environment_workers: Placement | None = None  # None if the run has no tools, or calls them in a script's process
    most_environment_workers: int = 0

    @property
    def roles(self) -> dict[str, Placement]:
        """Each role's placement, by the section of the config that describes it."""
        roles = {"generators": self.generators, "learners": self.learners, "reward_pool": self.reward_workers}
        if self.environment_workers:
            roles["environment_pool"] = self.environment_workers
        return roles | _judge_roles(self.judges)

    @property
    def shares_a_gpu(self) -> bool:
        return self.layout.shares_a_gpu

    @property
    def gpus_used(self) -> int:
        return self.layout.gpus if self.hardware.gpus else 0

    @property
    def slow_path(self) -> str | None:
        """A sentence that says which fast path the learners cannot take, and why."""
        return self.layout.learners.model.path.reason if self.layout.learners else None

    def describe(self) -> str:
        def each(role: Placement) -> str:
            amount, unit = (role.gpus, "GPU") if role.gpus else (role.threads, "thread")
            return f"{amount:g} {unit}{'s' * (amount > 1)} each"

        gpus, engine = self.hardware.gpus, self.engine.config
        machine = f"{self.gpus_used} of {gpus} GPUs" if gpus else f"CPU only, {self.hardware.cpus} cores"
        generators = [f"{self.generators.count} x {engine.engine}", engine.dtype, each(self.generators)]
        if gpus and engine.engine == "vllm":
            generators += [f"{engine.gpu_memory_utilization:.0%} of the memory"]
            generators += [f"up to {engine.vllm_args['max_num_seqs']} sequences"]
            generators += ["asleep while the learner works"] * self.engine.sleeps
        adapter = self.layout.engines[0].shape.adapter
        weights = f"LoRA r{adapter.r}" if adapter else "every weight"
        weights += " on a 4-bit base" if self.learner.source.quantization else ""
        trainer = f"TRL with {self.learner.strategy.upper()}" if self.learners.count > 1 else "TRL"
        learners = [f"{self.learners.count} x {trainer}", weights, each(self.learners)]
        learners += [f"micro-batches of {self.learner.micro_batch_tokens} tokens"] * bool(gpus)
        workers = dict.fromkeys([self.reward_workers.count, self.most_reward_workers])
        tool_workers = self.environment_workers and [self.environment_workers.count, self.most_environment_workers]
        judges = [
            f"{j.placement.count} x {j.engine.config.engine} for {j.model.name}, {each(j.placement)}"
            for j in self.judges
        ]
        pace = "overlap" if self.max_staleness else "take turns"
        roles = {
            "generators": ", ".join(generators),
            "reward workers": " to ".join(map(str, workers)) if self.most_reward_workers else "none, in this process",
            "tool workers": tool_workers and " to ".join(map(str, dict.fromkeys(tool_workers))),
            "judges": "; ".join(judges),
            "learners": ", ".join(learners),
            "slow path": self.slow_path,
            "max_staleness": f"{self.max_staleness} (sampling and training {pace})",
        }
        lines = "".join(f"\n  {role:<16}{text}" for role, text in roles.items() if text)
        return f"Plan: {'one GPU, shared' if self.shares_a_gpu else machine}{lines}"


def make_plan(prepared: "PreparedRun", hardware: Hardware, spreads: bool = True, trains: bool = True) -> Plan:
    """A run that `spreads` takes more GPUs than it needs, to be faster. One that only evaluates has no learners."""
    config = prepared.config
    hardware = hardware.limited_to(config.max_gpus)
    on_gpu = hardware.gpus > 0
    if not on_gpu and (config.trl.bf16 or config.trl.fp16 or config.trl.tf32):
        log.warning("There is no GPU, so trl.bf16, trl.fp16 and trl.tf32 are read as false.")
    layout = _decide(_wanted(prepared, hardware, trains), hardware, config, spreads)
    assert layout.generators
    generators = layout.generators.config

    learner = replace(
        prepared.learner,
        source=with_driver_files(prepared.model.source, STORAGE_SECRETS),
        on_gpu=on_gpu,
        generator_dtype=generators.dtype,
    )
    if size := layout.learners:
        learner = replace(learner, strategy=size.strategy, micro_batch_tokens=size.micro_batch_tokens)
    engine = EngineSpec(
        with_driver_files(prepared.model.source),
        generators,
        prepared.model.lora_rank,
        live_versions=layout.staleness + 1,
        sleeps=layout.sleeps,
        tokenizer=pickle_tokenizer(prepared.model.tokenizer),
    )
    allocator = _allocator(config, hardware, sum(role.count for role in layout.roles.values()), layout.staleness)
    plan = Plan(
        hardware,
        layout,
        layout.staleness,
        engine,
        learner,
        _place(layout.generators, layout, allocator),
        allocator.reward_workers(config.reward_pool),
        _place(layout.learners, layout, allocator) if layout.learners else Placement(0, allocator.cpus),
        _serve(prepared.judges, layout, allocator),
        config.reward_pool.largest_size if needs_workers(prepared.rewards) else 0,
        allocator.workers(config.environment_pool) if _has_tool_workers(config) else None,
        config.environment_pool.largest_size,
    )
    allocator.check(plan.roles)
    return plan


def plan_scoring(
    config: Config, judges: Sequence[JudgeModel], hardware: Hardware
) -> tuple[Placement, list[ServedJudge]]:
    """The placement of the reward pool and its judges, for a command that neither samples nor trains."""
    hardware = hardware.limited_to(config.max_gpus)
    layout = Layout(None, None, wanted_judges(judges, config.judge_generators, hardware))
    layout = _decide(layout, hardware, config, spreads=False) if judges else layout
    # Counted as a run's actors are, which leaves room for the pool to grow.
    actors = config.reward_pool.size + max(sum(judge.count for judge in layout.judges), 2)
    allocator = ResourceAllocator(hardware, actors, overlap=False)
    workers, served = allocator.reward_workers(config.reward_pool), _serve(judges, layout, allocator)
    allocator.check({"reward_pool": workers} | _judge_roles(served))
    return workers, served


def place_learners_on_cpus(config: Config, hardware: Hardware) -> Placement:
    """The learners' part of the plan, which without GPUs needs only the config."""
    count, judges = config.learners.count or 1, len(served_models(config.all_rewards))
    actors = (config.generators.count or 1) + count + judges * (config.judge_generators.count or 1)
    return _allocator(config, hardware, actors, _staleness(config, hardware)).placement(config.learners, count, 0)


def _staleness(config: Config, hardware: Hardware) -> int:
    default = 1 if hardware.gpus > 1 else 0
    return default if config.max_staleness is None else config.max_staleness


def _wanted(prepared: "PreparedRun", hardware: Hardware, trains: bool) -> Layout:
    """The roles and their work, with their sizes still open."""
    config, model, staleness = prepared.config, prepared.model, _staleness(prepared.config, hardware)
    sampling = prepared.sampling if trains else prepared.eval_sampling
    batch = BatchSize(
        config.completions_per_step if trains else len(prepared.held_out) * sampling.count,
        sampling.count,
        sum(prepared.train.lengths) / len(prepared.train),
        max(prompts.longest for prompts in prepared.prompt_sets),
        sampling.max_tokens,
    )
    shape, ranks = ModelShape(model.source, model.adapter), (model.lora_rank or 0) * (staleness + 1)
    generators = GeneratorSize(shape, _engine(prepared, hardware), batch, ranks, batches_at_once=staleness + 1)
    gpu = hardware.gpu_of(whole_gpus(config.learners)) if hardware.gpus else None
    trained_on = [prepared.train, *prepared.stage_data.values()]
    trained = replace(batch, longest_prompt=max(prompts.longest for prompts in trained_on))
    learners = LearnerSize(LearnerModel(shape, prepared.learner, gpu), config.learners, trained) if trains else None
    return Layout(generators, learners, wanted_judges(prepared.judges, config.judge_generators, hardware), staleness)


def _decide(wanted: Layout, hardware: Hardware, config: Config, spreads: bool) -> Layout:
    given = wanted.as_given()
    limit = f"\n  max_gpus allows no more than {config.max_gpus}." if config.max_gpus == hardware.gpus else ""
    if problem := too_few_gpus(given, hardware):
        raise InputError(problem + limit)
    if not hardware.gpus:
        return given
    if any(node.gpus and not node.gpu and node.suits(role) for node in hardware.nodes for role in given.roles.values()):
        log.warning(
            "Some nodes do not say which GPUs they have, so the plan assumes %d GB for each. To name them, give those "
            "nodes a resource such as accelerator_type:L4.",
            ASSUMED_GPU.memory / GB,
        )
    layout = fit(wanted, hardware, spreads)
    if not layout:
        raise InputError(too_little_memory(wanted, hardware) + limit)
    return layout


def _allocator(config: Config, hardware: Hardware, with_models: int, staleness: int) -> ResourceAllocator:
    overlap = staleness > 0 or hardware.gpus > 0
    tool_workers = config.environment_pool.size if _has_tool_workers(config) else 0
    return ResourceAllocator(hardware, with_models + config.reward_pool.size + tool_workers, overlap)


def _has_tool_workers(config: Config) -> bool:
    return config.has_episodes and not config.tools_are_in_script


def _place(size: GeneratorSize | LearnerSize, layout: Layout, allocator: ResourceAllocator) -> Placement:
    gpus: float = size.tensor_parallel if isinstance(size, GeneratorSize) else 1
    if layout.shares_a_gpu:
        gpus = fraction(sum(role.count for role in layout.roles.values()))
    return allocator.placement(size.section, size.count, gpus if allocator.hardware.gpus else 0)


def _serve(models: Sequence[JudgeModel], layout: Layout, allocator: ResourceAllocator) -> list[ServedJudge]:
    sizes = zip(models, layout.judges, strict=True)
    return [ServedJudge.of(model, size, _place(size, layout, allocator)) for model, size in sizes]


def _judge_roles(served: Sequence[ServedJudge]) -> dict[str, Placement]:
    return {f"judge_generators for {judge.model.name}": judge.placement for judge in served}


def _engine(prepared: "PreparedRun", hardware: Hardware) -> GeneratorsConfig:
    from actors.learning.checks import splits_experts, unusual_options

    section = decide_engine(prepared.config.generators, "generators", hardware)
    if section.engine == "vllm":
        check_sampling(prepared.sampling)
    if section.engine == "vllm" and prepared.model.adapter is not None:
        fix = "or set generators.engine=transformers."
        if unusual := unusual_options(prepared.model.adapter):
            raise InputError(f"vLLM cannot serve an adapter with lora.{unusual[0]}. Remove that, {fix}")
        if splits_experts(prepared.model.adapter):
            raise InputError(f"vLLM needs an adapter on all of the experts' projections or on none. Change lora, {fix}")
        if (prepared.model.lora_rank or 0) > max(LORA_RANKS):
            raise InputError(f"vLLM serves adapters up to rank {max(LORA_RANKS)}. Lower lora.r, {fix}")
        if hardware.gpus and section.dtype == "float32":
            raise InputError(f"vLLM's LoRA kernels have no float32. Use generators.dtype=bfloat16, {fix}")
    return section
