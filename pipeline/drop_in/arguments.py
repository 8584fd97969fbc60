"""`GRPOConfig`, and its translation into the `trl` section of a config, with steps and epochs counted as TRL does."""

import dataclasses
import logging
import math
import os
from dataclasses import dataclass
from enum import Enum
from typing import Any

import torch
import trl
from transformers import TrainingArguments

from actors.errors import InputError

log = logging.getLogger("grpo")

# transformers would check these options against this machine, but the learners may run on another.
_FOR_THE_LEARNERS = {"bf16": False, "fp16": False, "tf32": None, "bf16_full_eval": False, "deepspeed": None}

# The script's process carries out these options, or the functions below translate several of them together.
_HANDLED_HERE = {
    *("output_dir", "overrides", "reward_weights", "model_init_kwargs", "report_to", "logging_dir"),
    "dataloader_pin_memory",  # transformers switches this off by itself where there is no GPU.
    *("per_device_train_batch_size", "gradient_accumulation_steps", "steps_per_generation", "generation_batch_size"),
    *("max_steps", "num_train_epochs", "logging_strategy", "logging_first_step", "save_strategy", "save_steps"),
    *("eval_strategy", "evaluation_strategy", "eval_steps", "eval_on_start", "num_generations_eval"),
    *("load_best_model_at_end", "metric_for_best_model", "greater_is_better"),
    *("push_to_hub", "hub_model_id", "hub_token", "hub_private_repo", "hub_revision", "trackio_space_id"),
    "resume_from_checkpoint",
    *("do_train", "do_eval", "do_predict"),  # As in TRL, only the script itself reads these.
}
# These concern features that only a script has. `trl_options` translates the options that a config file has too.
_NOT_NEEDED = {
    "overwrite_output_dir": "an earlier run in output_dir is always kept",
    **dict.fromkeys(("hub_strategy", "hub_always_push"), "the model is pushed when training ends and by save_model"),
}


@dataclass
class GRPOConfig(trl.GRPOConfig):
    """Takes what `trl.GRPOConfig` takes or once took. `GRPOTrainer` honours, translates or refuses each option.

    `overrides` reaches the pipeline's own keys, as on the command line: `["learners.count=2"]`.
    """

    log_completions: bool | None = None  # None stores completions locally. Only True also uploads them.
    vllm_importance_sampling_mode: str = "token_truncate"
    overrides: list[str] | None = None

    # TRL or transformers has removed these options, but published scripts still pass them.
    max_prompt_length: int | None = None
    warmup_ratio: float | None = None
    evaluation_strategy: str | None = None
    logging_dir: str | None = None
    overwrite_output_dir: bool | None = None
    save_safetensors: bool | None = None
    group_by_length: bool | None = None
    no_cuda: bool | None = None
    use_liger_loss: bool | None = None
    wandb_log_unique_prompts: bool | None = None
    vllm_device: str | None = None
    vllm_dtype: str | None = None
    vllm_max_model_len: int | None = None
    vllm_enable_prefix_caching: bool | None = None
    vllm_guided_decoding_regex: str | None = None
    vllm_sampling_params: Any = None

    def __post_init__(self) -> None:
        if int(os.environ.get("WORLD_SIZE", "1")) > 1:
            raise InputError(
                "a launcher has started several copies of this script. Run it with plain python: Ray starts the "
                'learners, and overrides=["learners.count=4"] says how many.'
            )
        values = self.__dict__
        if self.evaluation_strategy:
            values["eval_strategy"] = self.evaluation_strategy
        values["output_dir"] = values["output_dir"] and os.fspath(values["output_dir"])
        values["report_to"] = values["report_to"] or "none"
        kept = {key: values[key] for key in _FOR_THE_LEARNERS}
        values.update(_FOR_THE_LEARNERS)
        TrainingArguments.__post_init__(self)
        values.update(kept)


@dataclasses.dataclass(frozen=True)
class RunLength:
    """A run's length as TRL counts it on one device: an epoch leaves out the prompts that fill no batch."""

    completions_per_step: int
    prompts_per_step: int
    steps_per_epoch: int
    max_steps: int


