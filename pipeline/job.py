"""Everything about a run that can be settled, and refused, before Ray starts or a model loads."""

import hashlib
import json
import logging
from dataclasses import dataclass
from pathlib import Path

from actors.errors import InputError
from actors.generation.config import GeneratorsConfig
from actors.learning.checks import check_learner
from actors.learning.config import LearnerOptions, LearnerSpec
from actors.scoring.built_ins import for_this_run
from actors.scoring.checks import check_rewards
from actors.scoring.config import RewardConfig
from actors.types import Sampling
from pipeline.config import Config
from pipeline.data import read_rows
from pipeline.prompts import Prompt, build_prompts
from pipeline.schedule import Schedule
from pipeline.served_judges import JudgeModel, inspect_judges
from pipeline.starting_model import StartingModel, inspect_model

log = logging.getLogger("grpo")


@dataclass(frozen=True)
class Job:
    config: Config
    model: StartingModel
    rewards: list[RewardConfig]  # with the options that the run supplies
    judges: list[JudgeModel]  # for the run to serve
    train: list[Prompt]
    held_out: list[Prompt]
    schedule: Schedule
    sampling: Sampling
    eval_sampling: Sampling
    learner: LearnerSpec  # as on a CPU, until the hardware plan is known

    def data_hash(self) -> str:
        digest = hashlib.sha256()
        for prompt in self.train:
            digest.update(json.dumps([prompt.ids, prompt.columns], sort_keys=True, default=_by_value).encode())
        return digest.hexdigest()


def prepare(config: Config) -> Job:
    data, trl = config.data, config.trl
    train_rows = read_rows(data.train, "train")
    eval_rows = dict(list(read_rows(data.eval, "eval").items())[: data.max_eval_prompts]) if data.eval else {}
    model = inspect_model(config)
    train = build_prompts(train_rows, config, model.tokenizer, model.context_length)
    held_out = build_prompts(eval_rows, config, model.tokenizer, model.context_length) if eval_rows else []
    datasets = [{prompt.where: prompt.columns for prompt in prompts} for prompts in (train, held_out) if prompts]
    rewards = for_this_run(config.rewards, config.output_dir, model.tokenizer.name_or_path)
    check_rewards([reward for reward in rewards if not reward.eval_only], config.search_path, datasets)
    check_rewards([reward for reward in rewards if reward.eval_only], config.search_path, datasets[1:])
    if not any(reward.weight and not reward.eval_only for reward in rewards):
        raise InputError("rewards: every weight is 0 or eval_only, so nothing could be learned. Give one a weight.")

    schedule = Schedule(trl, len(train), config.completions_per_step)
    options = LearnerOptions(**{name: getattr(trl, name) for name in LearnerOptions.model_fields})
    new_adapter = None if model.source.adapter else config.lora
    learner = LearnerSpec(
        model.source, new_adapter, options, schedule.max_steps, Path(), strategy=config.learners.strategy
    )
    check_learner(learner, model.adapter)

    stop_ids = model.stop_ids(chat=any(prompt.is_chat for prompt in train + held_out))
    sampling = Sampling(trl.num_generations, trl.max_completion_length, trl.temperature, stop_ids)
    temperature = trl.temperature if trl.num_generations_eval else 0.0
    eval_sampling = Sampling(trl.num_generations_eval or 1, trl.max_completion_length, temperature, stop_ids)
    job = Job(
        config, model, rewards, inspect_judges(rewards), train, held_out, schedule, sampling, eval_sampling, learner
    )
    _point_out_surprises(job)
    return job


def _point_out_surprises(job: Job) -> None:
    config, trl = job.config, job.config.trl
    if not job.held_out and (trl.eval_steps or trl.num_generations_eval or config.data.max_eval_prompts):
        log.warning("Evaluation options are set, but there is no data.eval: nothing will be evaluated.")
    if job.held_out and trl.eval_strategy == "no":
        log.warning("data.eval is set, but trl.eval_strategy is 'no': nothing will be evaluated.")
    if shared := len({prompt.ids for prompt in job.held_out} & {prompt.ids for prompt in job.train}):
        log.warning("%d of the %d held-out prompts are training prompts too.", shared, len(job.held_out))
    if config.data.chat is None and not job.train[0].is_chat and job.model.tokenizer.chat_template:
        log.warning("Prompts are plain text, as in TRL. Set data.chat=true to put them in the model's chat template.")
    for key in ("eval_steps", "save_steps"):
        if key in trl.model_fields_set and job.schedule.interval(getattr(trl, key) or 0) % trl.num_iterations:
            log.warning(
                "trl.%s falls inside a batch of %d steps, so it waits for that to end.", key, trl.num_iterations
            )
    for reward in config.rewards:
        if reward.eval_only and not job.held_out:
            log.warning("Reward %r is eval_only, and there is no data.eval: it will never be measured.", reward.name)
    if not job.judges and config.judge_generators != GeneratorsConfig():
        log.warning("judge_generators is set, but the run serves no judge: that takes a judge without base_url.")


def _by_value(value: object) -> str:
    """An object's default text holds its address, which differs between runs."""
    return type(value).__name__ if " at 0x" in str(value) else str(value)
