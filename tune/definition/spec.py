"""A checked sweep: its points, the budget that all trials share, and the config and prepared run of each trial."""

import itertools
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from actors.errors import InputError
from actors.learning.checks import checked_lora_config
from actors.runtime.storage import StoragePath
from pipeline.config.best import best_rule
from pipeline.config.load import Draft
from pipeline.config.schema import Config, TrlConfig
from pipeline.inputs.prepare import PreparedRun, assemble
from pipeline.inputs.schedule import Schedule
from pipeline.monitor.notices import each_notice_once
from tune.definition.config import TuneConfig
from tune.definition.metric import Metric
from tune.definition.rungs import Rung, default_rungs, sampled_rows, stated_rungs
from tune.definition.space import Point, Space

log = logging.getLogger("grpo")

_DEFAULT_EVALUATIONS = 4
_USUAL_BATCH = 32
_LARGEST_BATCH = 256

_DEFAULT_TRIALS = 8
_MOST_TRIALS = 10_000

_SCHEDULES_WITHOUT_END = ("constant", "constant_with_warmup", "inverse_sqrt")


@dataclass(frozen=True)
class CompletionBudget:
    """Makes trials comparable: all sample as many completions, and are evaluated at the same counts."""

    total: int  # completions that each trial samples
    interval: int  # completions between two evaluations
    unit: int  # the fewest completions that are whole batches in every trial
    warmup: int  # completions until the learning rate has warmed up in every trial
    max_steps: int  # of the base config
    unswept: tuple[int, int]  # its completions_per_step and num_iterations

    @classmethod
    def of(cls, base: Config, schedule: Schedule, trials: Sequence[Config]) -> "CompletionBudget":
        """Takes the length of the base config's run, with evaluations where a batch of every size ends."""
        trl, size = base.trl, base.completions_per_step
        batch_sizes = {config.completions_per_step for config in trials}
        unit = math.lcm(*batch_sizes)
        batches = math.ceil(schedule.max_steps / trl.num_iterations)
        total = batches * size
        if total % unit:
            steps = math.lcm(unit, size) // size * trl.num_iterations
            raise InputError(
                f"tune.space: the batch sizes {', '.join(map(str, sorted(batch_sizes)))} do not all divide "
                f"the run's {total} completions. Set trl.max_steps to a multiple of {steps}."
            )
        every = batches / _DEFAULT_EVALUATIONS
        if trl.eval_steps:
            every = schedule.interval(trl.eval_steps) / trl.num_iterations
        interval = min(total, math.ceil(every * size / unit) * unit)
        warmup = max(_warmup(config, total) for config in trials)
        return cls(total, interval, unit, warmup, schedule.max_steps, (size, trl.num_iterations))

    @property
    def evaluations(self) -> int:
        return math.ceil(self.total / self.interval)

    def overrides(self, config: Config) -> dict[str, Any]:
        """Returns the config keys that give a trial with this config the base config's length and evaluations."""
        if (config.completions_per_step, config.trl.num_iterations) == self.unswept:
            return {}
        keys = {"trl.max_steps": self.steps(config, self.total)}
        return keys | {"trl.eval_steps": self.steps(config, self.interval)} if config.trl.eval_steps else keys

    @staticmethod
    def steps(config: Config, completions: int) -> int:
        return completions // config.completions_per_step * config.trl.num_iterations


def _warmup(config: Config, total: int) -> int:
    """Returns the completions of a trial's warm-up. As in TRL, a number below 1 is a share of the run."""
    given, steps = config.trl.warmup_steps, CompletionBudget.steps(config, total)
    return (math.ceil(given * steps) if given < 1 else int(given)) * total // steps


def depends_on_length(trl: TrlConfig) -> bool:
    """Whether the first steps of a longer run would have other learning rates."""
    return trl.lr_scheduler_type not in _SCHEDULES_WITHOUT_END or 0 < trl.warmup_steps < 1


