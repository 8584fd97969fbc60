"""Translates or rejects each option of `trl.GRPOConfig` that `TrlConfig` lacks, in YAML files and scripts alike."""

import dataclasses
import logging
from fnmatch import fnmatchcase
from typing import Any

from actors.errors import InputError, suggest
from pipeline.config.schema import TrlConfig

log = logging.getLogger("grpo")

# Some of these are names that TRL or transformers have removed.
_MOVED = {
    "output_dir": "output_dir",
    "max_prompt_length": "data.max_prompt_tokens",
    "warmup_ratio": "trl.warmup_steps",
    "evaluation_strategy": "trl.eval_strategy",
    "vllm_importance_sampling_cap": "trl.vllm_importance_sampling_clip_max",
    "vllm_dtype": "generators.dtype",
    "vllm_gpu_memory_utilization": "generators.gpu_memory_utilization",
    "vllm_max_model_len": "generators.max_model_len",
    "vllm_max_model_length": "generators.max_model_len",
    "vllm_tensor_parallel_size": "generators.tensor_parallel",
}
# Each reason lists the options, as glob patterns, that are dropped with a notice.
_NOT_NEEDED = {
    "generators.engine chooses the engine, and takes vLLM where it can": ("use_vllm",),
    "the hardware plan places generators": ("vllm_device", "vllm_mode"),
    "the run starts its own generators": (
        *("vllm_server_*", "vllm_group_port", "vllm_enable_*", "vllm_model_impl", "cache_implementation"),
        *("use_transformers_*", "ds3_gather_for_generation", "use_cache", "bf16_full_eval", "fp16_full_eval"),
    ),
    "the pipeline picks and batches prompts itself": (
        *("dataloader_*", "group_by_length", "pad_to_multiple_of", "label_names"),
        *("per_device_eval_batch_size", "eval_accumulation_steps"),
    ),
    "every column reaches the rewards": ("remove_unused_columns",),
    "learners.micro_batch_tokens limits memory": ("use_liger_*", "torch_empty_cache_steps", "auto_find_batch_size"),
    "metrics go to the run folder": ("logging_dir",),
    "this process does the logging": ("log_on_each_node", "log_level*", "local_rank", "skip_memory_metrics"),
    "completions/ in the run folder holds every completion": ("log_unique_prompts", "wandb_log_unique_prompts"),
    "a checkpoint is always complete, and in safetensors": ("save_only_model", "save_safetensors", "save_on_each_node"),
}
_ALWAYS_ON = ("disable_dropout", "do_train", "logging_first_step")

_UNCORRECTED = "the learner cannot correct for a changed distribution. Remove it; trl.temperature is supported"
_PARTITION = "its result would depend on how the batch is cut into micro-batches. Remove it"
_UNSUPPORTED = {
    **dict.fromkeys(("top_p", "top_k", "min_p", "repetition_penalty", "generation_kwargs"), _UNCORRECTED),
    **dict.fromkeys(("vllm_structured_outputs_regex", "vllm_guided_decoding_regex"), _UNCORRECTED),
    **dict.fromkeys(("top_entropy_quantile", "entropy_coef", "use_adaptive_entropy"), _PARTITION),
    **dict.fromkeys(("use_cpu", "no_cuda"), "the hardware plan decides. Hide GPUs with CUDA_VISIBLE_DEVICES="),
    **dict.fromkeys(("fsdp", "fsdp_config", "deepspeed"), "learners.strategy chooses ddp or fsdp. Remove it"),
    **dict.fromkeys(("resume_from_checkpoint", "overwrite_output_dir"), "a run resumes from its output_dir. Remove it"),
    "vllm_sampling_params": "it is an option of Unsloth. Remove it; trl.temperature is supported",
    "sync_ref_model": "the reference stays frozen. Remove it",
    "hub_token": "it would be saved with the config. Set HF_TOKEN instead",
}
_BATCH_KEYS = (
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "steps_per_generation",
    "generation_batch_size",
)
_TRL_BATCH_SIZE = 8


def translate_trl_options(values: dict[str, Any]) -> None:
    """Rewrites a config in place, with a notice for each option that is moved or dropped."""
    trl = values["trl"]
    if not all(type(values[section]) is dict for section in ("trl", "data", "rollout", "generators")):
        return  # Validation reports a section that is not a mapping.
    _respell(trl)
    _move_batch_size(values)
    _move_reward_weights(values)
    for key in [key for key in trl if key not in TrlConfig.model_fields]:
        value = trl.pop(key)
        reason = _why_not_needed(str(key))
        if key in _MOVED:
            _move(values, key, value)
        elif reason:
            log.warning("trl.%s is not needed: %s.", key, reason)
        elif key in _ALWAYS_ON:
            if value is not True:
                raise InputError(f"trl.{key} is always true here. Remove it.")
        else:
            _validate_is_default(str(key), value)


