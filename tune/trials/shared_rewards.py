"""The rewards as the shared pool runs them."""

import logging
from collections.abc import Sequence
from typing import Any

from actors.scoring.built_ins import as_scored
from actors.scoring.config import RewardConfig

log = logging.getLogger("grpo")

_OUTAGE_WAIT_S = 7 * 86_400


def with_long_outage_wait(rewards: Sequence[RewardConfig]) -> list[RewardConfig]:
    """With judges that wait out an outage, which would otherwise end one trial after another."""

    def waiting(reward: RewardConfig) -> RewardConfig:
        scored = as_scored(reward)
        if scored.fn != "judge":
            return reward
        if "outage_wait_s" in scored.args:
            log.warning("Reward %r: in a sweep, an outage pauses the trials beyond outage_wait_s.", reward.name)
        args = scored.args | {"outage_wait_s": _OUTAGE_WAIT_S}
        return reward.model_copy(update={"args": args if reward.fn == "judge" else reward.args | {"args": args}})

    return [waiting(reward) for reward in rewards]


def for_trial(
    trial: Sequence[RewardConfig], unswept: Sequence[RewardConfig], in_pool: Sequence[RewardConfig]
) -> list[RewardConfig]:
    """The trial's rewards, with what the pool has changed in the unswept ones' args."""
    triples = zip(trial, unswept, in_pool, strict=True)
    return [own.model_copy(update={"args": _merged(own.args, base.args, pool.args)}) for own, base, pool in triples]


def _merged(own: Any, base: Any, in_pool: Any) -> Any:
    if own == base:
        return in_pool
    if all(isinstance(each, dict) for each in (own, base, in_pool)):
        return in_pool | {key: _merged(own[key], base[key], in_pool[key]) if key in base else own[key] for key in own}
    return own
