"""Reading and checking the stages of a run before it starts."""

import logging
from collections.abc import Sequence
from typing import Any

from actors.errors import InputError
from actors.scoring.config import RewardConfig
from pipeline.config import Config
from pipeline.data_config import DataConfig, DataSource
from pipeline.prompt_sets import Prompts, check_rewards_on, read_tables, tokenise
from pipeline.schedule import Schedule
from pipeline.stages import Stage, StagePrompts, only_in_stages
from pipeline.starting_model import StartingModel

log = logging.getLogger("grpo")


def read_stage_data(config: Config, model: StartingModel, train: Prompts, held_out: Prompts) -> StagePrompts:
    """Stages that name the same data get the same object."""
    read, found = {_identity(config.data.train, config.data.prompt_column): train}, {}
    for index, stage in enumerate(config.stages):
        if stage.data is None:
            continue
        own: dict[str, Any] = {"train": stage.data.train}
        own["prompt_column"] = stage.data.prompt_column or config.data.prompt_column
        if (key := _identity(*own.values())) not in read:
            try:
                tables = read_tables(DataConfig.model_construct(**own))
                staged = config.model_copy(update={"data": config.data.model_copy(update=own)})
                read[key], _ = tokenise(tables, staged, model.tokenizer, model.context_length)
            except InputError as error:
                raise InputError(f"stages.{index}.data: {error}") from None
            _point_out_overlap(index, read[key], held_out)
        if read[key] is not train:
            found[index] = read[key]
    return found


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


def point_out_unused(config: Config, stages: Sequence[Stage], schedule: Schedule, train: Prompts) -> None:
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


def _identity(source: DataSource, prompt_column: str) -> tuple[Any, ...]:
    path = source.path if isinstance(source.path, str) else id(source.path)
    return path, *(value for key, value in source if key != "path"), prompt_column


def _point_out_overlap(index: int, prompts: Prompts, held_out: Prompts) -> None:
    unseen = {prompt.ids for prompt in held_out}
    lengths = set(held_out.lengths)
    if shared := unseen.intersection(prompts[n].ids for n, size in enumerate(prompts.lengths) if size in lengths):
        log.warning("%d of the %d held-out prompts are in stages.%d.data too.", len(shared), len(held_out), index)
