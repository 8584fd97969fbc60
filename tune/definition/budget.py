"""Giving every trial the same number of sampled completions, and evaluating each at the same numbers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from actors.errors import InputError
from pipeline.config.schema import Config
from pipeline.inputs.schedule import Schedule

_EVALUATIONS = 4  # unless trl.eval_steps says otherwise
_USUAL_BATCH, _LARGEST_BATCH = 32, 256


@dataclass(frozen=True)
class CompletionBudget:
    total: int  # completions
    interval: int  # between evaluations
    unswept: tuple[int, int, int]  # completions a batch, steps a batch, and steps

    @classmethod
    def of(cls, base: Config, schedule: Schedule, batch_sizes: Sequence[int]) -> "CompletionBudget":
        trl, size, unit = base.trl, base.completions_per_step, math.lcm(*batch_sizes)
        batches = math.ceil(schedule.max_steps / trl.num_iterations)
        if batches * size % unit:
            steps = math.lcm(unit, size) // size * trl.num_iterations
            raise InputError(
                f"tune.space: batches of {', '.join(map(str, sorted(set(batch_sizes))))} completions cannot all make "
                f"up the run's {batches * size}. Set trl.max_steps to a multiple of {steps}."
            )
        every = schedule.interval(trl.eval_steps) / trl.num_iterations if trl.eval_steps else batches / _EVALUATIONS
        interval = min(batches * size, math.ceil(every * size / unit) * unit)
        return cls(batches * size, interval, (size, trl.num_iterations, schedule.max_steps))

    @property
    def evaluations(self) -> int:
        return math.ceil(self.total / self.interval)

    def keys(self, config: Config) -> dict[str, Any]:
        """What a trial's config needs to keep to it."""
        size, iterations = config.completions_per_step, config.trl.num_iterations
        steps = self.unswept[2] if (size, iterations) == self.unswept[:2] else self.total // size * iterations
        keys = {"trl.max_steps": steps, "trl.eval_steps": self.interval // size * iterations}
        if "save_steps" not in config.trl.model_fields_set:  # so that a killed sweep loses little
            keys["trl.save_steps"] = keys["trl.eval_steps"]
        return keys if "save_total_limit" in config.trl.model_fields_set else keys | {"trl.save_total_limit": 1}


def common_batch(group_sizes: Sequence[int]) -> int:
    """Near the usual `completions_per_step`, and whole groups of each size."""
    if (unit := math.lcm(*group_sizes)) > max(_LARGEST_BATCH, *group_sizes):
        raise InputError(
            f"tune.space: the smallest batch that holds whole groups for every num_generations is {unit}. "
            "List sizes that divide one number, such as [4, 8, 16]."
        )
    return math.ceil(_USUAL_BATCH / unit) * unit
