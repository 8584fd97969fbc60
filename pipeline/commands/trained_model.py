"""Loading a run's weights as one plain transformers model."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from actors.errors import InputError
from actors.model.loading import ModelSource, load_adapter, load_base, quieten_libraries
from actors.model.merging import merged
from pipeline.commands.trained_run import TrainedRun
from pipeline.config.tokenizer import TokenizerConfig
from pipeline.inputs.model import inspect_source
from pipeline.inputs.model_source import Identity, cannot_load, find_source, set_templates, validate_same_weights
from pipeline.inputs.prompts import prompt_content


@dataclass(frozen=True)
class TrainedModel:
    """The merged model, with what is needed to prompt it as training did."""

    model: Any
    tokenizer: Any
    source: ModelSource
    context_length: int | None
    is_chat: bool
    preamble: list[dict[str, Any]]  # the messages before a question


def load_trained(run: TrainedRun) -> TrainedModel:
    """Load the model. An adapter is merged in float32, because half precision would round its small changes away."""
    quieten_libraries()
    recorded = run.saved.get("run", {}).get("model_identity") or {}
    # A run folder may be a stranger's, and an attention implementation can name code on the Hub.
    source = replace(_source(run, recorded), attn_implementation=None)
    try:
        found = inspect_source(source)
    except InputError as error:
        hint = " If the base model has moved, add model=FOLDER." if source.adapter else ""
        raise InputError(f"{error}{hint}") from None
    if source.adapter:
        fix = "Put the original base model back, or add model=FOLDER."
        validate_same_weights(recorded, {"base": found.identity["base"]}, source, fix)
    try:
        dtype = run.config.trl.model_init_kwargs.dtype or "float32"
        model = load_base(source, dtype if source.adapter else "auto")
        if source.adapter:
            model = load_adapter(model.float(), source.adapter)
    except Exception as error:
        raise cannot_load(source.base, error) from None
    model = merged(model.eval()) if source.adapter else model.eval()

    tokenizer = found.tokenizer
    set_templates(tokenizer, _overridden_templates(run))
    prompts = run.recorded_prompts()
    chats = [prompt for prompt in prompts if isinstance(prompt, list)]
    is_chat = bool(chats) if prompts else run.config.data.chat is not False and bool(tokenizer.chat_template)
    options = run.config.trl.generation_kwargs
    # The generation config is replaced, because the base model's top-k or repetition penalty took no part in training.
    # It has no stop strings, because `generate` would then refuse to run without a tokenizer.
    model.generation_config = GenerationConfig(
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=sorted({*found.stop_ids(is_chat), *options.eos_token_id, *options.stop_token_ids}),
        pad_token_id=tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id,
    )
    return TrainedModel(model, tokenizer, source, found.context_length, is_chat, _preamble(run, chats))


def _overridden_templates(run: TrainedRun) -> TokenizerConfig:
    """The saved tokenizer has the templates that training used, which may be TRL's versions of the config's."""
    saved, given = run.saved.get("tokenizer") or {}, run.config.plain()["tokenizer"]
    return run.config.tokenizer.model_copy(update={key: None for key in given if given[key] == saved.get(key)})


def _source(run: TrainedRun, recorded: Identity) -> ModelSource:
    config = run.config
    if not (run.weights / "adapter_config.json").is_file():
        return ModelSource(str(run.weights), trust_remote_code=config.trl.trust_remote_code)
    # If the run started from an adapter that is gone now, its own adapter names the same base model.
    is_gone = Path(config.model).is_absolute() and not Path(config.model).exists()
    if is_gone and config.model == run.saved["model"]:
        config = config.model_copy(update={"model": str(run.weights)})
    return replace(find_source(config, recorded), adapter=str(run.weights), adapter_revision=None)


def _preamble(run: TrainedRun, chats: list[list[dict[str, Any]]]) -> list[dict[str, Any]]:
    """Return the messages before a question: those of the config, or else those that all recorded prompts share."""
    content = prompt_content("?", "the question", run.config.data)
    if isinstance(content, list) and content[:-1]:
        return content[:-1]
    shared = []
    for messages in zip(*(chat[:-1] for chat in chats), strict=False):
        if len({json.dumps(message, sort_keys=True) for message in messages}) > 1:
            break
        shared.append(messages[0])
    return shared[:-1] if shared and shared[-1]["role"] == "user" else shared
