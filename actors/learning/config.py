"""The `learners`, `lora` and `trl` sections of the config."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, NonNegativeFloat, PositiveFloat, PositiveInt

from actors.config import Section
from actors.model.loading import ModelSource
from actors.model.quantization import DTYPE_BY_NAME, Quantization, four_bit_options
from actors.runtime.placement import PlacementConfig
from actors.runtime.storage import StoragePath

# These update each number on its own, so a shard's update is a shard of the whole update.
SHARDING_OPTIMISERS = ("adamw_torch_fused", "adamw_torch", "sgd", "adagrad", "rmsprop")


class LearnersConfig(PlacementConfig):
    """None and `auto` leave a key to the hardware plan."""

    count: PositiveInt | None = None
    strategy: Literal["auto", "ddp", "fsdp"] = "auto"
    micro_batch_tokens: PositiveInt | None = None
    timeout_s: PositiveFloat = 900.0
    start_timeout_s: PositiveFloat = 3600.0


class LoraSection(Section):
    """Options of `peft.LoraConfig`. Others than these are checked against peft by `actors.learning.checks`."""

    model_config = ConfigDict(extra="allow")

    r: PositiveInt = 8
    lora_alpha: PositiveInt | PositiveFloat = 8
    target_modules: list[str] | str | None = None
    lora_dropout: float = Field(default=0.0, ge=0, lt=1)


class ModelInit(Section):
    """The part of `model_init_kwargs` that generators can follow too."""

    dtype: Annotated[Literal["auto", "float32", "bfloat16", "float16"], DTYPE_BY_NAME] | None = None
    attn_implementation: str | None = None
    revision: str | None = None
    quantization_config: Annotated[Quantization | None, BeforeValidator(four_bit_options)] = None


class LearnerOptions(Section):
    """Options of `trl.GRPOConfig` that TRL and transformers carry out themselves, inside the learner."""

    seed: int = Field(default=42, ge=0, lt=2**32)
    full_determinism: bool = False
    num_generations: int = Field(default=8, ge=2)
    max_completion_length: PositiveInt = 512
    temperature: PositiveFloat = 1.0

    loss_type: Literal["grpo", "dapo", "dr_grpo", "cispo", "sapo", "luspo", "vespo"] = "dapo"
    beta: NonNegativeFloat = 0.0
    use_bias_correction_kl: bool = True
    sync_ref_model: bool = False
    ref_model_mixup_alpha: float = Field(default=0.6, ge=0, le=1)
    ref_model_sync_steps: PositiveInt = 512
    num_iterations: PositiveInt = 1
    epsilon: NonNegativeFloat = 0.2
    epsilon_high: NonNegativeFloat | None = None
    delta: PositiveFloat | None = None
    importance_sampling_level: Literal["token", "sequence"] = "token"
    off_policy_mask_threshold: NonNegativeFloat | None = None
    router_aux_loss_coef: NonNegativeFloat | None = None
    sapo_temperature_neg: PositiveFloat = 1.05
    sapo_temperature_pos: PositiveFloat = 1.0
    vespo_k_pos: float = 2.0
    vespo_lambda_pos: float = 3.0
    vespo_k_neg: float = 3.0
    vespo_lambda_neg: float = 2.0
    vllm_importance_sampling_correction: bool = True
    vllm_importance_sampling_mode: Literal["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"] = (
        "token_truncate"
    )
    vllm_importance_sampling_clip_max: PositiveFloat | None = 3.0
    vllm_importance_sampling_clip_min: NonNegativeFloat | None = None

    top_entropy_quantile: float = Field(default=1.0, ge=0, le=1)
    entropy_coef: float = 0.0
    use_adaptive_entropy: bool = False
    entropy_target: NonNegativeFloat = 0.2
    entropy_coef_delta: NonNegativeFloat = 0.005
    entropy_coef_min: float = 0.0
    entropy_coef_max: float = 1.0

    learning_rate: NonNegativeFloat = 1e-6
    lr_scheduler_type: str = "linear"
    lr_scheduler_kwargs: dict[str, Any] | None = None
    warmup_steps: NonNegativeFloat = 0
    optim: str = "adamw_torch_fused"
    optim_args: str | None = None
    weight_decay: NonNegativeFloat = 0.0
    adam_beta1: float = Field(default=0.9, ge=0, lt=1)
    adam_beta2: float = Field(default=0.999, ge=0, lt=1)
    adam_epsilon: NonNegativeFloat = 1e-8
    max_grad_norm: NonNegativeFloat = 1.0

    model_init_kwargs: ModelInit = ModelInit()
    trust_remote_code: bool = False
    bf16: bool | None = None
    fp16: bool = False
    tf32: bool | None = None
    cast_lm_head_to_fp32: bool = False
    gradient_checkpointing: bool | None = None
    gradient_checkpointing_kwargs: dict[str, Any] | None = None
    ddp_find_unused_parameters: bool | None = None
    ddp_bucket_cap_mb: PositiveInt | None = None
    ddp_timeout: PositiveInt = 1800

    @property
    def has_entropy_bonus(self) -> bool:
        return self.entropy_coef != 0 or self.use_adaptive_entropy

    @property
    def trains_on_entropy(self) -> bool:
        return self.has_entropy_bonus or self.top_entropy_quantile < 1


@dataclass(frozen=True)
class LearnerSpec:
    """Everything needed to build a learner."""

    source: ModelSource
    lora: LoraSection | None  # a new adapter
    options: LearnerOptions
    max_steps: int
    output_dir: Path  # for the `Trainer`, which insists on one
    micro_batch_tokens: int = 1024
    on_gpu: bool = False
    resume_from: StoragePath | None = None
    strategy: Literal["ddp", "fsdp"] = "ddp"
    timeout_s: float = math.inf  # without progress
    start_timeout_s: float = math.inf  # for loading the model, or writing a checkpoint
    generator_dtype: str = "float32"  # whole weights are published in it
    max_sampler_gap: float | None = None  # on the first batch, if both compute in float32; None checks nothing
    freeze: tuple[str, ...] = ()  # patterns of the weights that do not train
