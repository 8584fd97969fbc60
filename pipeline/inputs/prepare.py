"""Prepares and checks everything about a run that can be known before Ray starts or any weights load."""

import logging
import math
from dataclasses import dataclass, field, replace
from pathlib import Path

from actors.environments.config import EnvironmentPoolConfig
from actors.errors import InputError
from actors.generation.config import GeneratorsConfig
from actors.learning.checks import check_learner
from actors.learning.config import LearnerOptions, LearnerSpec
from actors.model.loading import is_blank
from actors.runtime.storage import StoragePath
from actors.scoring.built_ins import as_scored, for_this_run
from actors.scoring.config import RewardConfig
from actors.scoring.loading import InScript, traits
from actors.types import Sampling
from pipeline.config.best import validate_best_options
from pipeline.config.schema import Config, HealthConfig
from pipeline.config.stages import PER_STAGE
from pipeline.config.tools import ENVIRONMENT_REWARD
from pipeline.inputs.judges import JudgeModel, inspect_judges
from pipeline.inputs.model import StartingModel, inspect_model, validate_rope_lengths, validate_token_ids
from pipeline.inputs.model_source import Identity
from pipeline.inputs.prompt_sets import Prompts, check_rewards_on, tokenise
from pipeline.inputs.sampling import for_evaluation, for_training
from pipeline.inputs.schedule import Schedule, StageSpan
from pipeline.inputs.stages import Stage, StagePrompts, tokenise_stages, validate_stage_rewards, warn_unused
from pipeline.inputs.stream import PromptStream
from pipeline.inputs.tables import read_tables

log = logging.getLogger("grpo")

_NEED_A_SWITCH = {
    "sync_ref_model": ("ref_model_mixup_alpha", "ref_model_sync_steps"),
    "use_adaptive_entropy": ("entropy_target", "entropy_coef_delta", "entropy_coef_min", "entropy_coef_max"),
}


@dataclass(frozen=True)
class PreparedRun:
    """A config that has passed every check, with the prompts, schedule and model details that follow from it."""

    config: Config
    model: StartingModel
    rewards: list[RewardConfig]  # with the options that the run supplies
    judges: list[JudgeModel]  # the judges that the run serves itself
    train: Prompts
    held_out: Prompts
    schedule: Schedule
    sampling: Sampling
    eval_sampling: Sampling
    learner: LearnerSpec  # set up for a CPU, until the hardware plan is known
    stage_data: StagePrompts = field(default_factory=dict)

    @property
    def stages(self) -> list[Stage]:
        stages = []
        for index, stage in enumerate(self.config.stages):
            rewards = stage.trains_on(self.config.rewards)
            settings = {reward.name: {key: getattr(reward, key) for key in PER_STAGE} for reward in rewards}
            stages.append(Stage(self.stage_data.get(index, self.train), settings))
        return stages

    @property
    def user_code(self) -> list[RewardConfig]:
        """All that has files for the run folder to keep, and for a resumed run to compare."""
        return [*self.rewards, *self.config.tool_code]

    @property
    def prompt_sets(self) -> list[Prompts]:
        return [self.train, self.held_out, *self.stage_data.values()]


def prepare(config: Config, recorded: Identity | None = None, runs_here: bool = True) -> PreparedRun:
    """Read and check a run's inputs. `recorded` identifies the model that the run started from, if it has started.

    A run that is only planned here does not need the model's weights.
    """
    validate_best_options(config)
    tables = read_tables(config.data, config.stages)
    model = inspect_model(config, recorded, runs_here)
    train, held_out = tokenise(tables, config, model.tokenizer, model.context_length, model.toolset)
    if not tables.train:
        train = PromptStream(config, model.tokenizer, model.context_length, model.toolset)
    stage_data = tokenise_stages(tables, config, model.tokenizer, model.context_length, model.toolset)
    prepared = assemble(config, model, train, held_out, config.output_dir, stage_data)
    if config.stages:
        validate_stage_rewards(config, prepared.stages, held_out, prepared.rewards)
        warn_unused(config, prepared.stages, prepared.schedule, train)
    else:
        check_rewards_on(train, held_out, prepared.rewards, config.search_path)
    check_learner(prepared.learner, model.adapter, runs_here)
    validate_token_ids(model, prepared.prompt_sets)
    prepared = replace(prepared, judges=inspect_judges(prepared.rewards, runs_here))
    if runs_here and model.source.adapter and not is_blank(model.source):
        log.info("Training continues from the adapter in %s, which is also the reference for KL.", config.model)
    _warn_ineffective_options(prepared)
    return prepared


