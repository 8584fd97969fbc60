"""Tells a reward's outage, which is no trial's fault, from a reward that fails on what one trial writes."""

import json
from contextlib import suppress
from typing import Any

from actors.errors import UnavailableError
from actors.masking import masked_values
from actors.runtime.storage import atomic_write
from actors.scoring.calls import Failure, RewardRequest
from actors.scoring.config import RewardConfig
from actors.scoring.pool import RewardPool
from pipeline.rollout.batch import ScoredBatch
from tune.definition.spec import SweepSpec
from tune.results.outcome import FOLDER

_COMPLETION_FIELDS = ("completions", "completion_ids", "prompt_text", "finish_reasons")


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
        failures = [
            failure for name, each in batch.failures().items() if name in self._checked_rewards for failure in each
        ]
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
        if self._has_example():
            return
        failed = {record["position"] for record in batch.records() if self._checked_rewards & set(record["failures"])}
        if scored := next((each for each in batch.groups if each.group.id not in failed), None):
            example = {key: getattr(scored.call, key) for key in _COMPLETION_FIELDS}
            example |= {"prompts": self._held_out.digest(), "position": scored.group.id}
            text = json.dumps(masked_values(example), default=list)
            atomic_write(self._file, text.encode())
            self._example = json.loads(text)
