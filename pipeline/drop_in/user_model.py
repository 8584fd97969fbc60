"""The script's model and its adapter, which a run starts from and which receive the trained weights."""

import copy
import dataclasses
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model, set_peft_model_state_dict
from safetensors.torch import load_file
from transformers import AutoConfig, PreTrainedModel, set_seed

from actors.errors import InputError, summary
from actors.model.freezing import frozen_patterns, weights_by_name
from actors.model.loading import ModelSource, load_skeleton
from actors.runtime.storage import StoragePath
from pipeline.drop_in import model_io
from pipeline.drop_in.local_copies import STARTING_MODELS, downloaded
from pipeline.drop_in.model_io import ADAPTER_WEIGHTS, adapter_weights, base_of, location, lora_section, snapshot

log = logging.getLogger("grpo")

_HUB_OPTIONS = ("revision", "trust_remote_code")
# The layers are compared by their weights' names, since peft rewrites `target_modules`.
_NOT_COMPARED = {"target_modules", "modules_to_save", "inference_mode", "lora_dropout", "task_type", "peft_version"}


class UserModel:
    """Holds a model object, or a model's name that is loaded in this process only when the script needs it."""

    def __init__(self, model: Any, args: Any, peft_config: Any, quantization_config: Any) -> None:
        model = os.fspath(model) if isinstance(model, os.PathLike) else model
        _validate_model(model, peft_config)
        self._peft_config = peft_config
        self._seed = args.seed
        self.loaded: Any = None
        if isinstance(model, str):
            self.name, self._options = location(model), model_io.options_for_name(args, quantization_config)
        else:
            if args.model_init_kwargs or quantization_config:
                log.warning("model_init_kwargs and quantization_config are not used: the model is already loaded.")
            self.name, self._options = location(base_of(model).name_or_path), model_io.options_of_model(model)
            self.loaded = self._adapted(model)
        self.hub_options = {key: value for key, value in self._options.items() if key in _HUB_OPTIONS}
        if peft_config and self.loaded is None:
            self._peft_config = _fitted_to(self.name, peft_config, self.hub_options)

    def get(self) -> Any:
        if self.loaded is None:
            self.loaded = self._adapted(model_io.load_model(self.name, self._options))
        return self.loaded

    def sections(self) -> dict[str, Any]:
        """Returns the config keys for the model that `name` refers to."""
        lora = lora_section(self._peft_config) if self._peft_config and self.loaded is None else None
        keys = {"model": self.name or "unnamed", "lora": lora, "model_init_kwargs": dict(self._options)}
        return keys | {"freeze": [] if self.loaded is None else frozen_patterns(self.loaded)}

    def is_stored(self, tokenizer: Any, output_dir: Path) -> bool:
        """Whether workers can simply load `name`."""
        if self.loaded is not None or _is_inside(self.name, output_dir):
            return False
        return model_io.has_tokenizer(self.name, tokenizer, **self.hub_options)

    def for_workers(self, tokenizer: Any, output_dir: Path, scratch: Path | None = None) -> dict[str, Any]:
        """Returns the config keys for the model as it is in memory, and saves whatever workers cannot load by name.

        If `scratch` is given, the copy goes there. An adapter's base always goes to `output_dir`, since it must last.
        """
        if self.is_stored(tokenizer, output_dir):
            return self.sections()
        model, lasting = self.get(), output_dir / STARTING_MODELS
        source, write_base = self._origin(output_dir), partial(model_io.write_base, model)
        if isinstance(model, PeftModel):
            base = source or snapshot(lasting, write_base, tokenizer.save_pretrained)
            if not source:
                message = "The base model cannot be loaded by name as it is now. The adapter needs its copy in %s."
                log.warning(message, base)
            model.active_peft_config.base_model_name_or_path = base
            source = snapshot(scratch or lasting, partial(model_io.write_adapter, model), tokenizer.save_pretrained)
        elif not source or not model_io.has_tokenizer(source, tokenizer, **self.hub_options):
            source = snapshot(scratch or lasting, write_base, tokenizer.save_pretrained)
        return self.sections() | {"model": source}

    @torch.no_grad()
    def load_checkpoint(self, checkpoint: StoragePath) -> None:
        """Loads a checkpoint into the script's model object. It uses float32, or small updates would round away."""
        model = self.get().eval()
        with downloaded(checkpoint) as folder:
            try:
                _load_weights(model, folder)
            except (OSError, ValueError, RuntimeError) as error:
                raise InputError(
                    f"{checkpoint} does not fit this model ({summary(error)}). Give the model and peft_config that "
                    "trained it."
                ) from None

    def name_base_as(self, starting_model: str) -> None:
        """Makes the adapter name the base that a resumed run started from, which may be a copy of a modified model."""
        if isinstance(self.loaded, PeftModel) and os.path.isdir(starting_model):
            self.loaded.active_peft_config.base_model_name_or_path = model_io.base_name(starting_model)

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        model = self.get()
        if isinstance(model, PeftModel):
            model_io.write_adapter(model, folder)
        else:
            model.save_pretrained(folder)

    @contextmanager
    def offloaded_to_cpu(self) -> Iterator[None]:
        """Frees the GPU for the workers. A model that is spread over several devices has to stay."""
        devices = set() if self.loaded is None else {parameter.device for parameter in self.loaded.parameters()}
        home = devices.pop() if len(devices) == 1 else None
        if home is None or home.type != "cuda":
            yield
            return
        self.loaded.to("cpu")
        torch.cuda.empty_cache()
        try:
            yield
        finally:
            self.loaded.to(home)

    def _adapted(self, model: Any) -> Any:
        model = with_adapter(model, self._peft_config, self._seed)
        if isinstance(model, PeftModel):
            _drop_absent_targets(model.active_peft_config, model)
            _warn_of_trainable_base(model)
        return model

    def _origin(self, output_dir: Path) -> str | None:
        """Returns the name that the base model was loaded from, if that still gives the same model."""
        name = location(base_of(self.loaded).name_or_path)
        lasts = name and not _is_inside(name, output_dir)
        return name if lasts and model_io.is_unchanged(self.loaded, name, **self.hub_options) else None


