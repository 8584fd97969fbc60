"""Scored groups, and what is made of them: the learner's samples, metrics and records."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from actors.scoring.calls import Call, Failure, Result
from actors.scoring.config import RewardConfig
from actors.scoring.states import States
from actors.types import Group, Metrics, Sample
from pipeline.advantages import advantages, spread, totals
from pipeline.config import TrlConfig


@dataclass(frozen=True)
class ScoredGroup:
    group: Group
    call: Call
    results: list[Result]  # one for each reward


class ScoredBatch:
    def __init__(
        self,
        groups: Sequence[ScoredGroup],
        rewards: Sequence[RewardConfig],
        trl: TrlConfig,
        reward_states: States | None = None,
    ) -> None:
        self.groups, self._trl = groups, trl
        self.reward_states = reward_states or {}  # after the last group
        self._names = [str(reward.name) for reward in rewards]
        cells = [list(zip(*(result.scores for result in scored.results), strict=True)) for scored in groups]
        self._cells = np.array(cells, dtype=object)  # (groups, completions, rewards)
        self._failed = np.vectorize(lambda cell: isinstance(cell, Failure))(self._cells)
        self._scores = np.where(self._failed, np.nan, self._cells).astype(float)
        trained = [not reward.eval_only for reward in rewards]
        weights = np.array([reward.weight for reward in rewards])[trained]
        arguments = (self._scores[..., trained], self._failed[..., trained].any(axis=-1), weights)
        self._totals = totals(*arguments)
        self._advantages = advantages(*arguments, trl.scale_rewards, trl.multi_objective_aggregation)

    def samples(self) -> list[Sample]:
        """A completion that a reward failed on is left out, so it is in neither the loss nor its denominator."""
        samples, failed, advantage = [], self._failed.any(axis=-1).tolist(), self._advantages.tolist()
        for index, scored in enumerate(self.groups):
            for number, completion in enumerate(scored.group.completions):
                if failed[index][number]:
                    continue
                if self._trl.mask_truncated_completions and completion.finish_reason == "length":
                    completion = replace(completion, loss_mask=bytearray(len(completion.ids)))
                samples.append(Sample(scored.group.prompt_ids, completion, advantage[index][number]))
        return samples

    def failures(self) -> dict[str, list[Failure]]:
        return {name: list(self._cells[..., i][self._failed[..., i]]) for i, name in enumerate(self._names)}

    @property
    def size(self) -> int:
        return self._totals.size

    def metrics(self) -> Metrics:
        completions = [completion for scored in self.groups for completion in scored.group.completions]
        logged = defaultdict(list)
        for name, value in (pair for scored in self.groups for result in scored.results for pair in result.metrics):
            logged[name].append(value)
        metrics = {"reward": _mean(self._totals.flat)}
        if self._totals.shape[1] > 1:
            spreads = spread(self._totals, axis=1)[(~np.isnan(self._totals)).sum(axis=1) > 1, 0]
            metrics |= {"reward_std": _mean(spreads), "frac_reward_zero_std": _mean(spreads == 0)}
        metrics |= {f"rewards/{name}": _mean(self._scores[..., i].flat) for i, name in enumerate(self._names)}
        metrics |= {f"reward_failures/{name}": len(failures) for name, failures in self.failures().items()}
        for scored in self.groups:
            for reward, result in zip(self._names, scored.results, strict=True):
                for name, count in result.counts:
                    key = f"judges/{reward}/{name}"
                    metrics[key] = (metrics.get(key) or 0) + count
        metrics["completions/mean_length"] = _mean(len(completion.ids) for completion in completions)
        metrics["completions/clipped_ratio"] = _mean(c.finish_reason == "length" for c in completions)
        return metrics | {f"logged/{name}": _mean(values) for name, values in logged.items()}

    def records(self) -> Iterator[dict[str, Any]]:
        """A line of `completions/` for each completion."""
        columns = (self._cells.tolist(), self._totals.tolist(), self._advantages.tolist())
        for scored, *of_group in zip(self.groups, *columns, strict=True):
            for number, (row, total, advantage) in enumerate(zip(*of_group, strict=True)):
                completion, cells = scored.group.completions[number], dict(zip(self._names, row, strict=True))
                yield {
                    "position": scored.group.position,
                    "row": scored.call.where,
                    "version": scored.group.policy.version,
                    "prompt": scored.call.prompt,
                    "completion": scored.call.completions[number],
                    "tokens": len(completion.ids),
                    "finish_reason": completion.finish_reason,
                    "reward": None if math.isnan(total) else total,
                    "advantage": advantage,
                    "rewards": {name: None if isinstance(cell, Failure) else cell for name, cell in cells.items()},
                    "failures": {name: cell.cause for name, cell in cells.items() if isinstance(cell, Failure)},
                    "extra": {key: text for result in scored.results for key, text in result.extras[number].items()},
                }


def _mean(values: Iterable[Any]) -> float | None:
    known = [float(value) for value in values if not math.isnan(value)]
    return sum(known) / len(known) if known else None
