"""The rewards that the trials share: their settings in the pool, and their outages, which are no trial's fault."""

import json
import logging
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from actors.errors import UnavailableError
from actors.masking import masked_values
from actors.runtime.storage import atomic_write
from actors.scoring.built_ins import as_scored, with_scored_args
from actors.scoring.calls import Failure, RewardRequest
from actors.scoring.config import RewardConfig
from actors.scoring.loading import traits
from actors.scoring.pool import RewardPool
from pipeline.rollout.batch import ScoredBatch
from tune.definition.spec import SweepSpec
from tune.results.outcome import FOLDER

log = logging.getLogger("grpo")

_OUTAGE_WAIT_S = 7 * 86_400

_COMPLETION_FIELDS = ("completions", "completion_ids", "prompt_text", "finish_reasons")


def with_long_outage_wait(reward: RewardConfig) -> RewardConfig:
    """Makes a judge wait out an outage, which would otherwise end one trial after another."""
    scored = as_scored(reward)
    option = traits(scored.fn).outage_wait
    if option is None:
        return reward
    if option in scored.args:
        log.warning("Reward %r: in a sweep, an outage pauses the trials beyond %s.", reward.name, option)
    return with_scored_args(reward, scored.args | {option: _OUTAGE_WAIT_S})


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


class OutageCheck:
    """Rescores a held-out group that once scored well. The group is stored, as an outage may outlast the command."""

    def __init__(self, spec: SweepSpec, rewards: list[RewardConfig]) -> None:
        self._rewards, self._held_out = rewards, spec.widest.held_out
        # A reward whose args are swept may fail because of those args, so its failures prove no outage.
        swept = {key.split(".")[1] for key in spec.keys.values() if key.startswith("rewards.") and ".args." in key}
        self._checked_rewards = {str(reward.name) for index, reward in enumerate(rewards) if str(index) not in swept}
        self._file = spec.folder / FOLDER / "scored-before.json"
        self._example: dict[str, Any] = {}
        with suppress(FileNotFoundError, ValueError):
            self._example = json.loads(self._file.read_bytes())

    async def check_evaluation(self, batch: ScoredBatch, pool: RewardPool) -> None:
        """Rules out an outage before the evaluation's failures count against the trial."""
        checked = [each for name, each in batch.failures().items() if name in self._checked_rewards]
        failures = [failure for each in checked for failure in each]
        if any(not failure.by_text for failure in failures) and not any(each.stops_the_run for each in failures):
            await self.check(pool)
        self._remember(batch)

    async def check(self, pool: RewardPool) -> None:
        """Raises UnavailableError if a reward now fails on the stored group."""
        if not self._has_example():
            return
        prompt = self._held_out[self._example["position"]]
        given = {key: self._example[key] for key in _COMPLETION_FIELDS}
        call = RewardRequest(prompt.where, prompt.content, prompt.columns, **given, evaluation=True)
        results = await pool.view(self._rewards).score(call)
        for reward, result in zip(self._rewards, results, strict=True):
            causes = [score.cause for score in result.scores if isinstance(score, Failure)]
            if causes and reward.name in self._checked_rewards:
                raise UnavailableError(
                    f"reward {reward.name!r} now fails on a completion that it scored before: {causes[0]}. "
                    "Make it work again."
                )

    def _has_example(self) -> bool:
        return self._example.get("prompts") == self._held_out.digest()

    def _remember(self, batch: ScoredBatch) -> None:
        if self._has_example() or self._held_out.has_environment:  # a group cannot be stored with its instances
            return
        failed = {record["position"] for record in batch.records() if self._checked_rewards & set(record["failures"])}
        if scored := next((each for each in batch.groups if each.group.id not in failed), None):
            example = {key: getattr(scored.call, key) for key in _COMPLETION_FIELDS}
            example |= {"prompts": self._held_out.digest(), "position": scored.group.id}
            text = json.dumps(masked_values(example), default=list)
            atomic_write(self._file, text.encode())
            self._example = json.loads(text)
