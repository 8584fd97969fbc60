"""TRL's config class, with the options that TRL has dropped and without its checks of the local hardware."""

import os
from dataclasses import dataclass
from typing import Any

import trl
from transformers import TrainingArguments

from actors.errors import InputError

# transformers would check these options against this machine, but the learners may run on another.
_FOR_THE_LEARNERS = {"bf16": False, "fp16": False, "tf32": None, "bf16_full_eval": False, "deepspeed": None}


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
