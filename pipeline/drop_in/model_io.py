"""Loads a model in the script's process, and saves and describes it so that the workers load the same."""

import copy
import dataclasses
import json
import logging
import os
import re
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from enum import Enum
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftConfig, PeftModel, get_peft_model_state_dict
from safetensors.torch import save_file
from transformers import AutoConfig, AutoTokenizer, BitsAndBytesConfig, PreTrainedTokenizerBase
from transformers.utils import find_adapter_config_file, has_file
from trl.trainer.utils import create_model_from_path

from actors.errors import InputError
from actors.model.loading import (
    ModelSource,
    avoid_inference_kernel,
    dequantizer_of,
    finish_dequantizing,
    load_base,
    quantization_of,
)
from actors.model.quantization import Quantization, four_bit_options
from pipeline.config.load import parse_section
from pipeline.config.trl_options import drop_loading_options
from pipeline.inputs.model_source import cannot_load
from pipeline.run_folder.copies import files_digest

log = logging.getLogger("grpo")

ADAPTER_WEIGHTS = "adapter_model.safetensors"
HUB_OPTIONS = ("revision", "trust_remote_code", "cache_dir", "local_files_only")

# What peft adds to the names of the base's weights, and how it names its own.
_WRAPPERS = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.)")
_OF_AN_ADAPTER = re.compile(r"\.(lora_|modules_to_save\.|trainable_tokens_)")
_NO_EFFECT_ON_TRAINING = {
    *("dtype", "use_cache", "_name_or_path", "transformers_version"),
    *("bos_token_id", "eos_token_id", "pad_token_id"),  # The tokenizer and the generation config decide these.
    "quantization_config",  # The workers get it as an option.
}


def options_for_name(args: Any, quantization_config: Any) -> dict[str, Any]:
    """Returns `model_init_kwargs` in a form that both `from_pretrained` and the config accept."""
    options = {key: value for key, value in (args.model_init_kwargs or {}).items() if value is not None}
    drop_loading_options(options)
    if "torch_dtype" in options:
        options.setdefault("dtype", options.pop("torch_dtype"))
    if quantization_config is not None:
        if "quantization_config" in options:
            raise InputError("quantization_config is given to the trainer and in model_init_kwargs. Remove one.")
        options["quantization_config"] = quantization_config
    if "quantization_config" in options:
        options["quantization_config"] = four_bits(options["quantization_config"])
    return with_usable_dtype({"trust_remote_code": args.trust_remote_code} | options)


def options_of_model(model: Any) -> dict[str, Any]:
    """Returns the `model_init_kwargs` that would load this model again."""
    base = base_of(model)
    options = {
        "dtype": base.dtype,
        "attn_implementation": base.config._attn_implementation,
        "trust_remote_code": type(base).__module__.startswith("transformers_modules"),
    }
    if getattr(base, "is_quantized", False):
        options["quantization_config"] = four_bits(base.config.quantization_config)
    return with_usable_dtype(options)


def lora_section(config: LoraConfig) -> dict[str, Any]:
    """Returns the config's `lora` section, with the options that differ from peft's defaults."""
    defaults = LoraConfig()
    section: dict[str, Any] = {"r": config.r}
    for key in (field.name for field in dataclasses.fields(config)):
        value = getattr(config, key)
        if value != getattr(defaults, key) and key != "base_model_name_or_path":
            value = value.value if isinstance(value, Enum) else value
            section[key] = sorted(value) if isinstance(value, set) else value
    return section


def load_model(name: str, options: Mapping[str, Any]) -> Any:
    """Loads a model or an adapter. One that was saved quantised is loaded as the workers load it."""
    options = {"dtype": "float32", **options}
    given = options.pop("quantization_config", None)
    try:
        base = base_name(name)
        config = AutoConfig.from_pretrained(base, **hub_options_in(options))
        if given and not quantization_of(config):
            options["quantization_config"] = BitsAndBytesConfig(**given)
        model = create_model_from_path(base, **options)
        if dequantizer_of(config):
            finish_dequantizing(model)
        elif quantization_of(config):
            _allow_saving(model)
        avoid_inference_kernel(model)
        return model if base == name else PeftModel.from_pretrained(model, name, is_trainable=True)
    except (OSError, ValueError) as error:
        raise cannot_load(name, error) from None


