"""Translates the options of `trl.GRPOConfig` that `TrlConfig` does not take as they are, for YAML and scripts alike.

Each such option is in one of the tables below. A test checks that against the installed TRL.
"""

import dataclasses
import logging
import math
from collections.abc import Mapping
from typing import Any, get_args

from actors.errors import InputError, suggest
from actors.learning.config import SHARDING_OPTIMISERS
from pipeline.config.schema import TrlConfig

log = logging.getLogger("grpo")


def _by_option(reasons: dict[str, str]) -> dict[str, str]:
    return {option: reason for reason, options in reasons.items() for option in options.split()}


# The tables also have names that TRL or transformers has removed, and Unsloth's, because published scripts use them.
MOVED = {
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
BATCH_SIZE = (
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "steps_per_generation",
    "generation_batch_size",
)
# Each of these has a function of its own below.
CONVERTED = (*BATCH_SIZE, "reward_weights", "use_cpu", "no_cuda", "fsdp", "deepspeed", "vllm_sampling_params")

NOT_NEEDED = _by_option(
    {
        "generators.engine chooses the engine, and takes vLLM where it can": "use_vllm",
        "the hardware plan places generators": "vllm_device vllm_mode",
        "the run starts its own generators": """
            vllm_server_base_url vllm_server_host vllm_server_port vllm_server_timeout vllm_group_port vllm_model_impl
            vllm_enable_sleep_mode vllm_enable_prefix_caching cache_implementation use_cache ds3_gather_for_generation
            use_transformers_paged use_transformers_continuous_batching transformers_continuous_batching_config
            bf16_full_eval fp16_full_eval""",
        "the pipeline picks and batches prompts itself": """
            dataloader_drop_last dataloader_in_order dataloader_multiprocessing_context dataloader_num_workers
            dataloader_persistent_workers dataloader_pin_memory dataloader_prefetch_factor pad_to_multiple_of
            per_device_eval_batch_size eval_accumulation_steps eval_do_concat_batches eval_use_gather_object""",
        "it has no effect on GRPO in TRL either": """
            label_names label_smoothing_factor average_tokens_across_devices group_by_length train_sampling_strategy
            length_column_name prediction_loss_only include_for_metrics batch_eval_metrics""",
        "every column reaches the rewards": "remove_unused_columns",
        "learners.micro_batch_tokens limits memory": """
            use_liger_kernel use_liger_loss liger_kernel_config torch_empty_cache_steps auto_find_batch_size
            unsloth_num_chunks unsloth_grpo_mini_batch unsloth_logit_chunk_multiplier""",
        "learners run uncompiled, because the shape of every micro-batch differs": """
            torch_compile torch_compile_backend torch_compile_mode""",
        "learners.count and learners.strategy say how learners share the work": """
            accelerator_config parallelism_config fsdp_config ddp_backend ddp_broadcast_buffers ddp_static_graph""",
        "dropout is always off": "disable_dropout",
        "training here is text-only": "log_multimodal",
        "this process does the logging": """
            log_on_each_node log_level log_level_replica local_rank skip_memory_metrics debug""",
        "metrics.jsonl has every step's loss, lengths and throughput": """
            logging_nan_inf_filter include_num_input_tokens_seen include_tokens_per_second""",
        "completions/ in the run folder holds every completion, and is not uploaded": """
            log_unique_prompts wandb_log_unique_prompts log_completions_hub_repo""",
        "a checkpoint is always complete, and in safetensors": "save_only_model save_safetensors save_on_each_node",
        "a run always saves when it is told to stop": "enable_jit_checkpoint",
        "a resumed run goes straight to its next prompt, with nothing to skip": "ignore_data_skip",
        "a checkpoint holds no state of callbacks, so they begin anew": "restore_callback_states_from_checkpoint",
        "an earlier run in output_dir is always kept": "overwrite_output_dir",
        "checkpoints are not pushed to the Hub": "hub_strategy hub_always_push",
        "the command or the script says what is done": "do_train do_eval do_predict",
    }
)
# A script's trainer carries these out itself, so they reach this module only from a config.
FOR_SCRIPTS = _by_option(
    {
        "nothing is uploaded. Run `grpo export`, and then `hf upload`": """
            push_to_hub hub_model_id hub_private_repo hub_revision""",
        "metrics.jsonl has every step, and trl.logging_steps sets the interval elsewhere": """
            logging_strategy logging_first_step""",
        "no copy of the Space is published": "trackio_static_space_id",
        "the same command resumes a run from its last checkpoint": "resume_from_checkpoint",
    }
)
REFUSED = _by_option(
    {
        "the learner would see noise that the sampler did not, so every ratio would be wrong. Remove it": """
            neftune_noise_alpha""",
        "GaLore and APOLLO are not available. Save memory with lora or an 8-bit optim": "optim_target_modules",
        "the learner cannot replay which tokens the pattern allowed. Reward the format with the regex reward": """
            vllm_structured_outputs_regex vllm_guided_decoding_regex""",
        "it would be saved with the config. Set HF_TOKEN instead": "hub_token",
    }
)

_SECTIONS = ("trl", "data", "rollout", "generators", "learners")
_ALWAYS_TRUE = ("disable_dropout", "do_train", "enable_jit_checkpoint")
_TRL_BATCH_SIZE = 8
_LOADING_NOT_NEEDED = ("device_map", "use_cache", "low_cpu_mem_usage", "max_memory", "use_kernels")


def translate_trl_options(values: dict[str, Any]) -> None:
    """Rewrites a config in place, with a notice for each option that is moved or dropped."""
    if not all(type(values[section]) is dict for section in _SECTIONS):
        return  # Validation reports a section that is not a mapping.
    trl = values["trl"]
    _move_sampling_params(trl)
    _respell(trl)
    _drop_nulls(trl)
    _move_batch_size(values)
    _move_reward_weights(values)
    _move_use_cpu(values)
    _move_sharding(values)
    for key in [key for key in trl if key not in TrlConfig.model_fields]:
        value = trl.pop(key)
        if key in MOVED:
            _move(values, key, value)
        elif key in NOT_NEEDED or key in FOR_SCRIPTS:
            _drop(key, value)
        else:
            _validate_is_default(str(key), value)


def completions_per_step(options: Mapping[str, Any]) -> int:
    """Returns the batch size that TRL's options give on one device, rounded up to whole groups."""
    for key in (*BATCH_SIZE, "num_generations"):
        value = options.get(key)
        if value is not None and (type(value) is not int or value < 1):
            raise InputError(f"trl.{key}: should be a whole number of 1 or more, not {value!r}.")
    given_rows, accumulation, per_generation, generated = (options.get(key) for key in BATCH_SIZE)
    rows, group = given_rows or _TRL_BATCH_SIZE, options.get("num_generations") or TrlConfig().num_generations
    sampled = {"generation_batch_size": generated, "steps_per_generation": per_generation and per_generation * rows}
    asked = rows * (accumulation or 1) if given_rows or accumulation else generated or rows * (per_generation or 1)
    size = math.ceil(asked / group) * group
    if size != asked:
        message = "trl.num_generations (%d) does not divide the batch size of %d, which is rounded up to %d."
        log.warning(message, group, asked, size)
    for key in (key for key, count in sampled.items() if count not in (None, asked)):
        log.warning("trl.%s is not needed: each step samples its own %d completions.", key, size)
    return size


def _move_sampling_params(trl: dict[str, Any]) -> None:
    """Unsloth takes vLLM's `SamplingParams`, whose values replace those of the other options."""
    params = trl.pop("vllm_sampling_params", None)
    if params is None:
        return
    if not isinstance(params, dict) or not isinstance(trl.get("generation_kwargs") or {}, dict):
        raise InputError("trl.vllm_sampling_params and trl.generation_kwargs should map vLLM's options to values.")
    trl["generation_kwargs"] = (trl.get("generation_kwargs") or {}) | params
    log.warning("trl.vllm_sampling_params is read as trl.generation_kwargs.")


def _respell(trl: dict[str, Any]) -> None:
    """Rewrites the other values that TRL accepts as their nearest equivalent here."""
    if isinstance(trl.get("scale_rewards"), bool):
        trl["scale_rewards"] = "group" if trl["scale_rewards"] else "none"
    for key in ("eval_strategy", "evaluation_strategy", "save_strategy"):
        if trl.get(key) is False:
            trl[key] = "no"
    if trl.get("report_to", "") is None:
        del trl["report_to"]
    if trl.get("top_k", 0) in (-1, None):  # These are how vLLM and older TRL spell no limit.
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
        drop_loading_options(init)


def drop_loading_options(options: dict[str, Any]) -> None:
    """Removes the options of `from_pretrained` that only say where a model goes, or with which kernels."""
    for key in _LOADING_NOT_NEEDED:
        if options.pop(key, None) is not None:
            log.warning("trl.model_init_kwargs.%s is not needed: each worker loads the model in its own way.", key)


def _drop_nulls(trl: dict[str, Any]) -> None:
    """TRL takes null for some options that always have a value here."""
    for key, field in TrlConfig.model_fields.items():
        if trl.get(key, "") is None and type(None) not in get_args(field.annotation):
            log.warning("trl.%s=null is read as %s.", key, field.get_default(call_default_factory=True))
            del trl[key]


def _move(values: dict[str, Any], key: str, value: Any) -> None:
    if value is None:
        return
    target = MOVED[key]
    if key == "warmup_ratio" and not (isinstance(value, int | float) and 0 <= value < 1):
        raise InputError(f"trl.warmup_ratio should be at least 0 and below 1, not {value!r}.")
    section, _, name = target.rpartition(".")
    if (values[section] if section else values).setdefault(name, value) != value:
        raise InputError(f"trl.{key} disagrees with {target}, which replaces it. Remove trl.{key}.")
    log.warning("trl.%s is read as %s.", key, target)


def _move_batch_size(values: dict[str, Any]) -> None:
    trl, rollout = values["trl"], values["rollout"]
    given = {key: value for key in BATCH_SIZE if (value := trl.pop(key, None)) is not None}
    if not given:
        return
    size = completions_per_step(trl | given)
    named = ", ".join(f"trl.{key}={value}" for key, value in given.items())
    if rollout.get("completions_per_step") not in (None, size):
        raise InputError(
            f"{named} make {size} completions a step on one device, but rollout.completions_per_step is "
            f"{rollout['completions_per_step']}. Remove one; learners.micro_batch_tokens limits memory."
        )
    rollout["completions_per_step"] = size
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


def _move_use_cpu(values: dict[str, Any]) -> None:
    for key in ("use_cpu", "no_cuda"):
        value = values["trl"].pop(key, None)
        if not isinstance(value, bool | None):
            raise InputError(f"trl.{key}: should be true or false, not {value!r}.")
        if value and values.get("max_gpus"):
            log.warning("trl.%s is not used, because max_gpus is %s.", key, values["max_gpus"])
        elif value:
            values["max_gpus"] = 0
            log.warning("trl.%s is read as max_gpus=0.", key)


def _move_sharding(values: dict[str, Any]) -> None:
    """How weights are sharded cannot change the result, so a strategy that is set or that is the only one stays."""
    trl, learners = values["trl"], values["learners"]
    init = trl.get("model_init_kwargs")
    is_quantised = isinstance(init, dict) and init.get("quantization_config")
    can_shard = not is_quantised and trl.get("optim", TrlConfig().optim) in SHARDING_OPTIMISERS
    for key in ("fsdp", "deepspeed"):
        value = trl.pop(key, None)
        if not value:
            continue
        if learners.get("strategy", "auto") != "auto":
            log.warning("trl.%s is not needed: learners.strategy is %s.", key, learners["strategy"])
            continue
        is_switched_off = key == "fsdp" and "no_shard" in str(value).lower()
        learners["strategy"] = "fsdp" if can_shard and not is_switched_off else "ddp"
        log.warning("trl.%s is read as learners.strategy=%s. Its own settings are not used.", key, learners["strategy"])


def _drop(key: str, value: Any) -> None:
    if value is None or (key in _ALWAYS_TRUE and value is True):
        return
    if key == "resume_from_checkpoint" and not isinstance(value, bool):
        raise InputError(
            "trl.resume_from_checkpoint cannot name a checkpoint: a run resumes from the last one in its output_dir. "
            "Remove it. To start a new run from a checkpoint's weights, give that folder as model."
        )
    if key in FOR_SCRIPTS:
        log.warning("trl.%s works only in a script. Here, %s.", key, FOR_SCRIPTS[key])
    else:
        log.warning("trl.%s is not needed: %s.", key, NOT_NEEDED[key])


def _validate_is_default(key: str, value: Any) -> None:
    from trl import GRPOConfig

    defaults = {field.name: field.default for field in dataclasses.fields(GRPOConfig)}
    if key not in defaults and key not in REFUSED:
        raise InputError(f"trl.{key}: unknown key. {suggest(key, {*defaults, *MOVED})}")
    default = defaults.get(key)
    if value == default or (not value and default in (None, dataclasses.MISSING)):
        return
    raise InputError(f"trl.{key} is not supported: {REFUSED.get(key, 'it is newer than this release. Remove it')}.")
