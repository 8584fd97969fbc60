"""Finding out that the model or the learner's options cannot work: before any weights load, and on the first batch."""

import copy
import dataclasses
import logging
import warnings
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import gather_object
from huggingface_hub import get_safetensors_metadata
from huggingface_hub.errors import NotASafetensorsRepoError
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer
from transformers import Trainer, get_scheduler
from transformers.quantizers import AutoHfQuantizer

from actors.errors import InputError, RunError, suggest, summary
from actors.learning.build import lora_config, trl_arguments
from actors.learning.config import SHARDING_OPTIMISERS, LearnerSpec, LoraSection
from actors.learning.sharding import layers
from actors.model.freezing import matching, weights_by_name
from actors.model.loading import (
    DEQUANTIZED,
    ModelSource,
    base_tensors,
    find_file,
    load_adapter,
    load_embeddings,
    load_skeleton,
    quantization_of,
    saved_quantization,
    weight_mismatch,
)
from actors.model.weight_files import Shapes, shapes, weight_files

log = logging.getLogger("grpo")

_PLAIN_LORA = {
    *("r", "lora_alpha", "target_modules", "exclude_modules", "lora_dropout", "fan_in_fan_out", "use_rslora"),
    *("layers_to_transform", "layers_pattern", "rank_pattern", "alpha_pattern", "target_parameters"),
    *("task_type", "init_lora_weights"),
}
_TRANSFORMERS_ENGINE_ONLY = {"use_dora"}
_BOOKKEEPING = {"peft_type", "peft_version", "auto_mapping", "base_model_name_or_path", "revision", "inference_mode"}
_FLASH_MODULES = {
    "flash_attention_2": "flash_attn",
    "flash_attention_3": "flash_attn_interface",
    "flash_attention_4": "flash_attn",
}
_ROUNDING = 3  # times the gap that is allowed in float32
_LARGEST_GAP = 2.0  # rounding can send a token to other experts, and a few such tokens must not decide


def check_learner(spec: LearnerSpec, adapter: LoraConfig | None, runs_here: bool = True) -> None:
    """`adapter` is the new or existing adapter that will train, if any.

    Unless the learner `runs_here`, this machine needs neither the model's weights nor the optional packages.
    """
    model = _checked_skeleton(spec.source)
    if quantization_of(model.config):
        _check_saved_quantization(spec.source, model.config, adapter is None, runs_here)
    if runs_here:
        _check_weights(spec.source, model)
    if runs_here and spec.source.attn_implementation:
        _check_attention(spec.source.attn_implementation, model)
    if spec.source.quantization and adapter is None:
        raise InputError("quantization_config: 4-bit weights cannot train. Add a lora section, as in lora: {r: 16}.")
    if spec.strategy == "fsdp" and (problem := why_not_sharded(spec, model)):
        raise InputError(problem)
    if runs_here and spec.source.quantization and not find_spec("bitsandbytes"):
        raise InputError("quantization_config needs bitsandbytes. Install this package's extra 'qlora'.")
    if spec.options.gradient_checkpointing and not model.supports_gradient_checkpointing:
        raise InputError(f"trl.gradient_checkpointing: a {type(model).__name__} does not support it. Remove it.")
    if adapter and spec.options.sync_ref_model:
        raise InputError(
            "trl.sync_ref_model: as in TRL, an adapter has no reference model of its own to move. Remove it, or train "
            "every weight."
        )
    if spec.options.use_adaptive_entropy and spec.options.entropy_coef_min > spec.options.entropy_coef_max:
        raise InputError("trl.entropy_coef_min is above trl.entropy_coef_max. Lower it.")
    policy = _check_adapter(model, adapter) if adapter else model
    _check_freeze(spec.freeze, policy)
    _check_optimiser(spec, model)


def checked_lora_config(section: LoraSection) -> LoraConfig:
    fields = {field.name: field.type for field in dataclasses.fields(LoraConfig)}
    for key, value in (section.model_extra or {}).items():
        if key not in fields:
            raise InputError(f"lora.{key}: unknown key. {suggest(key, fields)}")
        if fields[key] in ("bool", bool) and not isinstance(value, bool):
            raise InputError(f"lora.{key}: should be true or false, not {value!r}.")
    try:
        return lora_config(section)
    except Exception as error:
        raise InputError(f"lora: peft refuses these options ({summary(error)}).") from None