def hub_options_in(options: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in options.items() if key in HUB_OPTIONS}


def base_name(name: str) -> str:
    """Returns the base model's name if `name` is an adapter, and otherwise `name` itself."""
    is_adapter = find_adapter_config_file(name)
    return location(PeftConfig.from_pretrained(name).base_model_name_or_path) if is_adapter else name


def tokenizer_for(name: str, given: Any, hub_options: Mapping[str, Any]) -> Any:
    if given is None:
        if not name:
            raise InputError("this model comes from no folder that could hold its tokenizer. Give processing_class.")
        try:
            base = base_name(name)
            folder = name if base == name or has_file(name, "tokenizer_config.json") else base
            given = AutoTokenizer.from_pretrained(folder, padding_side="left", **hub_options)
        except (OSError, ValueError) as error:
            raise InputError(f"{cannot_load(name, error)} If it has no tokenizer, give processing_class.") from None
    tokenizer = getattr(given, "tokenizer", given)  # A processor holds its tokenizer.
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise InputError(f"processing_class should be a tokenizer, not a {type(given).__name__}.")
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def with_usable_dtype(options: dict[str, Any]) -> dict[str, Any]:
    if "dtype" not in options:
        return options
    dtype = str(options["dtype"]).removeprefix("torch.")
    if dtype != "float32" and not torch.cuda.is_available():
        log.warning("There is no GPU, so the model trains in float32 and not in the dtype %s.", dtype)
        dtype = "float32"
    return options | {"dtype": dtype}


def four_bits(config: Any) -> dict[str, Any]:
    try:
        options = four_bit_options(config)
    except ValueError as error:
        raise InputError(f"quantization_config: {error}.") from None
    return parse_section(Quantization, options, "quantization_config").model_dump()


def nf4(dtype: str) -> dict[str, Any]:
    """Returns the 4-bit format of the QLoRA paper, which Unsloth uses."""
    options = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    return options | {"bnb_4bit_compute_dtype": dtype}


def location(name: str) -> str:
    """Returns a folder's absolute path, or a Hub id unchanged."""
    path = os.path.expanduser(name)
    return os.path.realpath(path) if name and os.path.isdir(path) else name


def snapshot(parent: Path, *writers: Callable[[Path], Any]) -> str:
    """Writes a folder that is named by its hash, so nothing is overwritten and each model is kept once."""
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=parent, prefix=".") as scratch:
        written = Path(scratch, "model")
        written.mkdir()
        for write in writers:
            write(written)
        folder = parent / files_digest(sorted(path for path in written.rglob("*") if path.is_file()))[:12]
        return str(folder if folder.exists() else written.rename(folder))


def base_of(model: Any) -> Any:
    return model.get_base_model() if isinstance(model, PeftModel) else model


def write_base(model: Any, folder: Path) -> None:
    base = copy.copy(base_of(model))
    if getattr(base, "is_quantized", False):
        base.hf_quantizer = None  # With it, transformers ignores `state_dict`.
        _allow_saving(base)
    base.save_pretrained(folder, state_dict=_base_weights(model))


def _allow_saving(quantized: Any) -> None:
    """transformers would try to undo how it read a model that was saved in 4 bits, and fail."""
    quantized._weight_conversions = None


def adapter_weights(model: Any) -> dict[str, torch.Tensor]:
    return get_peft_model_state_dict(model, adapter_name=model.active_adapter, save_embedding_layers=False)


