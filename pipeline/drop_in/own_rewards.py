"""Decides which of a script's rewards run in its process, and says when the reward pool would be faster."""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

from actors.scoring.built_ins import as_scored, by_name
from actors.scoring.config import RewardConfig
from actors.scoring.loading import InScript, comes_from_library, traits
from pipeline.config.schema import Config

log = logging.getLogger("grpo")

_WORTH_MOVING = 0.2  # A reward that takes this share of the steps' time gets a notice.


def keep_rewards_in_script(config: Config, overrides: Sequence[str], state_for: Callable[[Any], Any] | None) -> Config:
    """An override of `reward_pool` moves every reward to the pool, and one of `rewards.N` moves reward N."""
    keys = [override.partition("=")[0].split(".") for override in overrides]
    if any(key[0] == "reward_pool" or key == ["rewards"] for key in keys):
        return config
    moved = {int(key[1]) for key in keys if key[0] == "rewards"}
    rewards = [each if index in moved else _in_script(each, state_for) for index, each in enumerate(config.rewards)]
    return config.model_copy(update={"rewards": rewards})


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
    while isinstance(fn, functools.partial):
        fn = fn.func
    return callable(fn) and not comes_from_library(fn)