def unusual_options(adapter: LoraConfig) -> list[str]:
    """The options that make this more than a plain LoRA adapter, which is all that vLLM serves."""
    plain = LoraConfig()
    keys = sorted({field.name for field in dataclasses.fields(LoraConfig)} - _PLAIN_LORA - _BOOKKEEPING)
    return [key for key in keys if (getattr(adapter, key) or None) != (getattr(plain, key) or None)]


def splits_experts(adapter: LoraConfig) -> bool:
    """Whether a checked adapter has only one of the two fused weights of a model's experts. vLLM needs both."""
    names = {name.rpartition(".")[2] for name in adapter.target_parameters or ()}
    return len(names & {"gate_up_proj", "down_proj"}) == 1


def _check_adapter(model: Any, adapter: LoraConfig) -> Any:
    """Returns the model with the adapter on it."""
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
    names = [f".{name}" for name, _ in model.named_modules()]
    tied = getattr(model.config, "tie_word_embeddings", False)
    # peft turns the names of experts' projections into those of their fused weights, with twice the rank for two.
    converted, refusal = copy.deepcopy(adapter), None
    try:
        with warnings.catch_warnings(action="ignore"), torch.device("meta"):
            model = get_peft_model(model, converted)
    except Exception as error:
        refusal = summary(error)
    for target in listed:
        is_fused = converted.target_parameters and target not in (converted.target_modules or ())
        if not is_fused and not any(name.endswith(f".{target}") for name in names):
            raise InputError(f"lora.target_modules: the model has no {target!r}. {suggest(target, weighted)}")
    if refusal:
        raise InputError(f"lora: {refusal} Try target_modules: all-linear.")
    adapter.rank_pattern, adapter.target_parameters = converted.rank_pattern, converted.target_parameters  # for vLLM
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
    return model


def _check_freeze(patterns: Sequence[str], policy: Any) -> None:
    weights, owner = weights_by_name(policy), "adapter" if isinstance(policy, PeftModel) else "model"
    for pattern in patterns:
        if not matching(policy, [pattern]):
            raise InputError(
                f"freeze: {pattern!r} matches no weight of the {owner}. Give the start of a name such as "
                f"{list(weights)[len(weights) // 2]}, with * for any text."
            )
    if patterns and matching(policy, patterns).issuperset(weights.values()):
        raise InputError("freeze matches every weight, so nothing could be learned. Leave some out.")


def _check_attention(name: str, model: Any) -> None:
    """transformers' own check of FlashAttention wants a GPU, which the driver may lack."""
    key = "trl.model_init_kwargs.attn_implementation"
    if name in _FLASH_MODULES or "/" in name:  # the package `kernels` fetches one from the Hub, also as a substitute
        module = _FLASH_MODULES.get(name, "kernels")
        if not find_spec(module) and not find_spec("kernels"):
            raise InputError(
                f"{key}: {name} needs {module}, which is not installed. Remove the key to use torch's own "
                "FlashAttention, or install it here and on the nodes."
            )
        return
    try:
        model.get_correct_attn_implementation(name, is_init_check=True)
    except (ValueError, ImportError) as error:
        raise InputError(f"{key}: transformers refuses {name} ({summary(error)}). Remove the key.") from None


def why_not_sharded(spec: LearnerSpec, model: Any) -> str | None:
    """Why FSDP cannot train this model, if so, with the fix."""
    options, kind = spec.options, type(model).__name__
    if spec.source.quantization:
        return "quantization_config: learners.strategy fsdp cannot shard weights in 4 bits. Use ddp."
    if options.optim not in SHARDING_OPTIMISERS:
        return (
            f"trl.optim {options.optim} cannot update the sharded weights of learners.strategy fsdp. "
            f"Use one of {', '.join(SHARDING_OPTIMISERS)}."
        )
    if not layers(model):
        return f"learners.strategy: fsdp finds no layers in a {kind} to gather one at a time. Use ddp."
    for name, parameter in model.named_parameters():
        if not parameter.ndim:
            return f"learners.strategy: fsdp cannot shard {name}, a single number in a {kind}. Use ddp."
    return None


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


