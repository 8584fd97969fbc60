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
from transformers import AutoTokenizer, BitsAndBytesConfig, PreTrainedTokenizerBase
from transformers.utils import find_adapter_config_file, has_file
from trl.trainer.utils import create_model_from_path

from actors.errors import InputError
from actors.model.quantization import Quantization, four_bit_options
from pipeline.config.load import parse_section
from pipeline.config.trl_options import drop_loading_options
from pipeline.inputs.model_source import cannot_load
from pipeline.run_folder.copies import files_digest

log = logging.getLogger("grpo")

ADAPTER_WEIGHTS = "adapter_model.safetensors"

# What peft adds to the names of the base's weights, and how it names its own.
_WRAPPERS = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.)")
_OF_AN_ADAPTER = re.compile(r"\.(lora_|modules_to_save\.|trainable_tokens_)")
_NO_EFFECT_ON_TRAINING = {"dtype", "use_cache", "pad_token_id", "_name_or_path", "transformers_version"}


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


def _with_usable_dtype(options: dict[str, Any]) -> dict[str, Any]:
    if "dtype" not in options:
        return options
    dtype = str(options["dtype"]).removeprefix("torch.")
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
    base_of(model).save_pretrained(folder, state_dict=_base_weights(model))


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
    """Whether loading `name` gives this model, apart from its adapter and its precision."""
    base = base_of(model)
    with suppress(OSError, ValueError, RuntimeError):
        stored = type(base).from_pretrained(name, dtype="auto", local_files_only=True, **hub_options)
        ours, theirs = _base_weights(model), stored.state_dict()
        return (
            _settings(base) == _settings(stored)
            and ours.keys() == theirs.keys()
            and all(torch.equal(tensor.cpu(), theirs[key].to(tensor.dtype)) for key, tensor in ours.items())
        )
    return False


def has_tokenizer(name: str, tokenizer: Any, **hub_options: Any) -> bool:
    """Whether the tokenizer stored with `name` gives the same ids. Padding is ignored, as it is never used."""
    with suppress(OSError, ValueError):
        return _behaviour(AutoTokenizer.from_pretrained(name, **hub_options)) == _behaviour(tokenizer)
    return False


def _base_weights(model: Any) -> dict[str, torch.Tensor]:
    weights = base_of(model).state_dict()
    if not isinstance(model, PeftModel):
        return weights
    return {_WRAPPERS.sub("", name): tensor for name, tensor in weights.items() if not _OF_AN_ADAPTER.search(name)}


def _settings(model: Any) -> tuple[Any, ...]:
    config = {key: value for key, value in model.config.to_dict().items() if key not in _NO_EFFECT_ON_TRAINING}
    return config, getattr(getattr(model, "generation_config", None), "eos_token_id", None)


def _behaviour(tokenizer: Any) -> tuple[Any, ...]:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    rules = json.loads(backend.to_str()) | {"padding": None, "truncation": None} if backend else tokenizer.get_vocab()
    parsing = [getattr(tokenizer, name, None) for name in ("response_template", "response_schema")]
    return rules, tokenizer.chat_template, tokenizer.bos_token, tokenizer.eos_token, parsing
