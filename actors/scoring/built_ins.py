"""The built-ins that the run has a hand in: it supplies some of their options, and takes `adaptive` apart."""

import functools
from collections.abc import Sequence
from typing import Any

from actors.errors import InputError, sentence
from actors.runtime.storage import StoragePath
from actors.scoring.config import RewardConfig
from actors.scoring.loading import comes_from_library, library


def for_this_run(
    rewards: Sequence[RewardConfig], folder: StoragePath, tokenizer: str, account: str = ""
) -> list[RewardConfig]:
    """`folder` is the run folder, and `tokenizer` the policy's Hub id or folder. `account` keeps spending apart."""

    def completed(reward: RewardConfig, fn: Any, args: dict[str, Any]) -> dict[str, Any]:
        fn, args = _by_name(fn, args)
        if fn == "adaptive" and isinstance(args.get("args", {}), dict) and args.get("reward"):
            inner = completed(reward, args["reward"], args.get("args", {}))
            args = args | {"reward": inner["fn"], "args": inner["args"]}
        elif fn == "judge":
            args = {
                "folder": getattr(folder, "uri", str(folder)),
                "name": f"{account}{reward.name}",
                "timeout_s": reward.timeout_s,
            } | args
        elif fn == "thinking":
            args = {"tokenizer": tokenizer} | args
        return {"fn": fn, "args": args}

    return [reward.model_copy(update=completed(reward, reward.fn, reward.args)) for reward in rewards]


def by_name(reward: RewardConfig) -> RewardConfig:
    fn, args = _by_name(reward.fn, reward.args)
    return reward.model_copy(update={"fn": fn, "args": args})


def weighting(reward: RewardConfig) -> Any:
    """The rule of an `adaptive` reward, or None."""
    try:
        return library()._adaptive.Weighting(reward.args) if reward.fn == "adaptive" else None
    except ValueError as error:
        raise InputError(sentence(error)) from None


def as_scored(reward: RewardConfig) -> RewardConfig:
    """What workers run. For `adaptive` that is the wrapped reward, so only the weight has to wait its turn."""
    rule = weighting(reward)
    if rule is None:
        return reward
    return reward.model_copy(update={"fn": rule.options.reward, "args": rule.options.args})


def judges(rewards: Sequence[RewardConfig]) -> list[Any]:
    return [library().judge(**reward.args) for reward in map(as_scored, rewards) if reward.fn == "judge"]


def _by_name(fn: Any, args: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """These three get the same help when Python code passes them as objects."""
    inner, given = (fn.func, fn.keywords) if isinstance(fn, functools.partial) and not fn.args else (fn, {})
    name = str(getattr(inner, "__module__", "")).rpartition("._")[2]
    if comes_from_library(inner) and name in ("judge", "adaptive", "thinking"):
        return name, getattr(inner, "given", {}) | given | args
    return fn, args