def write_adapter(model: Any, folder: Path) -> None:
    """Writes only the active adapter, straight into `folder`. peft would use a subfolder for a named adapter."""
    config = copy.deepcopy(model.active_peft_config)
    config.inference_mode, config.task_type = True, config.task_type or "CAUSAL_LM"
    config.save_pretrained(str(folder))
    weights = {name: tensor.contiguous() for name, tensor in adapter_weights(model).items()}
    save_file(weights, folder / ADAPTER_WEIGHTS, metadata={"format": "pt"})


def is_unchanged(model: Any, name: str, **hub_options: Any) -> bool:
    """Whether loading `name` gives this model, apart from its adapter and its precision, which may be 4 bits."""
    base = base_of(model)
    with suppress(OSError, ValueError, RuntimeError):
        if dequantizer_of(AutoConfig.from_pretrained(name, local_files_only=True, **hub_options)):
            stored = load_base(ModelSource(name, **hub_options), str(base.dtype).removeprefix("torch."))
        else:
            options = {"dtype": "auto", "device_map": "cpu", "local_files_only": True}
            stored = type(base).from_pretrained(name, **options, **hub_options)
        ours, theirs = _comparable(model), _comparable(stored)
        return (
            _settings(base) == _settings(stored)
            and ours.keys() == theirs.keys()
            and all(_is_same(tensor, theirs[key]) for key, tensor in ours.items())
        )
    return False


def has_tokenizer(name: str, tokenizer: Any, **hub_options: Any) -> bool:
    """Whether the tokenizer stored with `name` gives the same ids. Padding is ignored, as it is never used."""
    with suppress(OSError, ValueError):
        return _behaviour(AutoTokenizer.from_pretrained(name, **hub_options)) == _behaviour(tokenizer)
    return False


def _base_weights(model: Any, keep_vars: bool = False) -> dict[str, torch.Tensor]:
    weights = base_of(model).state_dict(keep_vars=keep_vars)
    if not isinstance(model, PeftModel):
        return weights
    return {_WRAPPERS.sub("", name): tensor for name, tensor in weights.items() if not _OF_AN_ADAPTER.search(name)}


def _comparable(model: Any) -> dict[str, torch.Tensor]:
    """A 4-bit weight carries its own scales, so their separate entries are left out."""
    return {name: tensor for name, tensor in _base_weights(model, keep_vars=True).items() if ".weight." not in name}


@torch.no_grad()
def _is_same(ours: Any, stored: Any) -> bool:
    """Whether the stored weight equals ours, once it is rounded as ours was."""
    state = getattr(ours, "quant_state", None)
    if state is None:
        return torch.equal(ours.cpu(), stored.to(ours.dtype))
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    if hasattr(stored, "quant_state"):
        stored = stored.to(ours.device)
        theirs = stored.data, stored.quant_state
    else:
        format_ = {"blocksize": state.blocksize, "compress_statistics": state.nested, "quant_type": state.quant_type}
        theirs = quantize_4bit(stored.to(ours.device, state.dtype), **format_)
    return torch.equal(dequantize_4bit(ours.data, state), dequantize_4bit(*theirs))


def _settings(model: Any) -> tuple[Any, ...]:
    def relevant(config: dict[str, Any]) -> dict[str, Any]:
        kept = config.keys() - _NO_EFFECT_ON_TRAINING
        return {key: relevant(config[key]) if isinstance(config[key], dict) else config[key] for key in kept}

    eos_ids = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    return relevant(model.config.to_dict()), set(eos_ids) if isinstance(eos_ids, list) else {eos_ids}


def _behaviour(tokenizer: Any) -> tuple[Any, ...]:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    rules = json.loads(backend.to_str()) | {"padding": None, "truncation": None} if backend else tokenizer.get_vocab()
    parsing = [getattr(tokenizer, name, None) for name in ("response_template", "response_schema")]
    return rules, tokenizer.chat_template, tokenizer.bos_token, tokenizer.eos_token, parsing
