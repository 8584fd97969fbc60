"""A checked sweep: its points, and the config and prepared run of the trial at each point."""

import itertools
import logging
from dataclasses import dataclass, replace

from actors.errors import InputError
from actors.learning.checks import checked_lora_config
from actors.runtime.storage import StoragePath
from pipeline.config.load import Draft
from pipeline.config.schema import Config
from pipeline.inputs.prepare import PreparedRun, assemble
from pipeline.monitor.notices import each_notice_once
from tune.definition.budget import CompletionBudget
from tune.definition.config import TuneConfig
from tune.definition.metric import Metric
from tune.definition.space import Point, Space

log = logging.getLogger("grpo")

STATE_FILE = "sweep.json"

_DEFAULT_TRIALS = 8
_MOST_TRIALS = 10_000


@dataclass(frozen=True)
class SweepSpec:
    tune: TuneConfig
    space: Space
    keys: dict[str, str]  # maps each key of the space to its `section.key`
    draft: Draft
    base: Config  # the config without any swept value
    widest: PreparedRun  # a run with the longest completions and the largest adapter of any trial
    budget: CompletionBudget
    metric: Metric

    @property
    def folder(self) -> StoragePath:
        return self.base.output_dir

    def trial_draft(self, point: Point, output_dir: StoragePath | str, seed: int | None = None) -> Draft:
        draft = self.draft.with_keys({self.keys[key]: value for key, value in point.items()})
        with each_notice_once():
            budget_keys = self.budget.overrides(draft.validated())
        return draft.with_keys(budget_keys | {"output_dir": output_dir} | ({} if seed is None else {"trl.seed": seed}))

    def prepared(self, point: Point, name: str, seed: int | None = None) -> PreparedRun:
        """Prepares a trial's run. It reuses the prompts of `widest`, so they are tokenised only once."""
        shared, trl = self.widest, self.base.trl
        keys = {"trl.run_name": f"{trl.run_name}-{name}"} if trl.run_name else {}
        with each_notice_once():
            config = self.trial_draft(point, self.folder / name, seed).with_keys(keys).validated()
            model = shared.model
            if config.lora and not model.source.adapter:
                model = replace(model, adapter=checked_lora_config(config.lora))
            prepared = assemble(config, model, shared.train, shared.held_out, self.folder)
        unswept = replace(shared.eval_sampling, max_tokens=trl.max_completion_length)
        return replace(prepared, judges=shared.judges, eval_sampling=unswept)


def trial_count(tune: TuneConfig, space: Space) -> int:
    if tune.search == "grid" and not space.is_lists:
        raise InputError("tune.search is grid, which takes lists alone. Replace the ranges, or use random or optuna.")
    wanted = tune.trials or (space.size if space.is_lists else _DEFAULT_TRIALS)
    if min(wanted, space.size) > _MOST_TRIALS:
        raise InputError(f"this sweep would have {wanted} trials. Set tune.trials to {_MOST_TRIALS} or fewer.")
    if tune.trials and tune.trials > space.size:
        log.warning("tune.trials is %d, and the space has only %d points. Each runs once.", tune.trials, space.size)
    elif tune.search == "grid" and wanted < space.size:
        log.warning("tune.trials is %d, so that many of the grid's %d points are drawn.", wanted, space.size)
    return int(min(wanted, space.size))


def planned_points(tune: TuneConfig, space: Space, count: int) -> list[Point]:
    """Returns the points that are known in advance. Optuna chooses its points as it goes.

    ASHA gets a shuffled grid, because it would never stop a trial if the points came in rising order of merit.
    """
    if tune.search == "optuna":
        return []
    in_order = count == space.size and space.is_lists and tune.early_stopping == "none" and tune.search != "random"
    return list(itertools.islice(space.grid() if in_order else space.draws(tune.seed), count))
