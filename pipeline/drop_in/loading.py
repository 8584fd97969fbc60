"""Loads a model in the script's process, and describes it in the config so that the workers load the same."""

import dataclasses
import logging
from collections.abc import Mapping
from enum import Enum
from typing import Any

import torch
from peft import LoraConfig, PeftConfig, PeftModel
from transformers import AutoTokenizer, BitsAndBytesConfig, PreTrainedTokenizerBase
from transformers.utils import find_adapter_config_file, has_file
from trl.trainer.utils import create_model_from_path

from actors.errors import InputError
from actors.model.quantization import Quantization, four_bit_options
from pipeline.config.load import parse_section
from pipeline.drop_in.snapshots import base_of, location
from pipeline.inputs.model_source import cannot_load

log = logging.getLogger("grpo")

_NOT_NEEDED = ("device_map", "use_cache", "low_cpu_mem_usage", "max_memory")


def options_for_name(args: Any, quantization_config: Any) -> dict[str, Any]:
    """Returns `model_init_kwargs` in a form that both `from_pretrained` and the config accept."""
    options = {key: value for key, value in (args.model_init_kwargs or {}).items() if value is not None}
    for key in _NOT_NEEDED:
        if options.pop(key, None) is not None:
            log.warning("model_init_kwargs: %s is not needed, because the hardware plan places the model.", key)
    if "torch_dtype" in options:
        options.setdefault("dtype", options.pop("torch_dtype"))
    if quantization_config is not None:
        if "quantization_config" in options:
            raise InputError("quantization_config is given to the trainer and in model_init_kwargs. Remove one.")
        options["quantization_config"] = quantization_config
    if "quantization_config" in options:
        options["quantization_config"] = _four_bits(options["quantization_config"])
    return _with_usable_dtype({"trust_remote_code": args.trust_remote_code} | options)


def options_of_model(model: Any) -> dict[str, Any]:
    """Returns the `model_init_kwargs` that would load this model again."""
    base = base_of(model)
    options = {
        "dtype": base.dtype,
        "attn_implementation": base.config._attn_implementation,
        "trust_remote_code": type(base).__module__.startswith("transformers_modules"),
    }
    if getattr(base, "is_quantized", False):
        options["quantization_config"] = _four_bits(base.config.quantization_config)
    return _with_usable_dtype(options)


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
    options = {"dtype": "float32", **options}
    if "quantization_config" in options:
        options["quantization_config"] = BitsAndBytesConfig(**options["quantization_config"])
    try:
        base = base_name(name)
        model = create_model_from_path(base, **options)
        return model if base == name else PeftModel.from_pretrained(model, name, is_trainable=True)
    except (OSError, ValueError) as error:
        raise cannot_load(name, error) from None


def base_name(name: str) -> str:
    """Returns the base model's name if `name` is an adapter, and otherwise `name` itself."""
    is_adapter = find_adapter_config_file(name)
    return location(PeftConfig.from_pretrained(name).base_model_name_or_path) if is_adapter else name


def tokenizer_for(name: str, given: Any, hub_options: Mapping[str, Any]) -> Any:
    if given is None:
        if not name:
            raise InputError("this model comes from no folder that could hold its tokenizer. Give processing_class.")
        try:
            given = _stored_tokenizer(name, hub_options)
        except (OSError, ValueError) as error:
            raise InputError(f"{cannot_load(name, error)} If it has no tokenizer, give processing_class.") from None
    tokenizer = getattr(given, "tokenizer", given)  # A processor holds its tokenizer.
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise InputError(f"processing_class should be a tokenizer, not a {type(given).__name__}.")
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def _stored_tokenizer(name: str, hub_options: Mapping[str, Any]) -> Any:
    base = base_name(name)
    folder = name if base == name or has_file(name, "tokenizer_config.json") else base
    return AutoTokenizer.from_pretrained(folder, padding_side="left", **hub_options)


def _with_usable_dtype(options: dict[str, Any]) -> dict[str, Any]:
    dtype = str(options.get("dtype", "float32")).removeprefix("torch.")
    if dtype != "float32" and not torch.cuda.is_available():
        log.warning("There is no GPU, so the model trains in float32 and not in the dtype %s.", dtype)
        dtype = "float32"
    return options | {"dtype": dtype}


def _four_bits(config: Any) -> dict[str, Any]:
    try:
        options = four_bit_options(config)
    except ValueError as error:
        raise InputError(f"quantization_config: {error}.") from None
    return parse_section(Quantization, options, "quantization_config").model_dump()