def _load_weights(model: Any, folder: Path) -> None:
    if isinstance(model, PeftModel):
        weights = load_file(folder / ADAPTER_WEIGHTS)
        if weights.keys() != adapter_weights(model).keys():
            raise ValueError("its adapter is on other layers")
        _upcast_trained_weights(model)
        set_peft_model_state_dict(model, weights, adapter_name=model.active_adapter)
    elif (folder / ADAPTER_WEIGHTS).exists():
        raise ValueError("it holds an adapter")
    else:
        trained = type(model).from_pretrained(folder, dtype=torch.float32)
        model.float().load_state_dict(trained.state_dict())


def _upcast_trained_weights(model: Any) -> None:
    """Casts LoRA's layers to float32. They cast their input, but any other trained layer needs the whole model cast."""
    only_lora = all(".lora_" in name for name in adapter_weights(model))
    for name, parameter in model.named_parameters():
        is_packed = hasattr(parameter, "quant_state")
        if (".lora_" in name or not only_lora) and parameter.is_floating_point() and not is_packed:
            parameter.data = parameter.data.float()


def _is_inside(name: str, output_dir: Path) -> bool:
    """Whether the model is in `output_dir`, where the next run may move or overwrite it."""
    return Path(name).is_relative_to(output_dir) and not Path(name).is_relative_to(output_dir / STARTING_MODELS)


def with_adapter(model: Any, peft_config: LoraConfig | None, seed: int) -> Any:
    """Returns the model to train. An existing adapter keeps training, unless `peft_config` describes another."""
    if isinstance(model, PeftModel):
        return model
    existing = as_peft_model(model)
    if peft_config is None:
        return existing or model
    try:
        if existing and describes(peft_config, existing):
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


def as_peft_model(model: Any) -> Any:
    """Returns None without an adapter. A plain model may hold one, as a trainer or `from_pretrained` leaves it."""
    if isinstance(model, PeftModel):
        return model
    if not any(".lora_" in name for name in model.state_dict()):
        return None
    name, config = next(iter(model.peft_config.items()))
    weights = {key: tensor.clone() for key, tensor in model.state_dict().items() if ".lora_" in key}
    model._hf_peft_config_loaded = False  # Otherwise save_pretrained writes the adapter in place of the base.
    with warnings.catch_warnings(action="ignore"):
        wrapped = get_peft_model(model, dataclasses.replace(config, inference_mode=False), adapter_name=name)
    model.load_state_dict(weights, strict=False)
    return wrapped


def describes(peft_config: LoraConfig, existing: Any) -> bool:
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


def _fitted_to(name: str, peft_config: LoraConfig, hub_options: dict[str, Any]) -> LoraConfig:
    """Returns a copy with only the targets that the named model has. The run's checks report any other problem."""
    fitted = copy.deepcopy(peft_config)
    with suppress(OSError, ValueError), warnings.catch_warnings(action="ignore"):
        skeleton = load_skeleton(ModelSource(model_io.base_name(name), **hub_options))
        with torch.device("meta"):
            adapted = get_peft_model(skeleton, dataclasses.replace(copy.deepcopy(fitted), init_lora_weights=True))
        _drop_absent_targets(fitted, adapted)
    return fitted


def _drop_absent_targets(config: LoraConfig, adapted: Any) -> None:
    """Scripts use one list of targets for many architectures, and peft passes over those that a model lacks."""
    targets = adapted.active_peft_config.target_modules  # peft has taken out those that became experts' weights
    names = [f".{name}" for name, _ in adapted.named_modules()]
    listed = () if isinstance(targets, str) or not config.target_modules else targets or ()
    if absent := {target for target in listed if not any(name.endswith(f".{target}") for name in names)}:
        log.warning("target_modules: the model has no %s, so only the others train.", ", ".join(sorted(absent)))
        config.target_modules = set(config.target_modules) - absent


def _validate_model(model: Any, peft_config: Any) -> None:
    if not isinstance(model, str) and _is_unsloth(model):
        raise InputError(
            "this model is patched by Unsloth, and its patches cannot follow it to Ray's workers. Remove every import "
            "of unsloth, and import FastLanguageModel from pipeline, which loads the model for QLoRA as well."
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


def _warn_of_trainable_base(model: Any) -> None:
    of_adapter = set(weights_by_name(model).values())
    if names := [name for name, each in model.named_parameters() if each.requires_grad and each not in of_adapter]:
        log.warning("%s requires a gradient, but only the adapter trains. Merge that to train other weights.", names[0])


def _is_unsloth(model: Any) -> bool:
    for part in model.modules() if hasattr(model, "modules") else [model]:
        names = [type(part).__module__, type(part).__name__, *getattr(part, "__dict__", ())]
        names.append(str(getattr(getattr(part, "forward", None), "__module__", "")))
        methods = [getattr(part, name) for name in ("fast_generate", "save_pretrained_merged") if name in names]
        is_foreign = any(not getattr(method, "__module__", "").startswith("pipeline.") for method in methods)
        if is_foreign or any("unsloth" in name.lower() for name in names):
            return True
    if not hasattr(getattr(model, "config", None), "unsloth_version"):
        return False
    with suppress(OSError, ValueError):  # Unsloth's uploads carry this mark too, but are ordinary models.
        return not hasattr(AutoConfig.from_pretrained(model.config.name_or_path), "unsloth_version")
    return True
