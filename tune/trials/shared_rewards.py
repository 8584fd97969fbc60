"""The rewards' settings as the shared reward pool needs them."""

import logging
from collections.abc import Sequence
from typing import Any

from actors.scoring.built_ins import as_scored, with_scored_args
from actors.scoring.config import RewardConfig
from actors.scoring.loading import traits

log = logging.getLogger("grpo")

_OUTAGE_WAIT_S = 7 * 86_400


def with_long_outage_wait(rewards: Sequence[RewardConfig]) -> list[RewardConfig]:
    """Makes judges wait out an outage, which would otherwise end one trial after another."""

    def waiting(reward: RewardConfig) -> RewardConfig:
        scored = as_scored(reward)
        option = traits(scored.fn).outage_wait
        if option is None:
            return reward
        if option in scored.args:
            log.warning("Reward %r: in a sweep, an outage pauses the trials beyond %s.", reward.name, option)
        return with_scored_args(reward, scored.args | {option: _OUTAGE_WAIT_S})

    return [waiting(reward) for reward in rewards]


def for_trial(
    trial: Sequence[RewardConfig], unswept: Sequence[RewardConfig], in_pool: Sequence[RewardConfig]
) -> list[RewardConfig]:
    """Returns the trial's rewards with the changes that were made to the args of the pool's rewards."""
    triples = zip(trial, unswept, in_pool, strict=True)
    return [own.model_copy(update={"args": _merged(own.args, base.args, pool.args)}) for own, base, pool in triples]


def _merged(own: Any, base: Any, in_pool: Any) -> Any:
    if own == base:
        return in_pool
    if all(isinstance(each, dict) for each in (own, base, in_pool)):
        return in_pool | {key: _merged(own[key], base[key], in_pool[key]) if key in base else own[key] for key in own}
    return own
