"""Turns the datasets, rewards and arguments that a script gave its trainer into a config."""

import inspect
import logging
import re
from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from transformers import AutoModelForSequenceClassification, AutoTokenizer, PreTrainedModel

from actors.errors import InputError, PromptLimitError
from actors.runtime.storage import StoragePath
from actors.scoring.built_ins import as_scored, by_name
from actors.scoring.config import RewardConfig
from actors.scoring.loading import InScript, comes_from_library, traits, without_partials
from pipeline.config.load import load_config
from pipeline.config.ray_job import located
from pipeline.config.schema import Config
from pipeline.config.tools import factories
from pipeline.drop_in.arguments import RunLength, evaluation_options, run_length, trl_section
from pipeline.drop_in.best import best_options
from pipeline.drop_in.callbacks import reports_to_wandb
from pipeline.drop_in.datasets import eval_sources, validate_datasets
from pipeline.drop_in.model_io import location, snapshot

log = logging.getLogger("grpo")

T = TypeVar("T")

_WORTH_MOVING = 0.2  # A reward that takes this share of the steps' time gets a notice.


@dataclass(frozen=True)
class ScriptInputs:
    args: Any
    rewards: list[dict[str, Any]]
    train: Any
    held_out: Any
    state_for: Callable[[Any], Any] | None = None  # returns the `trainer_state` for a call of a script's reward
    tools: Sequence[Any] = ()
    environment: Any = None
    begin_step: Callable[[], None] | None = None

    def __post_init__(self) -> None:
        validate_datasets(self.train, self.held_out)

    @property
    def output_dir(self) -> StoragePath:
        return located(self.args.output_dir)

    def length(self) -> RunLength:
        return run_length(self.args, len(self.train) if isinstance(self.train, Sized) else None)

    def config(self, model: Mapping[str, Any]) -> Config:
        """Builds the config. `model` holds the keys that `UserModel` returns."""
        args, length = self.args, self.length()
        trl = trl_section(args, length)
        trl["report_to"] = "wandb" if reports_to_wandb(args) else "none"
        trl["model_init_kwargs"] = dict(model["model_init_kwargs"])
        if args.trust_remote_code:
            trl["model_init_kwargs"]["trust_remote_code"] = True
        data = {} if self.train is None else {"train": {"path": self.train}}
        if self.held_out is not None:
            data["eval"] = eval_sources(self.held_out)
            trl |= evaluation_options(args, length) | best_options(args)
        values = {"model": model["model"], "lora": model["lora"], "output_dir": self.output_dir, "data": data}
        rollout = {"completions_per_step": length.completions_per_step}
        values |= {"rewards": self.rewards, "trl": trl, "rollout": rollout, "freeze": model.get("freeze", [])}
        values |= {"tools": list(self.tools), "environment": self.environment}
        overrides = getattr(args, "overrides", None) or ()
        config = keep_rewards_in_script(load_config(values, overrides), overrides, self.state_for)
        return keep_tools_in_script(config, overrides, self.begin_step)


def with_fitting_prompts(use: Callable[[Config], T], config: Config) -> T:
    """Calls `use`, and again without `max_prompt_length` if no prompt fits. Older TRL cut prompts to that limit."""
    try:
        return use(config)
    except PromptLimitError:
        log.warning("Every prompt is longer than max_prompt_length. None is ever cut, so all are kept whole.")
    return use(config.model_copy(update={"data": config.data.model_copy(update={"max_prompt_tokens": None})}))


def as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def resolve_weights(args: Any, given_to_trainer: Any, count: int) -> list[float]:
    """Returns the rewards' weights, which scripts give either to `GRPOConfig` or to the trainer."""
    weights = [1.0] * count if args.reward_weights is None else list(map(float, args.reward_weights))
    if given_to_trainer is not None:
        given = list(map(float, given_to_trainer))
        if args.reward_weights is not None and weights != given:
            raise InputError("reward_weights is given to both GRPOConfig and GRPOTrainer, and differs. Remove one.")
        log.warning("reward_weights, given to the trainer, is read as GRPOConfig's reward_weights.")
        weights = given
    if len(weights) != count:
        raise InputError(f"reward_weights has {len(weights)} numbers for {count} reward_funcs. Give one for each.")
    return weights


