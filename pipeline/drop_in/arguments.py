"""`GRPOConfig`, and its translation into the `trl` section of a config, with steps and epochs counted as TRL does."""

import dataclasses
import logging
import math
import os
from dataclasses import dataclass
from enum import Enum
from typing import Any

import trl
from transformers import TrainingArguments

from actors.errors import InputError
from actors.masking import MASK, is_secret, masked_values
from pipeline.config.trl_options import BATCH_SIZE, FOR_SCRIPTS, completions_per_step

log = logging.getLogger("grpo")

# transformers would check these options against this machine, but the learners may run on another.
_FOR_THE_LEARNERS: dict[str, Any] = {
    **dict.fromkeys(("bf16", "fp16", "bf16_full_eval", "torch_compile"), False),
    **dict.fromkeys(("tf32", "deepspeed", "fsdp", "ddp_backend", "torch_compile_backend", "torch_compile_mode")),
}

# The script's process carries out these options, or the functions below translate several of them together.
_HANDLED_HERE = {
    *FOR_SCRIPTS,
    *BATCH_SIZE,
    *("output_dir", "overrides", "reward_weights", "model_init_kwargs", "hub_token"),
    *("report_to", "logging_dir", "trackio_space_id", "trackio_bucket_id"),
    *("max_steps", "num_train_epochs", "save_strategy", "save_steps"),
    *("eval_strategy", "evaluation_strategy", "eval_steps", "eval_delay", "eval_on_start", "num_generations_eval"),
    *("load_best_model_at_end", "metric_for_best_model", "greater_is_better"),
    *("do_eval", "dataloader_pin_memory"),  # transformers sets these by itself.
}


@dataclass
class GRPOConfig(trl.GRPOConfig):
    """Takes what `trl.GRPOConfig` takes or once took. `GRPOTrainer` honours, translates or refuses each option.

    `overrides` reaches the pipeline's own keys, as on the command line: `["learners.count=2"]`.
    """

    # None stores completions locally. Only True also uploads them. On a command line it is a flag, as in TRL.
    log_completions: bool | None = dataclasses.field(default=None, metadata={"nargs": "?", "const": True})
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
    include_tokens_per_second: bool | None = None

    # Unsloth adds these.
    vllm_sampling_params: Any = None
    unsloth_num_chunks: int | None = None
    unsloth_grpo_mini_batch: int | None = None
    unsloth_logit_chunk_multiplier: int | None = None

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

    def to_dict(self) -> dict[str, Any]:
        """Trackers record this, and `overrides` may hold a secret."""
        values = {key: _plain(value) for key, value in super().to_dict().items()}
        values["overrides"] = self.overrides and list(map(_without_secret, self.overrides))
        return masked_values(values)


@dataclasses.dataclass(frozen=True)
class RunLength:
    """A run's length as TRL counts it on one device: an epoch leaves out the prompts that fill no batch."""

    completions_per_step: int
    prompts_per_step: int
    steps_per_epoch: int
    max_steps: int


def run_length(args: Any, prompts: int | None) -> RunLength:
    """Works out the batch size and the number of steps. `prompts` is None for a stream."""
    for key in ("num_generations", "num_iterations"):
        value = getattr(args, key)
        if type(value) is not int or value < 1:
            raise InputError(f"{key} should be a whole number of 1 or more, not {value!r}.")
    size = completions_per_step(vars(args))
    groups = size // args.num_generations
    if args.max_steps is None:
        log.warning("trl.max_steps=null is read as -1.")
    steps = max(args.max_steps or 0, 0)
    if prompts is None and not steps:
        raise InputError("train_dataset is a stream or None, with no length to count epochs by. Set max_steps.")
    per_epoch = steps if prompts is None else max(prompts // groups, 1) * args.num_iterations
    if not steps and not (args.num_train_epochs or 0) > 0:
        raise InputError(f"num_train_epochs is {args.num_train_epochs}. Set it, or max_steps, above 0.")
    return RunLength(size, groups, per_epoch, steps or math.ceil(args.num_train_epochs * per_epoch))


def trl_section(args: Any, length: RunLength) -> dict[str, Any]:
    """Returns the options that differ from their defaults. Loading the config translates or rejects each."""
    section = {}
    defaults = vars(GRPOConfig())
    for key in (field.name for field in dataclasses.fields(GRPOConfig) if field.name not in _HANDLED_HERE):
        value = _plain(getattr(args, key, defaults[key]))
        if value != _plain(defaults[key]):
            section[key] = value
    section |= {"max_steps": length.max_steps, "logging_steps": args.logging_steps or length.max_steps}
    return section | _interval_options("save", args.save_strategy, args.save_steps, length)


def evaluation_options(args: Any, length: RunLength) -> dict[str, Any]:
    """As in TRL, evaluation samples. Without an interval, the pipeline evaluates the last step only."""
    options = _interval_options("eval", args.eval_strategy, args.eval_steps or args.logging_steps, length)
    if args.eval_on_start:
        options["eval_strategy"] = "steps"
    samples = args.num_generations_eval or args.num_generations
    delay = (args.eval_delay or 0) * (length.steps_per_epoch if args.eval_strategy == "epoch" else 1)
    return options | {"eval_on_start": args.eval_on_start, "eval_delay": delay, "num_generations_eval": samples}


def _interval_options(kind: str, strategy: Any, steps: float, length: RunLength) -> dict[str, Any]:
    if strategy in ("no", "best") or not steps:
        return {f"{kind}_strategy": "no"}
    if strategy not in ("steps", "epoch"):
        raise InputError(f"{kind}_strategy should be 'steps', 'epoch' or 'no', not {strategy!r}.")
    return {f"{kind}_strategy": "steps", f"{kind}_steps": length.steps_per_epoch if strategy == "epoch" else steps}


def _without_secret(override: str) -> str:
    key, _, text = override.partition("=")
    return f"{key}={MASK}" if any(is_secret(name, text) for name in key.split(".")) else override


def _plain(value: Any) -> Any:
    """Returns an option as YAML would give it. Of vLLM's `SamplingParams`, that is the values that were set."""
    if type(value).__name__ == "SamplingParams":
        unset = type(value)()
        names = getattr(value, "__struct_fields__", None) or vars(value)
        given = {name: getattr(value, name) for name in names if not name.startswith(("_", "output_text_buffer"))}
        return {name: each for name, each in given.items() if each != getattr(unset, name, None)}
    return value.value if isinstance(value, Enum) else value
