"""From a script's arguments to the `trl` and `rollout` sections of a config."""

import dataclasses
import logging
import math
from enum import Enum
from typing import Any

import torch

from actors.errors import InputError
from pipeline.config.schema import TrlConfig
from pipeline.drop_in.arguments import GRPOConfig

log = logging.getLogger("grpo")

# These are carried out in the script's process, or as a group further down.
_TAKEN_CARE_OF = {
    *("output_dir", "overrides", "reward_weights", "model_init_kwargs", "report_to", "logging_dir"),
    "dataloader_pin_memory",  # transformers switches it off by itself where there is no GPU
    *("per_device_train_batch_size", "gradient_accumulation_steps", "steps_per_generation", "generation_batch_size"),
    *("max_steps", "num_train_epochs", "logging_strategy", "logging_first_step", "save_strategy", "save_steps"),
    *("eval_strategy", "evaluation_strategy", "eval_steps", "eval_on_start", "num_generations_eval"),
    *("load_best_model_at_end", "metric_for_best_model", "greater_is_better"),
    *("push_to_hub", "hub_model_id", "hub_token", "hub_private_repo", "hub_revision", "trackio_space_id"),
    "resume_from_checkpoint",
    *("do_train", "do_eval", "do_predict"),  # as in TRL, for the script itself to read
}
_NOT_NEEDED = {
    "the pipeline picks and batches prompts itself": (
        *("dataloader_", "group_by_length", "pad_to_multiple_of", "label_names", "eval_accumulation_steps"),
    ),
    "the run starts generators of its own": (
        *("vllm_server_", "vllm_group_port", "vllm_enable_", "vllm_model_impl", "cache_implementation"),
        *("use_transformers_", "ds3_gather_for_generation", "use_cache", "bf16_full_eval", "fp16_full_eval"),
    ),
    "learners.micro_batch_tokens limits memory": ("use_liger_", "torch_empty_cache_steps", "auto_find_batch_size"),
    "this process does the logging": ("log_on_each_node", "log_level", "local_rank", "skip_memory_metrics"),
    "completions/ in the run folder holds every completion": ("log_unique_prompts", "wandb_log_unique_prompts"),
    "a checkpoint is always whole, in safetensors": ("save_only_model", "save_safetensors", "save_on_each_node"),
    "an earlier run in output_dir is always kept": ("overwrite_output_dir",),
    "the model is pushed when training ends and by save_model": ("hub_strategy", "hub_always_push"),
}


@dataclasses.dataclass(frozen=True)
class Pace:
    """A run's length as TRL counts it on one device: an epoch leaves out the prompts that fill no batch."""

    completions_per_step: int
    prompts_per_step: int
    steps_per_epoch: int
    max_steps: int


def pace_of(args: Any, prompts: int | None) -> Pace:
    """`prompts` is None for a stream."""
    for key in ("per_device_train_batch_size", "gradient_accumulation_steps", "num_generations", "num_iterations"):
        if type(value := getattr(args, key)) is not int or value < 1:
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
    return Pace(groups * group, groups, per_epoch, steps or math.ceil(args.num_train_epochs * per_epoch))


def trl_section(args: Any, pace: Pace) -> dict[str, Any]:
    """Whatever is left here at another value than its default, the config's own checks translate or refuse."""
    section, defaults = {}, vars(GRPOConfig())
    for key in (field.name for field in dataclasses.fields(GRPOConfig) if field.name not in _TAKEN_CARE_OF):
        value = _plain(getattr(args, key, defaults[key]))
        if value is None or value == _plain(defaults[key]):
            continue
        reason = next((reason for reason, starts in _NOT_NEEDED.items() if key.startswith(starts)), None)
        if reason and key not in TrlConfig.model_fields:
            log.warning("%s is not needed: %s.", key, reason)
        else:
            section[key] = value
    _respell(section)
    if args.max_completion_length is None:
        log.warning("max_completion_length=None is read as %d.", defaults["max_completion_length"])
    section |= {"max_steps": pace.max_steps, "logging_steps": args.logging_steps or pace.max_steps}
    return section | _every("save", args.save_strategy, args.save_steps, pace)


def evaluation_options(args: Any, pace: Pace) -> dict[str, Any]:
    """As in TRL, evaluation samples. Without an interval, the pipeline evaluates the last step only."""
    options = _every("eval", args.eval_strategy, args.eval_steps or args.logging_steps, pace)
    if args.eval_on_start:
        options["eval_strategy"] = "steps"
    samples = args.num_generations_eval or args.num_generations
    return options | {"eval_on_start": args.eval_on_start, "num_generations_eval": samples}


def _every(kind: str, strategy: Any, steps: float, pace: Pace) -> dict[str, Any]:
    if strategy in ("no", "best") or not steps:
        return {f"{kind}_strategy": "no"}
    if strategy not in ("steps", "epoch"):
        raise InputError(f"{kind}_strategy should be 'steps', 'epoch' or 'no', not {strategy!r}.")
    return {f"{kind}_strategy": "steps", f"{kind}_steps": pace.steps_per_epoch if strategy == "epoch" else steps}


def _respell(section: dict[str, Any]) -> None:
    if "vllm_sampling_params" in section:
        raise InputError("vllm_sampling_params is Unsloth's, and not supported. Remove it; temperature is supported.")
    if not torch.cuda.is_available():
        section.pop("use_cpu", None)
        section.pop("no_cuda", None)
    if section.get("top_k") == -1:  # vLLM's word for no limit
        del section["top_k"]
    if section.get("loss_type") == "bnpo":
        log.warning("loss_type bnpo is read as dapo, which is bnpo over a whole step.")
        section["loss_type"] = "dapo"
    if (checkpointing := section.get("gradient_checkpointing_kwargs", {})).get("use_reentrant"):
        log.warning("gradient_checkpointing_kwargs: use_reentrant is read as False, which gives the same gradients.")
        section["gradient_checkpointing_kwargs"] = checkpointing | {"use_reentrant": False}


def _plain(value: Any) -> Any:
    return value.value if isinstance(value, Enum) else value
