"""Finds the files that a model's name stands for: loads its tokenizer, and identifies its weights."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from actors.errors import InputError, suggest, summary
from actors.model.loading import ModelSource, find_file
from actors.model.weight_files import ADAPTER_FILES, MODEL_FILES, fingerprint, weight_files
from pipeline.config.schema import Config
from pipeline.config.tokenizer import TokenizerConfig

log = logging.getLogger("grpo")

# It has "base", and "adapter" if training starts from an adapter. A value is "ORG/NAME@COMMIT" or "weights:DIGEST".
Identity = Mapping[str, str]

_FOLDER_PREFIX = "weights:"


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


def set_templates(tokenizer: Any, section: TokenizerConfig) -> None:
    """Apply the config's `tokenizer` section. Checkpoints and exports then have these templates too."""
    tokenizer.chat_template = section.chat_template or tokenizer.chat_template
    parser = section.response_template
    if isinstance(parser, str):
        from trl import chat_template_utils

        known = {
            k.removesuffix("_template"): v for k, v in vars(chat_template_utils).items() if k.endswith("_template")
        }
        known = {name: value for name, value in known.items() if isinstance(value, dict)}
        if parser not in known:
            raise InputError(f"tokenizer.response_template: TRL has none named {parser!r}. {suggest(parser, known)}")
        parser = known[parser]
    if parser is not None:
        try:
            tokenizer.get_response_parser(parser, prefix="")
        except Exception as error:
            raise InputError(f"tokenizer.response_template is not valid ({summary(error)}). Correct it.") from None
        tokenizer.response_template = parser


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


def commit_of(name: str, revision: str | None, recorded: str | None = None) -> str | None:
    """Return the commit that every actor loads, even if the branch moves meanwhile. A folder has no commit."""
    from transformers.utils.hub import resolve_revision

    if Path(name).is_dir():
        return None
    if recorded and recorded.startswith(f"{name}@"):
        return recorded.removeprefix(f"{name}@")
    # If the Hub does not know the name, loading the model's config fails next and says why.
    return getattr(resolve_revision(name, revision), "resolved", revision)


def identify(source: ModelSource) -> Identity:
    identity = {"base": _identify(source.base, source.revision, MODEL_FILES)}
    if source.adapter:
        identity["adapter"] = _identify(source.adapter, source.adapter_revision, ADAPTER_FILES)
    return identity


def validate_same_weights(recorded: Identity, found: Identity, source: ModelSource, fix: str) -> None:
    """Refuse weights other than the recorded ones. `fix` is the sentence that ends the error message."""
    for part, name in (("base", source.base), ("adapter", source.adapter)):
        before, now = recorded.get(part), found.get(part)
        if not before or not now or before == now:
            continue
        what = "base model" if part == "base" else "adapter"
        if before.startswith(_FOLDER_PREFIX) != now.startswith(_FOLDER_PREFIX):
            message = "The run started from the %s %s. A folder and a Hub commit cannot be compared, so %s is trusted."
            log.warning(message, what, before, name)
        elif before.rpartition("@")[2] != now.rpartition("@")[2]:  # A renamed repository keeps its commits.
            raise InputError(
                f"{name} does not hold the {what} that this run started from: that was {before}, and this is {now}. "
                f"{fix}"
            )


def _identify(name: str, commit: str | None, file_names: tuple[str, ...]) -> str:
    if not Path(name).is_dir():
        return f"{name}@{commit or 'main'}"
    try:
        files = weight_files(Path(name), file_names)
        digest = fingerprint(files)
    except (OSError, ValueError, KeyError) as error:
        problem = f"the weights in {name} are damaged ({summary(error)})"
        raise InputError(f"{problem}. Copy or download them again.") from None
    if not files:
        raise InputError(f"{name} holds no weights. Give the folder that save_pretrained wrote.")
    return f"{_FOLDER_PREFIX}{digest}"
