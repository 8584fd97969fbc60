"""The keys `tools` and `environment`, and what they imply for the rest of a config."""

from collections.abc import Mapping, Sequence
from typing import Any

from actors.environments.loading import environment_class, loading

ENVIRONMENT_REWARD = "environment_reward"  # the built-in that reports what `get_reward` returned


def factories(environment: Any) -> dict[str | None, Any]:
    """The factories by name. A single one has no name."""
    if isinstance(environment, Mapping):
        return dict(environment)
    return {} if environment is None else {None: environment}


def key_of(name: str | None) -> str:
    return "environment" if name is None else f"environment.{name}"


def environment_rewards(environment: Any, listed: Sequence[Any], search_path: Sequence[str]) -> list[dict[str, Any]]:
    """As in TRL, each class with `get_reward` adds a reward of weight 1. Returns those that are not `listed` yet."""
    own = [each for each in listed if isinstance(each, dict) and each.get("fn") == ENVIRONMENT_REWARD]
    covered = [each["args"].get("environment") if isinstance(each.get("args"), dict) else None for each in own]
    if None in covered:
        return []
    names: list[str] = []
    for name, source in factories(environment).items():
        with loading(key_of(name), search_path):
            kind = environment_class(source)
        if hasattr(kind, "get_reward") and kind.__name__ not in (*names, *covered):
            names.append(kind.__name__)
    return [{"fn": ENVIRONMENT_REWARD, "name": name, "args": {"environment": name}} for name in names]