def common_batch(group_sizes: Sequence[int]) -> int:
    """Returns a batch size near the default that holds whole groups of every size."""
    unit = math.lcm(*group_sizes)
    if unit > max(_LARGEST_BATCH, *group_sizes):
        raise InputError(
            f"tune.space: the smallest batch that holds whole groups for every num_generations is {unit}. "
            "List sizes that divide one number, such as [4, 8, 16]."
        )
    return math.ceil(_USUAL_BATCH / unit) * unit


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
    count: int  # of trials, without repeats
    earlier_rungs: Sequence[int] = ()  # those of the sweep that this one resumes

    @property
    def folder(self) -> StoragePath:
        return self.base.output_dir

    @cached_property
    def rungs(self) -> list[Rung]:
        """Without successive halving, the only rung is the end of the run."""
        tune, budget, trl = self.tune, self.budget, self.base.trl
        finalists = tune.finalists(trl.seed)
        if tune.early_stopping != "halving":
            return [Rung(budget.total, self.count)]
        if tune.states_rungs:
            return stated_rungs(tune, self.count, finalists, budget.total, budget.interval)
        are_outdated = budget.total not in self.earlier_rungs[-1:] and depends_on_length(trl)
        earlier = () if are_outdated else self.earlier_rungs
        return default_rungs(self.count, finalists, budget.total, budget.unit, budget.warmup, earlier)

    def describe(self) -> str:
        if len(self.rungs) == 1:
            return f"{self.count} trials of up to {self.budget.total} completions."
        rungs = ", ".join(f"{rung.places} to {rung.at}" for rung in self.rungs)
        return f"Trials train in rungs: {rungs} completions."

    def trial_draft(self, point: Point) -> Draft:
        """Returns the config that trains with these values alone, without the settings that only a sweep needs."""
        draft = self.draft.with_keys({self.keys[key]: value for key, value in point.items()})
        with each_notice_once():
            return draft.with_keys(self.budget.overrides(draft.validated()))

    def trial_config(self, point: Point) -> Config:
        with each_notice_once():
            return self.trial_draft(point).validated()

    def prepared(self, point: Point, name: str, seed: int | None = None, until: int = 0) -> PreparedRun:
        """Prepares a trial's run, which will pause after `until` completions. It reuses the prompts of `widest`."""
        shared, trl = self.widest, self.base.trl
        keys = self._recording_keys(self.trial_config(point)) | {"output_dir": self.folder / name}
        keys |= {"trl.run_name": f"{trl.run_name}-{name}"} if trl.run_name else {}
        keys |= {} if seed is None else {"trl.seed": seed}
        with each_notice_once():
            config = self.trial_draft(point).with_keys(keys).validated()
            model = shared.model
            if config.lora and not model.source.adapter:
                model = replace(model, adapter=checked_lora_config(config.lora))
            prepared = assemble(config, model, shared.train, shared.held_out, self.folder)
        unswept = replace(shared.eval_sampling, max_tokens=trl.max_completion_length)
        samples = {at // config.completions_per_step: rows for at, rows in self._sampled_rows.items()}
        schedule = prepared.schedule.with_samples(samples, until // config.completions_per_step or None)
        return replace(prepared, judges=shared.judges, eval_sampling=unswept, schedule=schedule)

    @property
    def _evaluates_at_intervals(self) -> bool:
        return self.tune.early_stopping != "halving" or self.tune.states_rungs or bool(self.base.trl.eval_steps)

    @cached_property
    def _sampled_rows(self) -> dict[int, list[int]]:
        if self.tune.early_stopping != "halving":
            return {}
        shared, budget = self.widest, self.budget
        others = range(budget.interval, budget.total, budget.interval) if self._evaluates_at_intervals else ()
        rows = [n for n, row in enumerate(shared.held_out) if self.metric.set_name in ("", row.set_name)]
        return sampled_rows(self.rungs, others, rows, shared.eval_sampling.count, self.base.trl.seed)

    def _recording_keys(self, config: Config) -> dict[str, Any]:
        """Returns when a trial is evaluated and saved. Frequent saves let a killed sweep lose little."""
        interval, given = self.budget.steps(config, self.budget.interval), config.trl.model_fields_set
        keys: dict[str, Any] = {"trl.eval_steps": interval} if self._evaluates_at_intervals else {}
        keys |= {} if "save_steps" in given else {"trl.save_steps": interval}
        keys |= {} if "save_total_limit" in given else {"trl.save_total_limit": 1}
        if best_rule(config):  # A trial's model has to be the one that it was ranked by.
            keys |= {
                "trl.load_best_model_at_end": False,
                "trl.metric_for_best_model": None,
                "trl.greater_is_better": None,
            }
        if config.trl.save_strategy == "best" or (config.trl.save_strategy == "no" and len(self.rungs) > 1):
            keys["trl.save_strategy"] = "steps"
        return keys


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
    in_order = count == space.size and space.is_lists and tune.early_stopping != "asha" and tune.search != "random"
    return list(itertools.islice(space.grid() if in_order else space.draws(tune.seed), count))
