"""The policy's tokenizer, found without loading a model."""

import json
from pathlib import Path
from typing import Any

from actors.errors import InputError, summary
from actors.model.loading import ModelSource, find_file
from pipeline.config.schema import Config
from pipeline.inputs.model_identity import Identity, commit_of


def find_source(config: Config, recorded: Identity | None = None) -> ModelSource:
    """`model` may be an adapter, which names its base. What comes from the Hub is pinned, as `recorded` if it is."""
    from transformers.utils import find_adapter_config_file

    if Path(config.model).is_absolute() and not Path(config.model).is_dir():
        raise InputError(f"the folder {config.model} does not exist. A path in a config is relative to it.")
    init, recorded = config.trl.model_init_kwargs, recorded or {}
    commit = commit_of(config.model, init.revision, recorded.get("adapter") or recorded.get("base"))
    try:
        file = find_adapter_config_file(config.model, revision=commit)
        adapter = json.loads(Path(file).read_text()) if file else {}
        base = adapter["base_model_name_or_path"] if file else config.model
    except Exception as error:
        raise cannot_load(config.model, error) from None
    # `revision` belongs to what `model` names. A folder has none, so there it can only mean the adapter's base.
    of_base = adapter.get("revision") if commit else init.revision or adapter.get("revision")
    return ModelSource(
        base,
        file and config.model,
        commit_of(base, of_base, recorded.get("base")) if file else commit,
        config.trl.trust_remote_code,
        init.attn_implementation,
        quantization=init.quantization_config,
        adapter_revision=commit if file else None,
    )


def load_tokenizer(source: ModelSource) -> Any:
    from transformers import AutoTokenizer
    from transformers.utils import cached_file

    try:
        name, options = source.base, source.hub_options
        if source.adapter and cached_file(
            source.adapter,
            "tokenizer_config.json",
            revision=source.adapter_revision,
            _raise_exceptions_for_missing_entries=False,
        ):
            name, options = source.adapter, options | {"revision": source.adapter_revision}
        tokenizer = AutoTokenizer.from_pretrained(name, **options)
        if source.adapter and name == source.base:
            alone = ModelSource(source.adapter, revision=source.adapter_revision)
            tokenizer.chat_template = _lone_template(alone) or tokenizer.chat_template
        tokenizer.chat_template = tokenizer.chat_template or _lone_template(source)
        return tokenizer
    except Exception as error:
        raise cannot_load(source.adapter or source.base, error) from None


def _lone_template(source: ModelSource) -> str | None:
    """A template that is not beside the tokenizer, or that only a processor reads."""
    if file := find_file(source, "chat_template.jinja"):
        return file.read_text(encoding="utf-8")
    file = find_file(source, "chat_template.json")
    return json.loads(file.read_bytes())["chat_template"] if file else None


def cannot_load(model: str, error: Exception) -> InputError:
    if "trust_remote_code=True" in str(error):
        return InputError(
            f"{model} needs its own Python code to be run. If you trust it, add trl.trust_remote_code=true to the "
            "command."
        )
    return InputError(
        f"cannot load {model} ({summary(error)}). Check the folder, or for a Hub id its spelling, the connection and "
        "HF_TOKEN."
    )