def _respell(trl: dict[str, Any]) -> None:
    """Rewrites the other values that TRL accepts as their nearest equivalent here."""
    if isinstance(trl.get("scale_rewards"), bool):
        trl["scale_rewards"] = "group" if trl["scale_rewards"] else "none"
    for key in ("eval_strategy", "evaluation_strategy", "save_strategy"):
        if trl.get(key) is False:
            trl[key] = "no"
    if trl.get("report_to", "none") in (None, [], ["none"], ["wandb"]):
        trl["report_to"] = "wandb" if trl["report_to"] == ["wandb"] else "none"
    if trl.get("max_steps", -1) is None:
        log.warning("trl.max_steps=null is read as -1: training lasts trl.num_train_epochs.")
        trl["max_steps"] = -1
    if trl.get("top_k") == -1:  # This is how vLLM spells no limit.
        del trl["top_k"]
    if trl.get("loss_type") == "bnpo":
        log.warning("trl.loss_type bnpo is read as dapo, which is bnpo over a whole step.")
        trl["loss_type"] = "dapo"
    checkpointing = trl.get("gradient_checkpointing_kwargs")
    if isinstance(checkpointing, dict) and checkpointing.get("use_reentrant"):
        log.warning("trl.gradient_checkpointing_kwargs: use_reentrant is read as false, which gives equal gradients.")
        checkpointing["use_reentrant"] = False
    if trl.get("model_init_kwargs", {}) is None:
        del trl["model_init_kwargs"]
    init = trl.get("model_init_kwargs")
    if isinstance(init, dict):
        if "torch_dtype" in init and "dtype" not in init:
            init["dtype"] = init.pop("torch_dtype")
        if "trust_remote_code" in init:
            trl["trust_remote_code"] = init.pop("trust_remote_code")


def _why_not_needed(key: str) -> str | None:
    return next((reason for reason, names in _NOT_NEEDED.items() if any(fnmatchcase(key, n) for n in names)), None)


def _move(values: dict[str, Any], key: str, value: Any) -> None:
    if value is None:
        return
    target = _MOVED[key]
    if key == "warmup_ratio" and not (isinstance(value, int | float) and 0 <= value < 1):
        raise InputError(f"trl.warmup_ratio should be at least 0 and below 1, not {value!r}.")
    section, _, name = target.rpartition(".")
    if (values[section] if section else values).setdefault(name, value) != value:
        raise InputError(f"trl.{key} disagrees with {target}, which replaces it. Remove trl.{key}.")
    log.warning("trl.%s is read as %s.", key, target)


def _move_batch_size(values: dict[str, Any]) -> None:
    """Turns TRL's batch-size options, read as on one device, into `rollout.completions_per_step`."""
    given = {key: value for key in _BATCH_KEYS if (value := values["trl"].pop(key, None)) is not None}
    for key, value in given.items():
        if type(value) is not int or value < 1:
            raise InputError(f"trl.{key}: should be a whole number of 1 or more, not {value!r}.")
    if not given:
        return
    rows, accumulation, per_generation, generated = (given.get(key) for key in _BATCH_KEYS)
    sizes = {generated} if generated else set()
    sizes |= {(rows or _TRL_BATCH_SIZE) * steps for steps in (accumulation, per_generation) if steps}
    if rows and not accumulation:
        sizes.add(rows)
    named = ", ".join(f"trl.{key}={value}" for key, value in given.items())
    if len(sizes) > 1:
        raise InputError(f"{named} make several steps from one batch. Replace them with rollout.completions_per_step.")
    size = sizes.pop()
    if values["rollout"].get("completions_per_step") not in (None, size):
        raise InputError(
            f"{named} make {size} completions a step on one device, but rollout.completions_per_step is "
            f"{values['rollout']['completions_per_step']}. Remove one; learners.micro_batch_tokens limits memory."
        )
    values["rollout"]["completions_per_step"] = size
    log.warning("%s: read as on one device, so rollout.completions_per_step is %d.", named, size)


def _move_reward_weights(values: dict[str, Any]) -> None:
    weights, rewards = values["trl"].pop("reward_weights", None), values.get("rewards")
    if weights is None or not isinstance(rewards, list):
        return
    if not isinstance(weights, list) or len(weights) != len(rewards):
        raise InputError(f"trl.reward_weights: should be a list with a number for each of the {len(rewards)} rewards.")
    for index, (reward, weight) in enumerate(zip(rewards, weights, strict=True)):
        if reward.setdefault("weight", weight) != weight:
            raise InputError(f"trl.reward_weights disagrees with rewards.{index}.weight. Remove one.")
    log.warning("trl.reward_weights is read as the weight of each reward.")


def _validate_is_default(key: str, value: Any) -> None:
    from trl import GRPOConfig

    fields = {field.name: field for field in dataclasses.fields(GRPOConfig)}
    if key not in fields and key not in _UNSUPPORTED:
        raise InputError(f"trl.{key}: unknown key. {suggest(key, {*fields, *_MOVED})}")
    default = fields[key].default if key in fields else None
    if value == default or (not value and default in (None, dataclasses.MISSING)):
        return
    reason = _UNSUPPORTED.get(key, "the pipeline has no such feature. Remove it")
    raise InputError(f"trl.{key} is not supported: {reason}.")
