"""The budget that makes trials comparable: all sample as many completions, and are evaluated at the same counts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from actors.errors import InputError
from pipeline.config.schema import Config
from pipeline.inputs.schedule import Schedule

_DEFAULT_EVALUATIONS = 4
_USUAL_BATCH = 32
_LARGEST_BATCH = 256


@dataclass(frozen=True)
class CompletionBudget:
    total: int  # completions that each trial samples
    interval: int  # completions between two evaluations
    unswept: tuple[int, int, int]  # the base config's completions_per_step, num_iterations and max_steps

    @classmethod
    def of(cls, base: Config, schedule: Schedule, batch_sizes: Sequence[int]) -> "CompletionBudget":
        """Takes the length of the base config's run, with evaluations where a batch of every size ends."""
        trl, size = base.trl, base.completions_per_step
        unit = math.lcm(*batch_sizes)
        batches = math.ceil(schedule.max_steps / trl.num_iterations)
        total = batches * size
        if total % unit:
            steps = math.lcm(unit, size) // size * trl.num_iterations
            raise InputError(
                f"tune.space: the batch sizes {', '.join(map(str, sorted(set(batch_sizes))))} do not all divide "
                f"the run's {total} completions. Set trl.max_steps to a multiple of {steps}."
            )
        every = batches / _DEFAULT_EVALUATIONS
        if trl.eval_steps:
            every = schedule.interval(trl.eval_steps) / trl.num_iterations
        interval = min(total, math.ceil(every * size / unit) * unit)
        return cls(total, interval, (size, trl.num_iterations, schedule.max_steps))

    @property
    def evaluations(self) -> int:
        return math.ceil(self.total / self.interval)

    def overrides(self, config: Config) -> dict[str, Any]:
        """Returns the config keys that keep a trial with this config to the budget."""
        size, iterations = config.completions_per_step, config.trl.num_iterations
        steps = self.unswept[2] if (size, iterations) == self.unswept[:2] else self.total // size * iterations
        keys = {"trl.max_steps": steps, "trl.eval_steps": self.interval // size * iterations}
        if "save_steps" not in config.trl.model_fields_set:  # Frequent saves let a killed sweep lose little.
            keys["trl.save_steps"] = keys["trl.eval_steps"]
        return keys if "save_total_limit" in config.trl.model_fields_set else keys | {"trl.save_total_limit": 1}


def common_batch(group_sizes: Sequence[int]) -> int:
    """Returns a batch size near the default that holds whole groups of every size."""
    unit = math.lcm(*group_sizes)
    if unit > max(_LARGEST_BATCH, *group_sizes):
        raise InputError(
            f"tune.space: the smallest batch that holds whole groups for every num_generations is {unit}. "
            "List sizes that divide one number, such as [4, 8, 16]."
        )
    return math.ceil(_USUAL_BATCH / unit) * unit
