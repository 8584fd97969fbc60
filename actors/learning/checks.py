"""Finding out before a run that the learner's options cannot work. No weights are loaded."""

import dataclasses
import logging
import warnings
from importlib.util import find_spec
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer
from pydantic import TypeAdapter, ValidationError
from transformers import Trainer, get_scheduler

from actors.errors import InputError, suggest, summary
from actors.learning.build import lora_config, trl_arguments
from actors.learning.config import LearnerSpec, LoraSection
from actors.learning.model_checks import checked_skeleton
from actors.learning.sharding import OPTIMISERS, layers

log = logging.getLogger("grpo")

_PLAIN_LORA = {
    *("r", "lora_alpha", "target_modules", "exclude_modules", "lora_dropout", "fan_in_fan_out", "use_rslora"),
    *("layers_to_transform", "layers_pattern", "rank_pattern", "alpha_pattern", "target_parameters"),
    *("task_type", "init_lora_weights"),
}
_TRANSFORMERS_ENGINE_ONLY = {"use_dora"}
_BOOKKEEPING = {"peft_type", "peft_version", "auto_mapping", "base_model_name_or_path", "revision", "inference_mode"}


def check_learner(spec: LearnerSpec, adapter: LoraConfig | None) -> None:
    """`adapter` is the new or existing adapter that will train, if any."""
    model = checked_skeleton(spec.source, trains_every_weight=adapter is None)
    if spec.source.quantization:
        _check_quantization(spec, adapter)
    if spec.options.gradient_checkpointing and not model.supports_gradient_checkpointing:
        raise InputError(f"trl.gradient_checkpointing: a {type(model).__name__} does not support it. Remove it.")
    if spec.strategy == "fsdp":
        _check_sharding(spec, model)
    if adapter:
        _check_adapter(model, adapter)
    _check_optimiser(spec, model)


def checked_lora_config(section: LoraSection) -> LoraConfig:
    fields = {field.name: field.type for field in dataclasses.fields(LoraConfig)}
    for key, value in (section.model_extra or {}).items():
        if key not in fields:
            raise InputError(f"lora.{key}: unknown key. {suggest(key, fields)}")
        if fields[key] in ("bool", bool):
            try:
                TypeAdapter(bool).validate_python(value, strict=True)
            except ValidationError:
                raise InputError(f"lora.{key}: should be true or false, not {value!r}.") from None
    try:
        return lora_config(section)
    except Exception as error:
        raise InputError(f"lora: peft refuses these options ({summary(error)}).") from None


def unusual_options(adapter: LoraConfig) -> list[str]:
    """The options that make this more than a plain LoRA adapter, which is all that vLLM serves."""
    plain = LoraConfig()
    keys = sorted({field.name for field in dataclasses.fields(LoraConfig)} - _PLAIN_LORA - _BOOKKEEPING)
    return [key for key in keys if (getattr(adapter, key) or None) != (getattr(plain, key) or None)]


