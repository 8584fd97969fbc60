"""The number that trials are ranked by."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

from actors.errors import InputError, suggest
from actors.scoring.config import RewardConfig
from actors.scoring.states import stateful_names

log = logging.getLogger("grpo")

_TOTAL, _ONE_REWARD = "eval/reward", "eval/rewards/"
_LENGTH, _CUT_OFF = "eval/completions/mean_length", "eval/completions/clipped_ratio"


def check_metric(metric: str, variants: Sequence[Sequence[RewardConfig]]) -> None:
    """`variants` are the rewards at different points of the space."""
    names = [str(reward.name) for reward in variants[0]]
    known = [_TOTAL, *(_ONE_REWARD + name for name in names), _LENGTH, _CUT_OFF]
    if f"eval/{metric}" in known:
        raise InputError(
            f"tune.metric {metric} is measured on each trial's own training samples, so it cannot rank them. "
            f"Use eval/{metric}."
        )
    if metric not in known:
        raise InputError(f"tune.metric: {metric!r} is not measured for each held-out prompt. {suggest(metric, known)}")

    def is_fixed(candidate: str) -> bool:
        return all(_definition(candidate, each) == _definition(candidate, variants[0]) for each in variants)

    if not is_fixed(metric):
        others = [each for each in known if each.startswith(_ONE_REWARD) and is_fixed(each)]
        fix = f"Set tune.metric to {' or '.join(others)}" if others else "Add an eval_only reward as tune.metric"
        raise InputError(f"tune.metric: the swept keys change what {metric} means, so it cannot rank trials. {fix}.")
    if stateful := set(_definition(metric, variants[0])) & set(stateful_names(variants[0])):
        log.warning("%s depends on the state of %r, which differs between trials.", metric, min(stateful))


def by_prompt(metric: str, records: Iterable[Mapping[str, Any]]) -> dict[int, float]:
    """Each held-out prompt's mean, from an evaluation's lines in `completions/`."""
    values = defaultdict(list)
    for record in records:
        own = {_TOTAL: record["reward"], _LENGTH: record["tokens"], _CUT_OFF: record["finish_reason"] == "length"}
        value = own[metric] if metric in own else record["rewards"].get(metric.removeprefix(_ONE_REWARD))
        if value is not None:
            values[record["position"]].append(float(value))
    return {position: fmean(each) for position, each in values.items()}


def _definition(metric: str, rewards: Sequence[RewardConfig]) -> dict[str, Any]:
    """All that the metric follows from, by reward."""
    by_name = {str(reward.name): reward for reward in rewards}
    if metric == _TOTAL:
        parts = {name: reward.weight for name, reward in by_name.items() if not reward.eval_only}
    else:
        parts = {metric.removeprefix(_ONE_REWARD): 1.0} if metric.startswith(_ONE_REWARD) else {}
    definition = {}
    while parts:
        name, weight = parts.popitem()
        reward = by_name[name]
        skipped_get_the_highest = bool(reward.only_if) and reward.weight < 0
        definition[name] = (weight, reward.args, reward.clip, reward.only_if, skipped_get_the_highest)
        if reward.only_if and reward.only_if not in definition:
            parts.setdefault(reward.only_if, 1.0)
    return definition
