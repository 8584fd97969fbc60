"""The whole config, and the sections of it that the pipeline itself reads."""

import logging
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, Self, get_args

from pydantic import (
    Field,
    InstanceOf,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    ValidationInfo,
    field_validator,
    model_validator,
)

from actors.config import Section
from actors.environments.calls import Sources
from actors.environments.config import EnvironmentPoolConfig
from actors.errors import suggest
from actors.generation.config import GeneratorsConfig
from actors.learning.config import LearnerOptions, LearnersConfig, LoraSection
from actors.masking import is_masked, leaves, masked_values, remember_secrets, restored
from actors.runtime.storage import RemotePath, locate
from actors.scoring.built_ins import by_name
from actors.scoring.config import RewardConfig, RewardPoolConfig, check_conditions, with_names
from actors.scoring.loading import InScript
from pipeline.config.generation import GenerationKwargs, sort_out_generation_kwargs
from pipeline.config.ray_job import OUTPUT_ROOT
from pipeline.config.stages import StageConfig, resolve_stages
from pipeline.config.tokenizer import TokenizerConfig
from pipeline.config.tools import factories
from pipeline.data.config import FROM_ENVIRONMENT, DataConfig, DataSource

log = logging.getLogger("grpo")

_DEFAULT_COMPLETIONS_PER_STEP = 32
_SMALL_ADAMW = {
    **dict.fromkeys(("adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit", "paged_adamw_32bit"), "bitsandbytes"),
    **dict.fromkeys(("adamw_torch_8bit", "adamw_torch_4bit"), "torchao"),
}

_masks_are_allowed = ContextVar("masks_are_allowed", default=False)

Action = Literal["off", "warn", "stop"]


class HealthConfig(Section):
    """What each health rule does when it fires, and the rules' thresholds."""

    reward_std: Action = "warn"
    kl: Action = "warn"
    flat_reward: Action = "warn"
    identical: Action = "warn"
    cut_off: Action = "warn"
    tool_budget: Action = "warn"
    constant_reward: Action = "warn"
    failing_reward: Action = "stop"
    held_out: Action = "warn"
    sampler: Action = "warn"

    min_reward_std: float = Field(default=0.001, ge=0)
    max_kl: PositiveFloat = 0.5
    flat_steps: int = Field(default=50, ge=4)
    max_cut_off: float = Field(default=0.7, ge=0, lt=1)
    max_over_budget: float = Field(default=0.1, ge=0, lt=1)
    max_sampler_gap: PositiveFloat = 0.1


class RolloutConfig(Section):
    completions_per_step: PositiveInt | None = None  # None means 32, rounded up to whole groups.
    max_staleness: NonNegativeInt | None = None  # None leaves it to the hardware plan.
    resample: int = Field(default=0, ge=0, le=100)


class CoordinatorConfig(Section):
    max_restarts: NonNegativeInt = 5
    save_every_s: PositiveFloat = 1800.0
    resources_timeout_s: PositiveFloat = 3600.0


