"""Rejects what a TRL script can ask for but the pipeline cannot do."""

from contextlib import suppress
from typing import Any

import trl
from peft import LoraConfig, PeftModel
from transformers import AutoConfig, PreTrainedModel

from actors.errors import InputError

_SINGLE_TURN = "training here is single-turn. Remove it, or use TRL's own trainer"
_ARGUMENTS = {
    "optimizers": "the learners build their own. Choose one with optim and lr_scheduler_type",
    **dict.fromkeys(("tools", "environment_factory"), _SINGLE_TURN),
    "rollout_func": "the pipeline's generators do the sampling. Remove it, or use TRL's own trainer",
}


def validate_arguments(**given: Any) -> None:
    for name, value in given.items():
        if any(value) if isinstance(value, tuple) else value:
            raise InputError(f"{name} is not supported: {_ARGUMENTS[name]}.")


def validate_overrides(subclass: type, trainer: type) -> None:
    """Rejects a subclass that overrides one of TRL's methods which this trainer would never call."""
    for parent in subclass.__mro__[: subclass.__mro__.index(trainer)]:
        for name, value in vars(parent).items():
            if callable(value) and hasattr(trl.GRPOTrainer, name) and not hasattr(trainer, name):
                raise InputError(
                    f"{parent.__name__}.{name} would never be called: sampling and the loss run in Ray's workers. "
                    "Remove it, or use TRL's own trainer."
                )


def validate_model(model: Any, peft_config: Any) -> None:
    if not isinstance(model, str) and _is_unsloth(model):
        raise InputError(
            "this model is patched by Unsloth, and its patches cannot follow it to Ray's workers. For the same saving "
            "of memory use QLoRA: remove the unsloth import, and give GRPOTrainer the model's name with "
            "quantization_config=BitsAndBytesConfig(load_in_4bit=True) and peft_config=LoraConfig(...)."
        )
    if not isinstance(model, str | PreTrainedModel | PeftModel):
        raise InputError(f"model should be a name, a transformers model or a PeftModel, not a {type(model).__name__}.")
    if isinstance(model, PeftModel):
        if peft_config is not None:
            raise InputError(
                "model is a PeftModel, and peft_config asks for another adapter. Remove peft_config to train the "
                "adapter that it has, or pass model.merge_and_unload()."
            )
        if len(model.active_adapters) > 1:
            raise InputError("model has several active adapters. Choose one with set_adapter, and merge the others.")
        peft_config = model.active_peft_config
    if peft_config is not None and type(peft_config) is not LoraConfig:
        raise InputError(f"a {type(peft_config).__name__} is not supported as peft_config. Use a peft.LoraConfig.")


def validate_trainable_weights(model: Any) -> None:
    """Rejects a partly frozen model. A fully frozen one is fine, because `merge_and_unload` leaves it so."""
    frozen = [name for name, parameter in model.named_parameters() if not parameter.requires_grad]
    if 0 < len(frozen) < len(list(model.parameters())):
        raise InputError(
            f"{frozen[0]} is frozen, but without an adapter every weight trains. Call model.requires_grad_(True), or "
            "give a peft_config with target_modules."
        )


def _is_unsloth(model: Any) -> bool:
    for part in model.modules() if hasattr(model, "modules") else [model]:
        names = [type(part).__module__, type(part).__name__, *getattr(part, "__dict__", ())]
        names.append(str(getattr(getattr(part, "forward", None), "__module__", "")))
        if any("unsloth" in name.lower() or name in ("fast_generate", "save_pretrained_merged") for name in names):
            return True
    if not hasattr(getattr(model, "config", None), "unsloth_version"):
        return False
    with suppress(OSError, ValueError):  # Unsloth's uploads carry this mark too, but are ordinary models.
        return not hasattr(AutoConfig.from_pretrained(model.config.name_or_path), "unsloth_version")
    return True