def _checked_skeleton(source: ModelSource) -> Any:
    try:
        model = load_skeleton(source)
    except Exception as error:
        raise InputError(f"model: {source.base} cannot be built ({summary(error)}).") from None
    if model.config.is_encoder_decoder or not model.can_generate():
        raise InputError(f"model: a {type(model).__name__} is not a causal language model. Choose one that is.")
    return model


def _check_weights(source: ModelSource, model: Any) -> None:
    """That the model's files fill its modules."""
    if not quantization_of(model.config) and (problem := _mismatch_of_files(source, model)):
        raise InputError(
            f"model: the weights of {source.base} do not fit the {type(model).__name__} that its config.json "
            f"describes: {problem}. Correct that file. If it is right, load the model with transformers, save it to a "
            "new folder, and give that."
        )
    if source.adapter:
        _check_saved_adapter(source, source.adapter)


def _check_saved_quantization(source: ModelSource, config: Any, trains_every_weight: bool, runs_here: bool) -> None:
    if saved_quantization(config):
        return
    options = quantization_of(config)
    saved_as = f"{source.base} is quantised with {options.get('quant_method', 'bitsandbytes')}"
    if source.quantization:
        raise InputError(f"quantization_config: {saved_as} already. Remove it, or give the unquantised model.")
    if options.get("quant_method") in DEQUANTIZED:
        return
    if trains_every_weight:
        raise InputError(f"model: {saved_as}, and such weights cannot train. Give the unquantised model.")
    if not runs_here:
        return
    try:
        quantizer = AutoHfQuantizer.from_config(options, pre_quantized=True)
        quantizer.validate_environment(device_map=None, weights_only=True)
    except Exception as error:
        raise InputError(f"model: {saved_as} ({summary(error)}). Give the unquantised model.") from None
    if not quantizer.is_trainable:
        raise InputError(f"model: {saved_as}, which transformers cannot train through. Give the unquantised model.")


def _mismatch_of_files(source: ModelSource, model: Any) -> str | None:
    """Also None if the shapes cannot be known without a download. Loading the model compares them again."""
    stored: Shapes = {}
    config = find_file(ModelSource(source.base, revision=source.revision), "config.json")
    if config and (files := weight_files(config.parent)) and all(map(Path.exists, files)):
        stored = shapes(files)
    else:
        with suppress(OSError, NotASafetensorsRepoError):
            headers = get_safetensors_metadata(source.base, revision=source.revision).files_metadata.values()
            stored = {name: tuple(tensor.shape) for header in headers for name, tensor in header.tensors.items()}
    return weight_mismatch(model, stored) if stored else None


def _check_saved_adapter(source: ModelSource, adapter: str) -> None:
    try:
        with warnings.catch_warnings(action="ignore"):  # that copying into a skeleton does nothing
            model = load_skeleton(source)
            load_embeddings(model, base_tensors(source))
            load_adapter(model, adapter, source.adapter_revision)
    except Exception as error:
        raise InputError(
            f"model: the adapter in {adapter} does not fit {source.base} ({summary(error)}). Merge it into the model "
            "that it was trained on, with peft, and give the result."
        ) from None


def check_agreement(gaps: torch.Tensor, spec: LearnerSpec) -> None:
    """The first batch was sampled with the learner's own weights, so the two must give it the same probabilities.

    Every rank must call this. `gaps` are this rank's log-probabilities minus the sampler's.
    """
    assert spec.max_sampler_gap is not None
    parts = gather_object([(gaps.abs().clamp(max=_LARGEST_GAP).sum().item(), len(gaps))])
    gap = sum(total for total, _ in parts) / max(1, sum(tokens for _, tokens in parts))
    dtypes = {spec.generator_dtype, spec.options.model_init_kwargs.dtype or "float32"}
    rounds = spec.on_gpu or spec.source.quantization or dtypes != {"float32"}
    if gap > spec.max_sampler_gap * (_ROUNDING if rounds else 1):
        raise RunError(
            f"the sampler and the learner compute different models: with the same weights, their log-probabilities "
            f"differ by {gap:.2g} or more per token. No update was made. Try generators.engine=transformers, or "
            "trl.model_init_kwargs.attn_implementation=eager. To train all the same, raise health.max_sampler_gap."
        )