class TrlConfig(LearnerOptions):
    """The `trl` section: the learner's options, and those of `trl.GRPOConfig` that the pipeline carries out itself."""

    max_steps: int = -1
    num_train_epochs: PositiveFloat = 3.0
    shuffle_dataset: bool = True
    data_seed: NonNegativeInt | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    top_k: NonNegativeInt = 0
    top_p: float = Field(default=1.0, gt=0, le=1)
    min_p: float | None = Field(default=None, ge=0, le=1)
    repetition_penalty: PositiveFloat = 1.0
    generation_kwargs: GenerationKwargs = GenerationKwargs()

    max_tool_calling_iterations: NonNegativeInt | None = None

    scale_rewards: Literal["group", "batch", "none"] = "group"
    multi_objective_aggregation: Literal["sum_then_normalize", "normalize_then_sum"] = "sum_then_normalize"
    mask_truncated_completions: bool = False

    eval_strategy: Literal["steps", "epoch", "no"] = "steps"
    eval_steps: PositiveFloat | None = None
    eval_delay: NonNegativeFloat = 0  # in steps, or in epochs if that is the strategy
    eval_on_start: bool = True
    num_generations_eval: PositiveInt | None = None
    save_strategy: Literal["steps", "epoch", "best", "no"] = "steps"
    save_steps: PositiveFloat = 500
    save_total_limit: PositiveInt | None = None
    load_best_model_at_end: bool = False
    metric_for_best_model: str | None = None
    greater_is_better: bool | None = None

    logging_steps: PositiveFloat = 1
    log_completions: bool | None = None  # When it is unset, completions are kept and shown, but not sent to wandb.
    num_completions_to_print: NonNegativeInt | None = None
    disable_tqdm: bool = False
    report_to: str | list[str] = "none"
    logging_dir: str | None = None
    trackio_space_id: str | None = None
    trackio_bucket_id: str | None = None
    run_name: str | None = None
    project: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _settle_sampling(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        values = sort_out_generation_kwargs(values)
        if values.get("repetition_penalty", 1) != 1 and "vllm_importance_sampling_correction" not in values:
            log.warning(
                "trl.repetition_penalty turns trl.vllm_importance_sampling_correction off, as TRL requires: the "
                "learner does not apply the penalty. rollout.max_staleness then defaults to 0."
            )
            values["vllm_importance_sampling_correction"] = False
        return values

    @property
    def trackers(self) -> list[str]:
        return [
            name for name in ([self.report_to] if isinstance(self.report_to, str) else self.report_to) if name != "none"
        ]

    @field_validator("report_to", mode="before")
    @classmethod
    def _name_trackers(cls, given: Any) -> Any:
        """A single name is stored as text, however it was written."""
        names = [name for name in (given if isinstance(given, list) else [given]) if name not in (None, "none")]
        if names in ([], ["wandb"]):  # These need no import of transformers, which takes seconds.
            return "wandb" if names else "none"
        from transformers.integrations.integration_utils import (
            INTEGRATION_TO_CALLBACK,
            get_available_reporting_integrations,
        )

        names = get_available_reporting_integrations() if names == ["all"] else list(dict.fromkeys(map(str, names)))
        for name in names:
            if name not in INTEGRATION_TO_CALLBACK:
                raise ValueError(f"{name!r} is not a tracker. {suggest(name, INTEGRATION_TO_CALLBACK).rstrip('.')}")
        return names[0] if len(names) == 1 else names

    @field_validator("max_steps")
    @classmethod
    def _validate_max_steps(cls, steps: int) -> int:
        if steps < 1 and steps != -1:
            raise ValueError("should be 1 or more, or -1 to train for num_train_epochs")
        return steps

    @field_validator("optim")
    @classmethod
    def _use_installed_optimiser(cls, optim: str) -> str:
        """Fall back here, not in the learner, so that the run folder names the optimiser in its checkpoints."""
        if optim in _SMALL_ADAMW and not find_spec(_SMALL_ADAMW[optim]):
            log.warning("trl.optim %s is read as adamw_torch_fused: %s is not installed.", optim, _SMALL_ADAMW[optim])
            return "adamw_torch_fused"
        return optim

    @field_validator("eval_steps", "save_steps", "logging_steps")
    @classmethod
    def _validate_interval(cls, steps: float | None) -> float | None:
        if steps and steps > 1 and steps % 1:
            raise ValueError("should be a whole number of steps, or a share of the run below 1")
        return steps

    @property
    def replays_candidates(self) -> bool:
        """Whether the learner normalises over the tokens that the sampler chose from. As in TRL, it is a correction."""
        return self._truncates and self.vllm_importance_sampling_correction

    @property
    def penalises_without_correction(self) -> bool:
        return self.repetition_penalty != 1 and not self.vllm_importance_sampling_correction

    @property
    def learner_follows_sampler(self) -> bool:
        """Whether, with the same weights, the two give a token the same probability."""
        options = self.generation_kwargs
        if self.repetition_penalty != 1 or options.shifts_logits:
            return False
        return self.replays_candidates or not (self._truncates or options.bans_tokens)

    @property
    def _truncates(self) -> bool:
        return bool(self.top_k or self.top_p < 1 or self.min_p or self.generation_kwargs.truncates)


class Config(Section):
    """A run's validated config. Each field is a top-level key, and its type defines the keys below it."""

    model: str = Field(min_length=1)
    output_dir: InstanceOf[Path] | InstanceOf[RemotePath]
    data: DataConfig
    rewards: list[RewardConfig] = Field(min_length=1)
    tools: list[Any] = Field(default_factory=list)
    environment: Any = None  # a factory, or a mapping of names to factories
    tokenizer: TokenizerConfig = TokenizerConfig()
    lora: LoraSection | None = None
    freeze: list[str] = Field(default_factory=list)
    trl: TrlConfig = TrlConfig()
    stages: list[StageConfig] = Field(default_factory=list)
    rollout: RolloutConfig = RolloutConfig()
    generators: GeneratorsConfig = GeneratorsConfig()
    reward_pool: RewardPoolConfig = RewardPoolConfig()
    environment_pool: EnvironmentPoolConfig = EnvironmentPoolConfig()
    judge_generators: GeneratorsConfig = GeneratorsConfig()
    learners: LearnersConfig = LearnersConfig()
    max_gpus: NonNegativeInt | None = None
    coordinator: CoordinatorConfig = CoordinatorConfig()
    health: HealthConfig = HealthConfig()
    tune: dict[str, Any] | None = None  # Only sweeps read this section.

    _folder: Path = PrivateAttr(default_factory=Path.cwd)

    @model_validator(mode="before")
    @classmethod
    def _with_secrets_from_the_environment(cls, values: Any) -> Any:
        return restored(values)

    @model_validator(mode="after")
    def _validate_secrets(self) -> Self:
        """Register the config's secrets for masking, and refuse masks, which a reward must never get as a secret."""
        values = _plain(self)
        remember_secrets(values)
        keys = [".".join(path) for path, value in leaves(values) if is_masked(value)]
        if keys and not _masks_are_allowed.get():
            raise ValueError(
                f"this config was stored without its secrets. Give {' and '.join(keys)} again, in your own config or "
                f"after the command, as in {keys[0]}=VALUE"
            )
        return self

    @field_validator("rewards")
    @classmethod
    def _name_rewards(cls, rewards: list[RewardConfig]) -> list[RewardConfig]:
        rewards = with_names(rewards)
        check_conditions(rewards)
        return rewards

    @field_validator("tools", "environment")
    @classmethod
    def _validate_sources(cls, given: Any, info: ValidationInfo) -> Any:
        if isinstance(given, Mapping) and not (given and all(isinstance(name, str) for name in given)):
            raise ValueError("should give each environment a name, as in {chess: 'games.py:Chess'}")
        for source in given if info.field_name == "tools" else factories(given).values():
            if not callable(source) and not (isinstance(source, str) and source):
                raise ValueError(f"should name code as 'file.py:name' or 'module:name', not {source!r:.80}")
        return given

    @model_validator(mode="after")
    def _validate_episodes(self) -> Self:
        self.data._has_environment = self.environment is not None
        if self.has_episodes and not self.data.chat:
            raise ValueError("data.chat is false, but tools and environments need the chat template. Remove it")
        if isinstance(self.data.train, DataSource) and self.data.train.names == [FROM_ENVIRONMENT]:
            if isinstance(self.environment, Mapping | None):
                raise ValueError("data.train is required, unless there is a single environment that writes the prompts")
            if self.trl.max_steps < 1 or self.data.eval_fraction:
                raise ValueError("without data.train, set trl.max_steps, and give any held-out rows in data.eval")
        most = self.environment_pool.max_instances
        group = max(self.trl.num_generations, self.trl.num_generations_eval or 1)
        if most and most < group:
            raise ValueError(
                f"a group is scored with all its instances. Raise environment_pool.max_instances to {group}"
            )
        return self

    @field_validator("stages")
    @classmethod
    def _resolve_stages(cls, stages: list[StageConfig], info: ValidationInfo) -> list[StageConfig]:
        if not {"rewards", "trl"} <= info.data.keys():
            return stages  # Those sections are invalid, and their errors come first.
        return resolve_stages(stages, info.data["rewards"], info.data["trl"].num_iterations)

    @field_validator("output_dir", mode="before")
    @classmethod
    def _locate_output_dir(cls, folder: Any) -> Any:
        if isinstance(folder, RemotePath):
            return folder
        if not isinstance(folder, str | os.PathLike):
            raise ValueError(f"should be a folder or a URI, not {folder!r:.80}")
        name = os.fspath(folder)
        if not name:
            raise ValueError("is empty; give a folder")
        root = os.environ.get(OUTPUT_ROOT)
        if not root or "://" in name or name.startswith(("/", "~")):
            return locate(name)
        location, mark, query = root.partition("?")
        return locate(f"{location.rstrip('/')}/{os.path.normpath(name)}{mark}{query}")

    @model_validator(mode="after")
    def _validate_batch_size(self) -> Self:
        size, group = self.completions_per_step, self.trl.num_generations
        if size % group:
            sizes = " or ".join(str(n) for n in (size // group * group, (size // group + 1) * group) if n)
            raise ValueError(
                f"rollout.completions_per_step ({size}) is not a multiple of trl.num_generations ({group}). "
                f"Set it to {sizes}"
            )
        return self

    @property
    def max_staleness(self) -> int | None:
        """None leaves it to the hardware plan, which must not choose stale samples that nothing would correct for."""
        if self.rollout.max_staleness is None and self.trl.penalises_without_correction:
            return 0
        return self.rollout.max_staleness

    @property
    def completions_per_step(self) -> int:
        group = self.trl.num_generations
        return self.rollout.completions_per_step or math.ceil(_DEFAULT_COMPLETIONS_PER_STEP / group) * group

    @property
    def all_rewards(self) -> list[RewardConfig]:
        """The top-level rewards, and then those that only stages have."""
        by_names: dict[str | None, RewardConfig] = {}
        for reward in (*self.rewards, *(reward for stage in self.stages for reward in stage.rewards or ())):
            by_names.setdefault(reward.name, reward)
        return list(by_names.values())

    @property
    def has_episodes(self) -> bool:
        """Whether a completion can have several turns, or needs an environment."""
        return bool(self.tools) or self.environment is not None

    @property
    def tool_sources(self) -> Sources:
        return Sources(self.tools, factories(self.environment))

    @property
    def tools_are_in_script(self) -> bool:
        return any(isinstance(code.fn, InScript) for code in self.tool_code)

    @property
    def tool_code(self) -> list[RewardConfig]:
        """The tools and factories in the form of rewards, because their files travel and are kept in the same way."""
        sources = [*self.tools, *factories(self.environment).values()]
        return [RewardConfig(fn=source, name=f"tool_{index}") for index, source in enumerate(sources)]

    @property
    def search_path(self) -> list[str]:
        """Where a reward's module is looked for first: beside the config, then in the working folder."""
        return list(dict.fromkeys([str(self._folder), str(Path.cwd())]))

    def plain(self) -> dict[str, Any]:
        """Return the config as YAML can hold it, with secrets masked and with callables and datasets described."""
        values = masked_values(_plain(self))
        values |= masked_values({"tools": _named(self.tools), "environment": _named(self.environment)})
        values["rollout"]["completions_per_step"] = self.completions_per_step
        return values


@contextmanager
def allowing_masks() -> Iterator[None]:
    """Allow masked secrets, in order to load a stored config whose rewards will not be called."""
    token = _masks_are_allowed.set(True)
    try:
        yield
    finally:
        _masks_are_allowed.reset(token)


def with_defaults(saved: Any, section: Any = Config) -> Any:
    """Add to a stored config, at their defaults, the keys that were introduced after it was written."""
    if isinstance(saved, list):
        return [with_defaults(item, section) for item in saved]
    kinds = _section_types(section)
    if not kinds or not isinstance(saved, dict):
        return saved
    filled = dict(saved)
    for name, field in kinds[0].model_fields.items():
        if name in saved:
            filled[name] = with_defaults(saved[name], field.annotation)
        elif not field.is_required():
            filled[name] = _plain(field.get_default(call_default_factory=True))
    return filled


def _section_types(annotation: Any) -> list[type[Section]]:
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return [annotation]
    return [kind for argument in get_args(annotation) for kind in _section_types(argument)]


def _named(source: Any) -> Any:
    """Describe tools or factories, so that a resumed run notices if another callable has taken the place of one."""
    if isinstance(source, list):
        return list(map(_named, source))
    if isinstance(source, Mapping):
        return {name: _named(each) for name, each in source.items()}
    return f"<callable {RewardConfig(fn=source).function_name}>" if callable(source) else source


def _plain(value: Any) -> Any:
    if isinstance(value, InScript):
        return _plain(value.function)
    if isinstance(value, DataSource):  # Rows that were given in memory are not copied.
        return dict(value) | {"path": _plain(value.path) if value.names else f"<{type(value.path).__name__}>"}
    if isinstance(value, RewardConfig):
        reward = by_name(value)
        fn = reward.fn if isinstance(reward.fn, str) else f"<callable {reward.function_name}>"
        return _plain(dict(reward) | {"fn": fn})
    if isinstance(value, Section | Mapping):
        return {str(key): _plain(item) for key, item in dict(value).items()}
    if isinstance(value, list | tuple | set):
        return [_plain(item) for item in (sorted(value, key=str) if isinstance(value, set) else value)]
    if type(value) is str and value.startswith(("s3://", "gs://", "gcs://")) and "@" in value:
        return str(RemotePath(value))  # This drops the URI's credentials.
    if type(value) in (str, int, float, bool, type(None)):
        return value
    return str(value) if isinstance(value, Path | RemotePath) else f"<{type(value).__name__}>"