def assemble(
    config: Config,
    model: StartingModel,
    train: Prompts,
    held_out: Prompts,
    judge_folder: StoragePath,
    stage_data: StagePrompts | None = None,
) -> PreparedRun:
    """Build a run, without judges to serve, from inputs that are already loaded. It reads no files, so it is quick."""
    trl = config.trl
    stage_data = stage_data or {}
    rewards = for_this_run(config.all_rewards, judge_folder, model.tokenizer.name_or_path)
    if not any(reward.weight and not reward.eval_only for reward in config.rewards):
        raise InputError("rewards: every weight is 0 or eval_only, so nothing could be learned. Give one a weight.")

    _validate_instance_limit(config, rewards)

    data = [stage_data.get(index, train) for index in range(len(config.stages))]
    spans = [
        StageSpan(stage.steps, len(prompts), data.index(prompts), prompts.shares)
        for stage, prompts in zip(config.stages, data, strict=True)
    ]
    whole_run = StageSpan(None, len(train), shares=train.shares)
    if isinstance(train, PromptStream):  # As in TRL, the whole run is one epoch.
        groups = config.completions_per_step // trl.num_generations
        whole_run = StageSpan(None, math.ceil(trl.max_steps / trl.num_iterations) * groups, is_stream=True)
    schedule = Schedule(trl, len(train), config.completions_per_step, spans or [whole_run])
    options = LearnerOptions(**{name: getattr(trl, name) for name in LearnerOptions.model_fields})
    new_adapter = None if model.source.adapter else config.lora
    learner = LearnerSpec(
        model.source,
        new_adapter,
        options,
        schedule.max_steps,
        Path(),
        strategy="fsdp" if config.learners.strategy == "fsdp" else "ddp",
        timeout_s=config.learners.timeout_s,
        start_timeout_s=config.learners.start_timeout_s,
        max_sampler_gap=_max_sampler_gap(config),
        freeze=tuple(config.freeze),
    )
    validate_rope_lengths(model, [train, held_out, *data], config)
    sampling = for_training(trl, model, chat=any(prompts.has_chat for prompts in (train, held_out, *data)))
    eval_sampling = for_evaluation(trl, sampling)
    return PreparedRun(
        config, model, rewards, [], train, held_out, schedule, sampling, eval_sampling, learner, stage_data
    )


def _validate_instance_limit(config: Config, rewards: list[RewardConfig]) -> None:
    """Refuse a limit under which groups that hold instances would wait for ever for groups that need some."""
    most, batch = config.environment_pool.max_instances, config.completions_per_step
    if not most or config.environment is None:
        return
    if most < batch and any(isinstance(as_scored(reward).fn, InScript) for reward in rewards):
        raise InputError(
            f"a reward in the script's process gets a whole batch of {batch} instances. Raise "
            "environment_pool.max_instances to that, or move the rewards with an override of reward_pool."
        )
    has_state = any(reward.stateful or traits(reward.fn).weighting for reward in rewards)
    if config.rollout.resample and has_state and config.max_staleness != 0:
        raise InputError(
            "environment_pool.max_instances, rollout.resample and a stateful reward work together only at "
            "rollout.max_staleness=0. Set that, or remove one of them."
        )


def _max_sampler_gap(config: Config) -> float | None:
    """Return the gap at which the first batch stops the run. A limit below the default only warns earlier."""
    has_other_weights = config.generators.vllm_args.keys() & {"quantization", "kv_cache_dtype"}
    if config.health.sampler == "off" or has_other_weights or not config.trl.learner_follows_sampler:
        return None
    return max(config.health.max_sampler_gap, HealthConfig().max_sampler_gap)


def _warn_ineffective_options(prepared: PreparedRun) -> None:
    config, trl = prepared.config, prepared.config.trl
    if not prepared.held_out and (trl.eval_steps or trl.num_generations_eval or config.data.max_eval_prompts):
        log.warning("Evaluation options are set without data.eval or data.eval_fraction: nothing will be evaluated.")
    if prepared.held_out and trl.eval_strategy == "no":
        log.warning("There are held-out prompts, but trl.eval_strategy is 'no': nothing will be evaluated.")
    for key in ("eval_steps", "save_steps"):
        if key in trl.model_fields_set and prepared.schedule.interval(getattr(trl, key) or 0) % trl.num_iterations:
            message = "trl.%s falls inside a batch of %d steps, so it waits for the batch to end."
            log.warning(message, key, trl.num_iterations)
    if trl.penalises_without_correction and config.max_staleness:
        log.warning(
            "With trl.repetition_penalty, nothing corrects for stale samples. Set rollout.max_staleness=0, or "
            "trl.vllm_importance_sampling_correction=true."
        )
    if trl.sync_ref_model and not trl.beta:
        log.warning("trl.sync_ref_model is not needed: at trl.beta 0 there is no reference model.")
    for switch, keys in _NEED_A_SWITCH.items():
        for key in keys:
            if not getattr(trl, switch) and getattr(trl, key) != getattr(LearnerOptions(), key):
                log.warning("trl.%s is not needed: trl.%s is false.", key, switch)
    for reward in config.rewards:
        if reward.eval_only and not prepared.held_out:
            message = "Reward %r is eval_only. Without data.eval or data.eval_fraction, it will never be measured."
            log.warning(message, reward.name)
    classes = prepared.model.toolset.rewarding.values() if prepared.model.toolset else ()
    for reward in config.all_rewards:
        if reward.fn == ENVIRONMENT_REWARD and not any(reward.args.get("environment") in (None, c) for c in classes):
            log.warning("Reward %r will score nothing: the run has no such environment with get_reward.", reward.name)
    if not config.has_episodes and trl.max_tool_calling_iterations is not None:
        log.warning("trl.max_tool_calling_iterations is not needed: the run has no tools.")
    if not config.has_episodes and config.environment_pool != EnvironmentPoolConfig():
        log.warning("environment_pool is set, but the run has neither tools nor an environment.")
    if config.tools and config.environment is None and config.environment_pool.max_instances:
        log.warning("environment_pool.max_instances is not needed: plain tools have no instances.")
    if not prepared.judges and config.judge_generators != GeneratorsConfig():
        log.warning("judge_generators is set, but the run serves no judge. It serves only those without base_url.")
