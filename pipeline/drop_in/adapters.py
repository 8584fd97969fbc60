"""What `peft_config` does to a model in the script's memory, which may hold an earlier trainer's adapter already."""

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
    """An adapter that the model holds goes on training, unless `peft_config` describes another."""
    if isinstance(model, PeftModel):
        return model
    held = _as_peft_model(model)
    if peft_config is None:
        return held or model
    try:
        if held and _describes(peft_config, held):
            log.warning(
                "The model already holds an adapter that fits peft_config, so that one goes on training. For a blank "
                "adapter, load the model anew."
            )
            return held
        if held:
            log.warning(
                "The model holds another adapter than peft_config describes. It is taken off, and training starts from "
                "a blank one. To build on the earlier one, pass the first trainer's model.merge_and_unload()."
            )
            model = held.unload()
        set_seed(seed)
        return get_peft_model(model, peft_config)
    except ValueError as error:
        raise InputError(f"peft_config: {summary(error)} Try target_modules='all-linear'.") from None


def _as_peft_model(model: Any) -> Any:
    """A model may hold an adapter's layers without being a PeftModel: an earlier trainer's, or from_pretrained's."""
    if not any(".lora_" in name for name in model.state_dict()):
        return None
    name, config = next(iter(model.peft_config.items()))
    weights = {key: tensor.clone() for key, tensor in model.state_dict().items() if ".lora_" in key}
    model._hf_peft_config_loaded = False  # or save_pretrained would write the adapter in place of the base
    with warnings.catch_warnings(action="ignore"):
        wrapped = get_peft_model(model, dataclasses.replace(config, inference_mode=False), adapter_name=name)
    model.load_state_dict(weights, strict=False)
    return wrapped


def _describes(peft_config: LoraConfig, held: Any) -> bool:
    base = held.get_base_model()
    with torch.device("meta"), warnings.catch_warnings(action="ignore"):
        blank = dataclasses.replace(copy.deepcopy(peft_config), init_lora_weights=True)
        asked = get_peft_model(type(base)(copy.deepcopy(base.config)), blank)
    ours, theirs = (
        {key: value for key, value in lora_section(config).items() if key not in _NOT_COMPARED}
        for config in (peft_config, held.active_peft_config)
    )
    return ours == theirs and adapter_weights(asked).keys() == adapter_weights(held).keys()
