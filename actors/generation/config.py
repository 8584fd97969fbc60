"""The `generators` section of the config."""

from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt, field_validator

from actors.model.loading import ModelSource
from actors.runtime.placement import PlacementConfig

# Arguments of vLLM that follow from other settings, and arguments that training depends on.
_OWN_KEYS = {
    "dtype": "generators.dtype",
    "gpu_memory_utilization": "generators.gpu_memory_utilization",
    "max_model_len": "generators.max_model_len",
    "tensor_parallel_size": "generators.tensor_parallel",
    "model": "model",
    "revision": "trl.model_init_kwargs.revision",
    "enable_lora": "lora",
    "max_lora_rank": "lora.r",
    "data_parallel_size": "generators.count",
    "hf_token": "the variable HF_TOKEN",
}
_FIXED = {
    "logprobs_mode",
    "worker_extension_cls",
    "distributed_executor_backend",
    "pipeline_parallel_size",
    "weight_transfer_config",
}
_NUMBERS = {"max_num_seqs", "max_num_batched_tokens", "cpu_offload_gb", "kv_cache_memory_bytes"}  # the plan reads them


class GeneratorsConfig(PlacementConfig):
    """None and `auto` leave a key to the hardware plan."""

    count: PositiveInt | None = None
    engine: Literal["auto", "vllm", "transformers"] = "auto"
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    tensor_parallel: PositiveInt | None = None
    gpu_memory_utilization: float | None = Field(default=None, gt=0, le=1)
    max_model_len: PositiveInt | None = None
    vllm_args: dict[str, Any] = Field(default_factory=dict)
    chunk_size: PositiveInt = 32
    timeout_s: PositiveFloat = 900.0
    start_timeout_s: PositiveFloat = 3600.0

    @field_validator("vllm_args")
    @classmethod
    def _validate_vllm_args(cls, args: dict[str, Any]) -> dict[str, Any]:
        for key in args:
            if key in _OWN_KEYS:
                raise ValueError(f"{key} follows from {_OWN_KEYS[key]}; set that instead")
            if key in _FIXED:
                raise ValueError(f"{key} cannot be changed, because training depends on it; remove it")
        for key in _NUMBERS & args.keys():
            if args[key] is not None and type(args[key]) not in (int, float):
                raise ValueError(f"{key} should be a number, not {args[key]!r}")
        return {
            key: value for key, value in args.items() if value is not None or key not in {*_NUMBERS, "quantization"}
        }


@dataclass(frozen=True)
class EngineSpec:
    """Everything needed to build an engine. The hardware plan has replaced each `auto` in `config`."""

    source: ModelSource
    config: GeneratorsConfig
    lora_rank: int | None  # None when whole weights are published
    live_versions: int = 2  # how many adapters can be in use at once
    sleeps: bool = False  # it shares a GPU with the learner, and gives up its memory while the learner computes
    tokenizer: bytes = field(default=b"", repr=False, compare=False)  # pickled once, for any number of generators

    @property
    def updates_in_place(self) -> bool:
        """Whether new weights take over the requests that are running."""
        return self.config.engine == "vllm" and self.lora_rank is None
