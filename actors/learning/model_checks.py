"""Finding out before a run that a model's files cannot be trained. The base model's weights are not read."""

import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import get_safetensors_metadata
from huggingface_hub.errors import NotASafetensorsRepoError
from transformers.quantizers import AutoHfQuantizer

from actors.errors import InputError, summary
from actors.model.adapter import base_tensors, load_adapter, load_embeddings
from actors.model.loading import (
    DEQUANTIZED,
    ModelSource,
    find_file,
    load_skeleton,
    quantization_of,
    saved_quantization,
    weight_mismatch,
)
from actors.model.weight_files import Shapes, shapes, weight_files


def checked_skeleton(source: ModelSource, trains_every_weight: bool) -> Any:
    """The base model's modules with no weights, once it is known that its files fill them."""
    try:
        model = load_skeleton(source)
    except Exception as error:
        raise InputError(f"model: {source.base} cannot be built ({summary(error)}).") from None
    if model.config.is_encoder_decoder or not model.can_generate():
        raise InputError(f"model: a {type(model).__name__} is not a causal language model. Choose one that is.")
    if quantization_of(model.config):
        _check_saved_quantization(source, model.config, trains_every_weight)
    elif problem := _mismatch_of_files(source, model):
        raise InputError(
            f"model: the weights of {source.base} do not fit the {type(model).__name__} that its config.json "
            f"describes: {problem}. Correct that file. If it is right, load the model with transformers, save it to a "
            "new folder, and give that."
        )
    if source.adapter:
        _check_saved_adapter(source, source.adapter)
    return model


def _check_saved_quantization(source: ModelSource, config: Any, trains_every_weight: bool) -> None:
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
    try:
        quantizer = AutoHfQuantizer.from_config(options, pre_quantized=True)
        quantizer.validate_environment(device_map=None, weights_only=True)
    except Exception as error:
        raise InputError(f"model: {saved_as} ({summary(error)}). Give the unquantised model.") from None
    if not quantizer.is_trainable:
        raise InputError(f"model: {saved_as}, which transformers cannot train through. Give the unquantised model.")


def _mismatch_of_files(source: ModelSource, model: Any) -> str | None:
    stored = _stored_shapes(source)
    return weight_mismatch(model, stored) if stored else None


def _stored_shapes(source: ModelSource) -> Shapes | None:
    """None if they cannot be known without a download. Loading the model compares them again."""
    config = find_file(ModelSource(source.base, revision=source.revision), "config.json")
    if config and (files := weight_files(config.parent)) and all(map(Path.exists, files)):
        return shapes(files)
    with suppress(OSError, NotASafetensorsRepoError):
        headers = get_safetensors_metadata(source.base, revision=source.revision).files_metadata.values()
        return {name: tuple(tensor.shape) for header in headers for name, tensor in header.tensors.items()}
    return None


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
