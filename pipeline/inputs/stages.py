"""Gives each stage of a run its prompts and rewards, and checks them before the run starts."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from actors.errors import errors_under
from actors.scoring.config import RewardConfig
from pipeline.config.schema import Config
from pipeline.inputs.prompt_sets import Prompts, check_rewards_on, tokenise_sets
from pipeline.inputs.schedule import Schedule
from pipeline.inputs.tables import RunTables
from pipeline.inputs.toolset import Toolset

log = logging.getLogger("grpo")

StagePrompts = Mapping[int, Prompts]  # by the stage's index, for stages with data of their own


@dataclass(frozen=True)
class Stage:
    """The prompts and rewards that one stage trains on."""

    train: Prompts
    reward_settings: dict[str | None, dict[str, Any]]  # each reward's weight, only_if and clip, by its name

    def rewards(self, run_rewards: Sequence[RewardConfig]) -> list[RewardConfig]:
        """Pick this stage's rewards from those of the whole run, and apply its settings."""
        by_name = {reward.name: reward for reward in run_rewards}
        return [by_name[name].model_copy(update=settings) for name, settings in self.reward_settings.items()]


def only_in_stages(config: Config) -> set[str | None]:
    """Return the rewards that evaluation leaves out, so that it measures the same thing throughout the run."""
    return {reward.name for reward in config.all_rewards} - {reward.name for reward in config.rewards}


def tokenise_stages(
    tables: RunTables, config: Config, tokenizer: Any, context_length: int | None, toolset: Toolset | None
) -> StagePrompts:
    """Tokenise the stages' own data. Stages that name the same data get the same object."""
    tokenised = {}
    for index, rows in tables.stages.items():
        if rows not in tokenised:
            with errors_under(f"stages.{index}.data"):
                tokenised[rows] = tokenise_sets(rows, config, tokenizer, context_length, toolset)
    return {index: tokenised[rows] for index, rows in tables.stages.items()}


def validate_stage_rewards(config: Config, stages: list[Stage], held_out: Prompts, rewards: list[RewardConfig]) -> None:
    """Check each reward against the data that it will score, and against no other data."""
    for index, stage in enumerate(stages):
        with errors_under(f"stages.{index}"):
            check_rewards_on(stage.train, Prompts(), stage.rewards(rewards), config.search_path)
    evaluated = [r.model_copy(update={"eval_only": True}) for r in rewards if r.name not in only_in_stages(config)]
    check_rewards_on(stages[0].train, held_out, evaluated, config.search_path)


def warn_unused(config: Config, stages: Sequence[Stage], schedule: Schedule, train: Prompts) -> None:
    """Warn of steps, data and rewards that the config names and no stage will use."""
    last_start = schedule.stage_starts[-1]
    last_steps = config.stages[-1].steps
    if last_start >= schedule.max_steps:
        first = sum(start < schedule.max_steps for start in schedule.stage_starts)
        log.warning("trl.max_steps ends the run at step %d, before stages.%d starts.", schedule.max_steps, first)
    elif last_steps and last_start + last_steps != schedule.max_steps:
        steps = schedule.max_steps - last_start
        log.warning("trl.max_steps sets the run's length, so the last stage has %d steps, not %d.", steps, last_steps)
    if all(stage.train is not train for stage in stages):
        log.warning("Every stage has data of its own, so data.train is not trained on.")
    for reward in config.rewards:
        if not reward.eval_only and all(reward.name not in stage.reward_settings for stage in stages):
            log.warning("No stage trains on the reward %r, so only evaluation uses it.", reward.name)
