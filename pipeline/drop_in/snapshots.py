"""Saves a model from the script's memory to a folder that the workers can load."""

import copy
import hashlib
import json
import os
import re
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel, get_peft_model_state_dict
from safetensors.torch import save_file
from transformers import AutoTokenizer

ADAPTER_WEIGHTS = "adapter_model.safetensors"

# What peft adds to the names of the base's weights, and how it names its own.
_WRAPPERS = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.)")
_OF_AN_ADAPTER = re.compile(r"\.(lora_|modules_to_save\.|trainable_tokens_)")
_NO_EFFECT_ON_TRAINING = {"dtype", "use_cache", "pad_token_id", "_name_or_path", "transformers_version"}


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
        digest = hashlib.sha256()
        for path in sorted(path for path in written.rglob("*") if path.is_file()):
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        folder = parent / digest.hexdigest()[:12]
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