def run_length(args: Any, prompts: int | None) -> RunLength:
    """Works out the batch size and the number of steps. `prompts` is None for a stream."""
    for key in ("per_device_train_batch_size", "gradient_accumulation_steps", "num_generations", "num_iterations"):
        value = getattr(args, key)
        if type(value) is not int or value < 1:
            raise InputError(f"{key} should be a whole number of 1 or more, not {value!r}.")
    rows, group = args.per_device_train_batch_size, args.num_generations
    asked = rows * args.gradient_accumulation_steps
    groups = math.ceil(asked / group)
    if asked % group:
        log.warning(
            "per_device_train_batch_size times gradient_accumulation_steps is %d, which num_generations (%d) does "
            "not divide. The batch size is rounded up to %d completions a step.",
            *(asked, group, groups * group),
        )
    sampled = {"generation_batch_size": args.generation_batch_size}
    sampled["steps_per_generation"] = args.steps_per_generation and args.steps_per_generation * rows
    for key in (key for key, size in sampled.items() if size not in (None, asked)):
        log.warning("%s is not needed: each step samples its own %d completions.", key, groups * group)
    if args.max_steps is None:
        log.warning("max_steps=None is read as -1: training lasts num_train_epochs.")
    steps = max(args.max_steps or 0, 0)
    if prompts is None and not steps:
        raise InputError("train_dataset is a stream, with no length to count epochs by. Set max_steps.")
    per_epoch = steps if prompts is None else max(prompts // groups, 1) * args.num_iterations
    if not steps and not (args.num_train_epochs or 0) > 0:
        raise InputError(f"num_train_epochs is {args.num_train_epochs}. Set it, or max_steps, above 0.")
    return RunLength(groups * group, groups, per_epoch, steps or math.ceil(args.num_train_epochs * per_epoch))


def trl_section(args: Any, length: RunLength) -> dict[str, Any]:
    """Returns the options that differ from their defaults. Loading the config translates or rejects each."""
    section = {}
    defaults = vars(GRPOConfig())
    for key in (field.name for field in dataclasses.fields(GRPOConfig) if field.name not in _HANDLED_HERE):
        value = _plain(getattr(args, key, defaults[key]))
        if value is None or value == _plain(defaults[key]):
            continue
        if key in _NOT_NEEDED:
            log.warning("%s is not needed: %s.", key, _NOT_NEEDED[key])
        elif key not in ("use_cpu", "no_cuda") or torch.cuda.is_available():  # Without a GPU, TRL demands use_cpu.
            section[key] = value
    if args.max_completion_length is None:
        log.warning("max_completion_length=None is read as %d.", defaults["max_completion_length"])
    section |= {"max_steps": length.max_steps, "logging_steps": args.logging_steps or length.max_steps}
    return section | _interval_options("save", args.save_strategy, args.save_steps, length)


def evaluation_options(args: Any, length: RunLength) -> dict[str, Any]:
    """As in TRL, evaluation samples. Without an interval, the pipeline evaluates the last step only."""
    options = _interval_options("eval", args.eval_strategy, args.eval_steps or args.logging_steps, length)
    if args.eval_on_start:
        options["eval_strategy"] = "steps"
    samples = args.num_generations_eval or args.num_generations
    return options | {"eval_on_start": args.eval_on_start, "num_generations_eval": samples}


def _interval_options(kind: str, strategy: Any, steps: float, length: RunLength) -> dict[str, Any]:
    if strategy in ("no", "best") or not steps:
        return {f"{kind}_strategy": "no"}
    if strategy not in ("steps", "epoch"):
        raise InputError(f"{kind}_strategy should be 'steps', 'epoch' or 'no', not {strategy!r}.")
    return {f"{kind}_strategy": "steps", f"{kind}_steps": length.steps_per_epoch if strategy == "epoch" else steps}


def _plain(value: Any) -> Any:
    return value.value if isinstance(value, Enum) else value
