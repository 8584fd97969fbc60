"""Finds the model's files and loads its tokenizer, without loading any weights."""

import json
from pathlib import Path
from typing import Any

from actors.errors import InputError, summary
from actors.model.loading import ModelSource, find_file
from pipeline.config.schema import Config
from pipeline.inputs.model_identity import Identity, commit_of


def find_source(config: Config, recorded: Identity | None = None) -> ModelSource:
    """Resolve `model`, which may be an adapter that names its base, and pin each Hub id to a commit."""
    from transformers.utils import find_adapter_config_file

    if Path(config.model).is_absolute() and not Path(config.model).is_dir():
        raise InputError(f"the folder {config.model} does not exist. A path in a config is relative to it.")
    init = config.trl.model_init_kwargs
    recorded = recorded or {}
    commit = commit_of(config.model, init.revision, recorded.get("adapter") or recorded.get("base"))
    try:
        file = find_adapter_config_file(config.model, revision=commit)
        adapter = json.loads(Path(file).read_text()) if file else {}
        base = adapter["base_model_name_or_path"] if file else config.model
    except Exception as error:
        raise cannot_load(config.model, error) from None
    # `revision` applies to what `model` names. A folder has no revisions, so there it can only mean the adapter's base.
    base_revision = adapter.get("revision") if commit else init.revision or adapter.get("revision")
    return ModelSource(
        base,
        file and config.model,
        commit_of(base, base_revision, recorded.get("base")) if file else commit,
        config.trl.trust_remote_code,
        init.attn_implementation,
        quantization=init.quantization_config,
        adapter_revision=commit if file else None,
    )


def load_tokenizer(source: ModelSource) -> Any:
    """Load the adapter's tokenizer if it has one, and otherwise the base model's."""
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
            adapter = ModelSource(source.adapter, revision=source.adapter_revision)
            tokenizer.chat_template = _separate_template(adapter) or tokenizer.chat_template
        tokenizer.chat_template = tokenizer.chat_template or _separate_template(source)
        return tokenizer
    except Exception as error:
        raise cannot_load(source.adapter or source.base, error) from None


def _separate_template(source: ModelSource) -> str | None:
    """Read a chat template that was saved without a tokenizer, or in the file that only a processor reads."""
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
