"""Applies `peft_config` to a model in the script's memory, which may already hold an earlier trainer's adapter."""

import copy
import dataclasses
import logging
import warnings
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import set_seed

from actors.errors import InputError, summary
from pipeline.drop_in.loading import lora_section
from pipeline.drop_in.snapshots import adapter_weights

log = logging.getLogger("grpo")

# The layers are compared by their weights' names, since peft rewrites `target_modules`.
_NOT_COMPARED = {"target_modules", "modules_to_save", "inference_mode", "lora_dropout", "task_type", "peft_version"}


def with_adapter(model: Any, peft_config: LoraConfig | None, seed: int) -> Any:
    """Returns the model to train. An existing adapter keeps training, unless `peft_config` describes another."""
    if isinstance(model, PeftModel):
        return model
    existing = _as_peft_model(model)
    if peft_config is None:
        return existing or model
    try:
        if existing and _describes(peft_config, existing):
            log.warning(
                "The model already holds an adapter that fits peft_config, so that adapter keeps training. For a blank "
                "adapter, load the model again."
            )
            return existing
        if existing:
            log.warning(
                "The model holds an adapter that differs from peft_config. It is removed, and training starts from "
                "a blank one. To build on the earlier one, pass the first trainer's model.merge_and_unload()."
            )
            model = existing.unload()
        set_seed(seed)
        return get_peft_model(model, peft_config)
    except ValueError as error:
        raise InputError(f"peft_config: {summary(error)} Try target_modules='all-linear'.") from None


def _as_peft_model(model: Any) -> Any:
    """Wraps a plain model that holds LoRA layers, as an earlier trainer or `from_pretrained` may leave it."""
    if not any(".lora_" in name for name in model.state_dict()):
        return None
    name, config = next(iter(model.peft_config.items()))
    weights = {key: tensor.clone() for key, tensor in model.state_dict().items() if ".lora_" in key}
    model._hf_peft_config_loaded = False  # Otherwise save_pretrained writes the adapter in place of the base.
    with warnings.catch_warnings(action="ignore"):
        wrapped = get_peft_model(model, dataclasses.replace(config, inference_mode=False), adapter_name=name)
    model.load_state_dict(weights, strict=False)
    return wrapped


def _describes(peft_config: LoraConfig, existing: Any) -> bool:
    """Whether `peft_config` would create an adapter with the same options on the same layers."""
    base = existing.get_base_model()
    with torch.device("meta"), warnings.catch_warnings(action="ignore"):
        blank = dataclasses.replace(copy.deepcopy(peft_config), init_lora_weights=True)
        asked = get_peft_model(type(base)(copy.deepcopy(base.config)), blank)
    ours, theirs = (
        {key: value for key, value in lora_section(config).items() if key not in _NOT_COMPARED}
        for config in (peft_config, existing.active_peft_config)
    )
    return ours == theirs and adapter_weights(asked).keys() == adapter_weights(existing).keys()