def _check_adapter(model: Any, adapter: LoraConfig) -> None:
    for key in unusual_options(adapter):
        if key not in _TRANSFORMERS_ENGINE_ONLY:
            raise InputError(f"lora.{key} is not supported: generators could not serve that adapter. Remove it.")
    if adapter.init_lora_weights not in (True, False, "gaussian", "orthogonal"):
        raise InputError("lora.init_lora_weights: this method needs data or changes the base model. Use true.")
    if adapter.task_type not in (None, "CAUSAL_LM"):
        raise InputError("lora.task_type must be CAUSAL_LM. Remove it.")
    if adapter.lora_dropout:
        log.warning("lora.lora_dropout is turned off: the learner must compute the distribution that was sampled.")
    weighted = {
        name.rpartition(".")[2] for name, module in model.named_modules() if getattr(module, "weight", None) is not None
    }
    listed = () if isinstance(adapter.target_modules, str) else adapter.target_modules or ()
    for target in listed:
        if not any(name == target or name.endswith(f".{target}") for name, _ in model.named_modules()):
            raise InputError(f"lora.target_modules: the model has no {target!r}. {suggest(target, weighted)}")
    tied = getattr(model.config, "tie_word_embeddings", False)
    try:
        with warnings.catch_warnings(action="ignore"), torch.device("meta"):
            model = get_peft_model(model, dataclasses.replace(adapter))
    except Exception as error:
        raise InputError(f"lora: {summary(error)} Try target_modules: all-linear.") from None
    for name, module in model.named_modules():
        if isinstance(module, lora.Linear) and type(module.base_layer).__name__.endswith("Router"):
            raise InputError(
                f"lora.target_modules: peft cannot adapt this model's routers, which give several values. Add "
                f"lora.exclude_modules: [{name.rpartition('.')[2]}]."
            )
    if tied and isinstance(model.get_input_embeddings(), BaseTunerLayer):
        raise InputError("lora.target_modules: this model's embeddings are also its output head. Remove them.")
    if isinstance(model.get_output_embeddings(), BaseTunerLayer):
        raise InputError("lora.target_modules: TRL cannot train an adapter on the output head. Remove lm_head.")


def _check_quantization(spec: LearnerSpec, adapter: LoraConfig | None) -> None:
    if adapter is None:
        raise InputError(
            "quantization_config: weights in 4 bits cannot train. Add a lora section, as in lora: {r: 16}."
        )
    if spec.strategy == "fsdp":
        raise InputError("quantization_config: learners.strategy fsdp cannot shard weights in 4 bits. Use ddp.")
    if not find_spec("bitsandbytes"):
        raise InputError("quantization_config needs bitsandbytes. Install this package's extra 'qlora'.")


def _check_sharding(spec: LearnerSpec, model: Any) -> None:
    options, kind = spec.options, type(model).__name__
    if options.optim not in OPTIMISERS:
        raise InputError(
            f"trl.optim {options.optim} cannot update the sharded weights of learners.strategy fsdp. "
            f"Use one of {', '.join(OPTIMISERS)}."
        )
    if not layers(model):
        raise InputError(f"learners.strategy: fsdp finds no layers in a {kind} to gather one at a time. Use ddp.")
    for name, parameter in model.named_parameters():
        if not parameter.ndim:
            raise InputError(f"learners.strategy: fsdp cannot shard {name}, a single number in a {kind}. Use ddp.")


def _check_optimiser(spec: LearnerSpec, model: Any) -> None:
    options = spec.options
    if options.bf16 and options.fp16:
        raise InputError("trl.bf16 and trl.fp16 are both true. Keep one.")
    if options.loss_type == "vespo" and options.vllm_importance_sampling_mode.startswith("sequence"):
        raise InputError("trl.loss_type vespo corrects token by token. Remove trl.vllm_importance_sampling_mode.")
    if any(kind in options.optim for kind in ("lomo", "layerwise", "schedule_free")):
        raise InputError(f"trl.optim {options.optim} needs a training step of its own. Use adamw_torch_fused.")
    if options.lr_scheduler_type in ("reduce_lr_on_plateau", "greedy"):
        raise InputError("trl.lr_scheduler_type: a schedule that follows a metric is not supported. Use linear.")
    try:
        args = trl_arguments(dataclasses.replace(spec, on_gpu=False))
        Trainer.get_optimizer_cls_and_kwargs(args, model)
        optimiser = torch.optim.SGD([torch.zeros(1)], lr=args.learning_rate)
        warmup = args.get_warmup_steps(spec.max_steps)
        get_scheduler(args.lr_scheduler_type, optimiser, warmup, spec.max_steps, args.lr_scheduler_kwargs)
    except (ValueError, TypeError, ImportError) as error:
        chosen = f"optim {options.optim}, lr_scheduler_type {options.lr_scheduler_type}"
        raise InputError(f"trl: TRL refuses these options ({chosen}): {' '.join(str(error).split())}") from None
