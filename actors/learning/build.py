"""The model and TRL arguments that a learner is made from."""

from typing import Any

import torch
from peft import LoraConfig
from trl import GRPOConfig

from actors.kernels.cpu_linear import use_onednn
from actors.learning.config import LearnerOptions, LearnerSpec, LoraSection
from actors.model.deferred import DeferredBase, safetensors_folder
from actors.model.loading import dtype_of, load_adapter, load_base, load_config


def trl_arguments(spec: LearnerSpec) -> GRPOConfig:
    options = spec.options.model_dump(include=set(LearnerOptions.model_fields))
    config, init = load_config(spec.source), spec.options.model_init_kwargs
    # TRL loads the reference with these. It must compute exactly what the untrained policy does.
    options["model_init_kwargs"] = init.model_dump(exclude_none=True, include={"attn_implementation"})
    options["model_init_kwargs"] |= {"dtype": "float32", "revision": spec.source.revision}
    if spec.on_gpu:
        arithmetic = gpu_arithmetic(spec.options, config, _has_bfloat16())
        options |= {"bf16": arithmetic == "bfloat16", "fp16": arithmetic == "float16"}
    else:
        options |= {"bf16": False, "fp16": False, "tf32": None}
    options["sync_ref_model"] &= spec.options.beta != 0  # TRL refuses it where there is no reference
    if options["gradient_checkpointing"] is None:
        options["gradient_checkpointing"] = spec.on_gpu
    if options["ddp_find_unused_parameters"] is None:  # only a vision tower or an expert can go unused
        is_multimodal = config.get_text_config() is not config
        options["ddp_find_unused_parameters"] = is_multimodal or hasattr(config, "output_router_logits")
    return GRPOConfig(
        **options,
        output_dir=str(spec.output_dir),
        max_steps=spec.max_steps,
        use_cpu=not spec.on_gpu,  # without it, CPU ranks never synchronise
        # The learner makes its own steps, so the batch size only has to pass TRL's check.
        per_device_train_batch_size=spec.options.num_generations,
        gradient_accumulation_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        disable_dropout=True,
    )


def gpu_arithmetic(options: LearnerOptions, model_config: Any, has_bfloat16: bool) -> str:
    """The type that a GPU computes in."""
    if options.bf16 or options.fp16:
        return "bfloat16" if options.bf16 else "float16"
    given = dtype_of(model_config, options.model_init_kwargs.dtype or "float32")
    if has_bfloat16 and (options.bf16 is None or given == "bfloat16"):
        return "bfloat16"
    return "float16" if given == "float16" else "float32"


def base_dtype(spec: LearnerSpec, has_bfloat16: bool | None = None) -> str:
    """The type of the base's weights in a learner. Pass `has_bfloat16` for a GPU that is not this process's own."""
    if not spec.lora and not spec.source.adapter:
        return "float32"  # 16 bits would round nearly all of an update away
    if given := spec.options.model_init_kwargs.dtype:
        return given
    if not spec.on_gpu:
        return "float32"
    has_bfloat16 = _has_bfloat16() if has_bfloat16 is None else has_bfloat16
    arithmetic = gpu_arithmetic(spec.options, load_config(spec.source), has_bfloat16)
    return "bfloat16" if arithmetic == "bfloat16" else "float32"


def _has_bfloat16() -> bool:
    return torch.cuda.is_bf16_supported(including_emulation=False)


def lora_config(section: LoraSection) -> LoraConfig:
    return LoraConfig(**({"task_type": "CAUSAL_LM"} | section.model_dump()))


def defer_base(spec: LearnerSpec, shards: dict[str, torch.Tensor] | None = None) -> DeferredBase | None:
    """The base without its weights, for a rank that will read only its shards. None if it has to be loaded whole."""
    folder = safetensors_folder(spec.source)
    if spec.lora and lora_config(spec.lora).use_dora:
        cause = "a new DoRA adapter is computed from the base's weights"
    elif folder is None:
        cause = f"{spec.source.base} is not stored as safetensors"
    else:
        return DeferredBase(spec.source, base_dtype(spec), folder, shards)
    print(f"warning: this learner loads the whole model into host memory before it shards it, because {cause}.")
    return None


def load_policy(spec: LearnerSpec, base: Any = None) -> Any:
    """Loads the base too, unless one is given."""
    model = load_base(spec.source, base_dtype(spec), packed=True) if base is None else base
    # TRL zeroes dropout modules. Attention dropout and router noise are plain numbers that it misses.
    for module in model.modules():
        for name, value in vars(module).items():
            if isinstance(value, float) and ("dropout" in name or "jitter_noise" in name):
                setattr(module, name, 0.0)
    if not spec.on_gpu:
        use_onednn(model)
    if spec.source.adapter:
        return load_adapter(model, spec.source.adapter, spec.source.adapter_revision, trains=True)
    return model
