"""Reading and checking the stages of a run before it starts."""

import logging
from collections.abc import Sequence

from actors.errors import InputError
from actors.scoring.config import RewardConfig
from pipeline.config.schema import Config
from pipeline.inputs.model import StartingModel
from pipeline.inputs.prompt_sets import Prompts, Tables, check_rewards_on, read_tables
from pipeline.inputs.schedule import Schedule
from pipeline.inputs.stages import Stage, StagePrompts, only_in_stages

log = logging.getLogger("grpo")


def stage_prompts(config: Config, model: StartingModel, tables: Tables) -> StagePrompts:
    """Stages that name the same data get the same object."""
    tokenised: dict[int, Prompts] = {}
    for index, rows in tables.stages.items():
        if id(rows) not in tokenised:
            staged = config.model_copy(update={"data": config.data.model_copy(update={"prompt_column": rows.column})})
            try:
                tokenised[id(rows)] = Prompts.of(rows.table, staged, model.tokenizer, model.context_length)
            except InputError as error:
                raise InputError(f"stages.{index}.data: {error}") from None
    return {index: tokenised[id(rows)] for index, rows in tables.stages.items()}


def read_stage_data(config: Config, model: StartingModel, train: Prompts, held_out: Prompts) -> StagePrompts:
    return stage_prompts(config, model, read_tables(config.data, config.stages)) if config.stages else {}


def check_stage_rewards(
    config: Config, stages: Sequence[Stage], held_out: Prompts, rewards: Sequence[RewardConfig]
) -> None:
    """Each reward against the data that it will meet, and no other."""
    for index, stage in enumerate(stages):
        try:
            check_rewards_on(stage.train, Prompts(), stage.rewards(rewards), config.search_path)
        except InputError as error:
            raise InputError(f"stages.{index}: {error}") from None
    evaluated = [r.model_copy(update={"eval_only": True}) for r in rewards if r.name not in only_in_stages(config)]
    check_rewards_on(stages[0].train, held_out, evaluated, config.search_path)


def warn_unused_data(config: Config, stages: Sequence[Stage], schedule: Schedule, train: Prompts) -> None:
    start, last = schedule.stage_starts[-1], config.stages[-1]
    if start >= schedule.max_steps:
        first = sum(each < schedule.max_steps for each in schedule.stage_starts)
        log.warning("trl.max_steps ends the run at step %d, before stages.%d starts.", schedule.max_steps, first)
    elif last.steps and start + last.steps != schedule.max_steps:
        steps = schedule.max_steps - start
        log.warning("trl.max_steps sets the run's length, so the last stage has %d steps, not %d.", steps, last.steps)
    if all(stage.train is not train for stage in stages):
        log.warning("Every stage has data of its own, so data.train is not trained on.")
    for reward in config.rewards:
        if not reward.eval_only and all(reward.name not in stage.uses for stage in stages):
            log.warning("No stage trains on the reward %r, so only evaluation uses it.", reward.name)
