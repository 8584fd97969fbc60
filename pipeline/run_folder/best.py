"""A run's best checkpoint, and the record in `model/` that says that it was chosen.

The best checkpoint is worked out from `metrics.jsonl` whenever it is needed. A resume rewinds that file, so there is no
other state that a crash could leave out of date.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from pydantic import BaseModel

from actors.runtime.storage import StoragePath, listing
from pipeline.config.best import BestRule
from pipeline.run_folder.checkpoint_files import FORMAT_VERSION, model_damage, weights_damage
from pipeline.run_folder.readers import read_metrics

CHOICE = "best_checkpoint.json"


class Choice(BaseModel):
    """The contents of `model/best_checkpoint.json`."""

    format_version: int = FORMAT_VERSION
    step: int
    last_step: int  # how far the run had trained
    metric: str
    greater_is_better: bool
    value: float

    def __str__(self) -> str:
        extreme = "highest" if self.greater_is_better else "lowest"
        return (
            f"the checkpoint of step {self.step} of {self.last_step}, which has the {extreme} {self.metric} "
            f"({self.value:.4g})"
        )


def read_choice(run: StoragePath) -> Choice | None:
    """Return why `model/` holds the checkpoint that it does, or None if that is simply the last one."""
    with suppress(FileNotFoundError, ValueError):
        return Choice.model_validate_json((run / "model" / CHOICE).read_bytes())
    return None


def checkpoint_at(run: StoragePath, step: int) -> StoragePath:
    return run / "checkpoints" / f"checkpoint-{step}"


def ranked_evaluations(run: StoragePath, rule: BestRule, last_step: int) -> list[Mapping[str, Any]]:
    """Return the lines of the evaluations up to a step, best first. The starting model's is among them."""
    return rule.ranked(line for line in read_metrics(run / "metrics.jsonl") if line["step"] <= last_step)


def best_checkpoint(run: StoragePath, rule: BestRule | None, last_step: int) -> Choice | None:
    """Return the best step whose weights are sound, in its checkpoint or else in `model/`."""
    if not rule:
        return None
    present, exported = listing(run / "checkpoints"), read_choice(run)
    for line in ranked_evaluations(run, rule, last_step):
        checkpoint = checkpoint_at(run, line["step"])
        is_saved = checkpoint.name in present and not weights_damage(checkpoint)
        if is_saved or (exported and exported.step == line["step"] and not model_damage(run / "model")):
            return Choice(
                step=line["step"],
                last_step=last_step,
                metric=rule.metric,
                greater_is_better=rule.greater_is_better,
                value=line[rule.metric],
            )
    return None