def reward_entries(funcs: list[Any], tokenizers: list[Any], folder: Path, remote_code: bool) -> list[dict[str, Any]]:
    """Returns the config's `rewards`. A reward model whose weights or tokenizer are in memory is saved in `folder`."""
    if tokenizers and len(tokenizers) != len(funcs):
        raise InputError(
            f"reward_processing_classes has {len(tokenizers)} entries for {len(funcs)} reward_funcs. Give one for "
            "each, with None for a function."
        )
    entries: list[dict[str, Any]] = []
    for func, tokenizer in zip(funcs, tokenizers or [None] * len(funcs), strict=True):
        if not isinstance(func, str | Path | PreTrainedModel):
            entries.append({"fn": func})
            continue
        source = func.name_or_path if isinstance(func, PreTrainedModel) else str(func)
        name = Path(source).name or "reward_model"
        name += f"_{len(entries) + 1}" if any(entry.get("name") == name for entry in entries) else ""
        in_memory = tokenizer is not None or isinstance(func, PreTrainedModel)
        model = _saved(func, source, tokenizer, folder, remote_code) if in_memory else location(source)
        entries.append({"fn": "reward_model", "name": name, "args": {"model": model, "trust_remote_code": remote_code}})
    return entries


def _saved(model: Any, source: str, tokenizer: Any, folder: Path, remote_code: bool) -> str:
    try:
        if tokenizer is None:
            tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=remote_code)
        if not isinstance(model, PreTrainedModel):
            model, loading = AutoModelForSequenceClassification.from_pretrained(
                source, trust_remote_code=remote_code, output_loading_info=True
            )
            if loading["missing_keys"]:
                raise ValueError("it is not a trained sequence classifier")
    except (OSError, ValueError) as error:
        raise InputError(
            f"cannot load the reward model {source!r} or its tokenizer ({error}). Check the name, or give the "
            "tokenizer in reward_processing_classes."
        ) from None
    return snapshot(folder, model.save_pretrained, tokenizer.save_pretrained)


def keep_rewards_in_script(config: Config, overrides: Sequence[str], state_for: Callable[[Any], Any] | None) -> Config:
    """An override of `reward_pool` moves every reward to the pool, and one of `rewards.N` moves reward N."""
    keys = [override.partition("=")[0].split(".") for override in overrides]
    if any(key[0] == "reward_pool" or key == ["rewards"] for key in keys):
        return config
    moved = {int(key[1]) for key in keys if key[0] == "rewards"}
    rewards = [each if index in moved else _in_script(each, state_for) for index, each in enumerate(config.rewards)]
    return config.model_copy(update={"rewards": rewards})


def keep_tools_in_script(config: Config, overrides: Sequence[str], begin_step: Callable[[], None] | None) -> Config:
    """An override of `environment_pool` moves the tools and environments to that pool, as does naming one by file."""
    is_moved = any(re.match(r"environment_pool[.=]", override) for override in overrides)
    if is_moved or not config.has_episodes or any(isinstance(code.fn, str) for code in config.tool_code):
        return config
    if config.environment is not None:
        _validate_rewards_reach_environments(config)
    tools = [_kept(tool, begin_step) for tool in config.tools]
    named = {name: _kept(factory, begin_step) for name, factory in factories(config.environment).items()}
    return config.model_copy(update={"tools": tools, "environment": named.get(None, named or None)})


def _kept(source: Any, begin_step: Callable[[], None] | None) -> InScript:
    kept = InScript(RewardConfig(fn=source).function_name, source)
    kept.before_training = begin_step
    return kept


def _validate_rewards_reach_environments(config: Config) -> None:
    for reward in map(as_scored, config.rewards):
        is_in_pool = _is_user_reward(reward.fn) and not isinstance(reward.fn, InScript)
        if is_in_pool and "environments" in inspect.signature(reward.fn).parameters:
            raise InputError(
                f"reward {reward.name!r} runs in the reward pool, and cannot read environments in this process. Move "
                "those too, with an override such as environment_pool.max_workers=16."
            )


def warn_slow_rewards(config: Config, step_seconds: float) -> None:
    for index, reward in enumerate(map(as_scored, config.rewards)):
        if isinstance(reward.fn, InScript) and reward.fn.seconds > _WORTH_MOVING * step_seconds > 0:
            log.info(
                "Reward %r ran in this process for %.0f%% of the steps' time. The reward pool would score groups side "
                "by side, while others are still sampled. If the reward needs nothing live from the script, move it "
                "there with the override rewards.%d.timeout_s=60, or move all with reward_pool.max_workers=16.",
                *(reward.name, 100 * min(1, reward.fn.seconds / step_seconds), index),
            )


def _in_script(reward: RewardConfig, state_for: Callable[[Any], Any] | None) -> RewardConfig:
    """Built-ins stay in the pool, which gives them their deadlines, limits and caches."""
    named = by_name(reward)
    wrapped = named.args.get("reward")
    if traits(named.fn).weighting and _is_user_reward(wrapped):
        own = InScript(RewardConfig(fn=wrapped).function_name, wrapped, state_for)
        return named.model_copy(update={"args": named.args | {"reward": own}})
    if _is_user_reward(reward.fn):
        return reward.model_copy(update={"fn": InScript(reward.function_name, reward.fn, state_for)})
    return reward


def _is_user_reward(fn: Any) -> bool:
    return callable(fn) and not comes_from_library(without_partials(fn))
