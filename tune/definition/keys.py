"""Which config keys a sweep may change, and each one's full name in the config."""

from collections.abc import Collection, Iterable, Sequence

from actors.errors import InputError, suggest
from actors.learning.config import LoraSection
from pipeline.config.schema import RolloutConfig

_SHARED = "the trials share the model, the data and the resources. Sweep training, LoRA or reward keys"
_BUDGET = "trials are compared at equal numbers of sampled completions"
_RECORDING = "every trial is evaluated and recorded alike"
_FIXED_OPTIONS = {
    **dict.fromkeys(("max_steps", "num_train_epochs"), _BUDGET),
    **dict.fromkeys(("model_init_kwargs", "trust_remote_code", "chat_template_kwargs", "max_prompt_length"), _SHARED),
    **dict.fromkeys(("vllm_dtype", "vllm_gpu_memory_utilization", "vllm_tensor_parallel_size"), _SHARED),
    **dict.fromkeys(("vllm_max_model_len", "vllm_max_model_length", "ddp_timeout", "bf16", "fp16"), _SHARED),
    **dict.fromkeys(("eval_strategy", "evaluation_strategy", "eval_steps", "eval_on_start"), _RECORDING),
    **dict.fromkeys(("num_generations_eval", "save_strategy", "save_steps", "save_total_limit"), _RECORDING),
    **dict.fromkeys(("logging_steps", "log_completions", "report_to", "run_name", "project", "output_dir"), _RECORDING),
}
_SECTIONS = ("model", "data", "generators", "judge_generators", "learners", "reward_pool", "coordinator")
_REWARD_KEYS = ("weight", "args", "clip", "only_if")


def config_keys(keys: Iterable[str], rewards: Sequence[tuple[str, Collection[str]]]) -> dict[str, str]:
    """Maps each key of the space to a `section.key`. `rewards` pairs each name with its fixed options."""
    found: dict[str, str] = {}
    for key in keys:
        try:
            full = _config_key(key, rewards)
        except ValueError as error:
            raise InputError(f"tune.space.{key}: {error}") from None
        for other, taken in found.items():
            if f"{full}.".startswith(f"{taken}.") or taken.startswith(f"{full}."):
                raise InputError(f"tune.space: {other} and {key} set the same key. Remove one.")
        found[key] = full
    return found


def _config_key(key: str, rewards: Sequence[tuple[str, Collection[str]]]) -> str:
    section, _, rest = key.partition(".")
    if not all(key.split(".")):
        raise ValueError("is not a config key. Write one as beta, lora.r or rewards.NAME.weight.")
    if section in _SECTIONS:
        raise ValueError(f"cannot be swept: {_SHARED}.")
    if section in ("tune", "health", "stages") or (section in ("trl", "lora", "rewards", "rollout") and not rest):
        raise ValueError("cannot be swept. Name one training, LoRA or reward key, such as beta or lora.r.")
    if section in LoraSection.model_fields:
        raise ValueError(f"is an option of peft. Write it as lora.{key}.")
    if section in ("lora_r", "lora_rank"):
        raise ValueError("is not a config key. Write it as lora.r.")
    if section in RolloutConfig.model_fields:
        raise ValueError(f"is not an option of TRL. Write it as rollout.{key}.")
    if section == "rewards":
        return _reward_key(rest, rewards)
    if section in ("lora", "rollout"):
        return key
    option = rest if section == "trl" else key
    if reason := _FIXED_OPTIONS.get(option.partition(".")[0]):
        raise ValueError(f"cannot be swept: {reason}.")
    return f"trl.{option}"


def _reward_key(key: str, rewards: Sequence[tuple[str, Collection[str]]]) -> str:
    """Replaces the reward's name with its index. A name may hold dots, so the longest match wins."""
    names = [name for name, _ in rewards]
    labels = {str(index): index for index in range(len(names))} | {name: index for index, name in enumerate(names)}
    label = max((label for label in labels if f"{key}.".startswith(f"{label}.")), key=len, default=None)
    if label is None:
        raise ValueError(f"there is no such reward. {suggest(key.partition('.')[0], names)}")
    rest = key.removeprefix(label).removeprefix(".")
    first, *options = rest.split(".")
    if first not in _REWARD_KEYS or rest in ("args", "args.args"):
        raise ValueError("cannot be swept. For a reward, sweep weight, clip, only_if or args.OPTION.")
    if set(rewards[labels[label]][1]) & set(options):
        raise ValueError("cannot be swept: the trials share a reward's models, files, limits and budget.")
    return f"rewards.{labels[label]}.{rest}"
