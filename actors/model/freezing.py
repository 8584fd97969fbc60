"""Which weights the patterns of the config's `freeze` name."""

import fnmatch
import re
from collections.abc import Sequence
from typing import Any


def weights_by_name(model: Any) -> dict[str, Any]:
    """The weights that could train, without what peft adds to a name. A tied weight appears under each name."""
    weights = dict(model.named_parameters(remove_duplicate=False))
    if not hasattr(model, "get_base_model"):
        return weights
    adapter = f".{model.active_adapter}."
    return {
        name.removeprefix("base_model.model.").replace(adapter, "."): weight
        for name, weight in weights.items()
        if adapter in name
    }


def matching(model: Any, patterns: Sequence[str]) -> set[Any]:
    """A pattern names a weight, or a module and so every weight in it. It may have the wildcards of `fnmatch`."""
    if not patterns:
        return set()
    matches = re.compile("|".join(fnmatch.translate(f"{pattern}.*") for pattern in patterns)).match
    return {weight for name, weight in weights_by_name(model).items() if matches(f"{name}.")}


def freeze(model: Any, patterns: Sequence[str]) -> None:
    for weight in matching(model, patterns):
        weight.requires_grad_(False)


def frozen_patterns(model: Any) -> list[str]:
    """Names the largest modules that are frozen. A wholly frozen model has none: `merge_and_unload` leaves it so."""
    weights = weights_by_name(model)
    training = {prefix for name, weight in weights.items() if weight.requires_grad for prefix in _prefixes(name)}
    frozen = [name for name, weight in weights.items() if training and not weight.requires_grad]
    return list(dict.fromkeys(next(prefix for prefix in _prefixes(name) if prefix not in training) for name in frozen))


def _prefixes(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:length]) for length in range(1, len(parts) + 1)]
