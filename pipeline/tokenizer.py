"""The policy's tokenizer, found without loading a model."""

import json
from pathlib import Path
from typing import Any

from actors.errors import InputError, summary
from actors.model import ModelSource
from pipeline.config import Config


def find_source(config: Config) -> ModelSource:
    """`model` may be an adapter, which names its base."""
    from transformers.utils import find_adapter_config_file

    if Path(config.model).is_absolute() and not Path(config.model).is_dir():
        raise InputError(f"the folder {config.model} does not exist. A path in a config is relative to it.")
    init = config.trl.model_init_kwargs
    try:
        file = find_adapter_config_file(config.model)
        adapter = json.loads(Path(file).read_text()) if file else {}
        base = adapter["base_model_name_or_path"] if file else config.model
    except Exception as error:
        raise cannot_load(config.model, error) from None
    revision = init.revision or adapter.get("revision")
    return ModelSource(
        base,
        file and config.model,
        revision,
        config.trl.trust_remote_code,
        init.attn_implementation,
        quantization=init.quantization_config,
    )


def load_tokenizer(source: ModelSource) -> Any:
    from transformers import AutoTokenizer

    has_its_own = source.adapter and Path(source.adapter, "tokenizer_config.json").exists()
    try:
        return AutoTokenizer.from_pretrained(source.adapter if has_its_own else source.base, **source.hub_options)
    except Exception as error:
        raise cannot_load(source.adapter or source.base, error) from None


def cannot_load(model: str, error: Exception) -> InputError:
    return InputError(
        f"cannot load {model} ({summary(error)}). Check the folder, or for a Hub id its spelling, the connection and "
        "HF_TOKEN."
    )
