"""Telling a reward that is out of order, which is no trial's fault, from one that fails on what a trial writes."""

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

_OF_THE_COMPLETIONS = ("completions", "completion_ids", "prompt_text", "finish_reasons")


class OutageCheck:
    """Keeps one held-out group that the rewards have scored, in a file, because an outage may outlast the command."""

    def __init__(self, spec: SweepSpec, rewards: list[RewardConfig]) -> None:
        """`rewards` are the pool's. One whose args are swept may fail by those, so it is not judged here."""
        self._rewards, self._held_out = rewards, spec.widest.held_out
        swept = {key.split(".")[1] for key in spec.keys.values() if key.startswith("rewards.") and ".args." in key}
        self._judged = {str(reward.name) for index, reward in enumerate(rewards) if str(index) not in swept}
        self._file = spec.folder / FOLDER / "scored-before.json"
        self._example: dict[str, Any] = {}
        with suppress(FileNotFoundError, ValueError):
            self._example = json.loads(self._file.read_bytes())

    async def check_evaluation(self, batch: ScoredBatch, pool: RewardPool) -> None:
        """Before its failures are counted against the trial."""
        failures = [failure for name, each in batch.failures().items() if name in self._judged for failure in each]
        if any(not failure.by_text for failure in failures) and not any(each.stops_the_run for each in failures):
            await self.check(pool)
        self._remember(batch)

    async def check(self, pool: RewardPool) -> None:
        if not self._has_example():
            return
        prompt = self._held_out[self._example["position"]]
        given = {key: self._example[key] for key in _OF_THE_COMPLETIONS}
        call = RewardRequest(prompt.where, prompt.content, prompt.columns, **given, evaluation=True)
        results = await pool.view(self._rewards).score(call)
        for reward, result in zip(self._rewards, results, strict=True):
            causes = [score.cause for score in result.scores if isinstance(score, Failure)]
            if causes and reward.name in self._judged:
                raise UnavailableError(
                    f"reward {reward.name!r} now fails on a completion that it scored before: {causes[0]}. When it "
                    "works again, the same command resumes the sweep."
                )

    def _has_example(self) -> bool:
        return self._example.get("prompts") == self._held_out.digest()

    def _remember(self, batch: ScoredBatch) -> None:
        if self._has_example():
            return
        unsound = {record["position"] for record in batch.records() if self._judged & set(record["failures"])}
        if scored := next((each for each in batch.groups if each.group.position not in unsound), None):
            example = {key: getattr(scored.call, key) for key in _OF_THE_COMPLETIONS}
            example |= {"prompts": self._held_out.digest(), "position": scored.group.position}
            text = json.dumps(masked_values(example), default=list)
            atomic_write(self._file, text.encode())
            self._example = json.loads(text)
