"""The model, tokenizer and TRL arguments that a learner is made from."""

from typing import Any

import torch
from peft import LoraConfig, PeftModel
from trl import GRPOConfig

from actors.learning.config import LearnerOptions, LearnerSpec, LoraSection
from actors.model import load_base, load_config
from actors.onednn import use_onednn


def trl_arguments(spec: LearnerSpec) -> GRPOConfig:
    options = spec.options.model_dump(include=set(LearnerOptions.model_fields))
    options["model_init_kwargs"] = spec.options.model_init_kwargs.model_dump(
        exclude_none=True, exclude={"quantization_config"}
    )
    if not spec.on_gpu:
        options |= {"bf16": False, "fp16": False, "tf32": None}
    elif options["bf16"] is None:
        options["bf16"] = not options["fp16"] and torch.cuda.is_bf16_supported(including_emulation=False)
    if options["gradient_checkpointing"] is None:
        options["gradient_checkpointing"] = spec.on_gpu
    if options["ddp_find_unused_parameters"] is None:  # only a vision tower or an expert can go unused
        config = load_config(spec.source)
        options["ddp_find_unused_parameters"] = config.get_text_config() is not config or hasattr(
            config, "output_router_logits"
        )
    return GRPOConfig(
        **options,
        output_dir=str(spec.output_dir),
        max_steps=spec.max_steps,
        use_cpu=not spec.on_gpu,  # without it, CPU ranks never synchronise
        # One `training_step` is one optimiser step; the batch size only has to pass TRL's own check.
        per_device_train_batch_size=spec.options.num_generations,
        gradient_accumulation_steps=1,
        logging_steps=1,
        logging_nan_inf_filter=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        disable_dropout=True,
    )


def lora_config(section: LoraSection) -> LoraConfig:
    return LoraConfig(**({"task_type": "CAUSAL_LM"} | section.model_dump()))


def load_policy(spec: LearnerSpec) -> Any:
    model = load_base(spec.source, spec.options.model_init_kwargs.dtype, packed=True)
    # TRL zeroes dropout modules. Attention dropout and router noise are plain numbers that it misses.
    for module in model.modules():
        for name, value in vars(module).items():
            if isinstance(value, float) and ("dropout" in name or "jitter_noise" in name):
                setattr(module, name, 0.0)
    if not spec.on_gpu:
        use_onednn(model)
    if spec.source.adapter:
        return PeftModel.from_pretrained(
            model, spec.source.adapter, is_trainable=True, revision=spec.source.adapter_revision
        )
    return model
