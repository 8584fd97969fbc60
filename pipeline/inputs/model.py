"""Inspects the model without loading its weights, and checks the run against its limits."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from peft import LoraConfig, PeftConfig
from trl.chat_template_utils import get_chat_template_end_of_turn_token_id

from actors.errors import InputError, errors_under
from actors.learning.checks import checked_lora_config
from actors.model.loading import (
    DEQUANTIZED,
    ModelSource,
    base_tensors,
    find_file,
    load_config,
    quantization_of,
    saved_quantization,
)
from actors.model.quantization import Quantization
from pipeline.config.schema import Config
from pipeline.inputs.model_source import Identity, cannot_load, find_source, identify, load_tokenizer, set_templates
from pipeline.inputs.prompt_sets import Prompts
from pipeline.inputs.toolset import Toolset, inspect_tools

log = logging.getLogger("grpo")


@dataclass(frozen=True)
class StartingModel:
    """What is known about the model that training starts from."""

    source: ModelSource
    adapter: LoraConfig | None  # the adapter that will train, new or existing
    tokenizer: Any
    context_length: int | None
    eos_ids: tuple[int, ...]
    identity: Identity
    embedding_rows: int | None
    rope_switch: int | None  # the length past which LongRoPE switches to its long scale
    toolset: Toolset | None = None  # None in a run without tools or an environment

    @property
    def lora_rank(self) -> int | None:
        return max([self.adapter.r, *(self.adapter.rank_pattern or {}).values()]) if self.adapter else None

    def stop_ids(self, chat: bool) -> tuple[int, ...]:
        """Return the ids that end a completion. As in TRL, a chat also ends on the token that closes a turn."""
        end_of_turn = get_chat_template_end_of_turn_token_id(self.tokenizer) if chat else None
        return tuple(sorted({*self.eos_ids, *([] if end_of_turn is None else [end_of_turn])}))


def inspect_model(config: Config, recorded: Identity | None = None, has_weights: bool = True) -> StartingModel:
    """Inspect the config's model. The Hub commits in `recorded` are used in place of the newest ones."""
    adapter = checked_lora_config(config.lora) if config.lora else None
    with errors_under("model"):
        model = inspect_source(find_source(config, recorded), has_weights)
    if model.adapter:
        _validate_continued_adapter(config, model.adapter)
    set_templates(model.tokenizer, config.tokenizer)
    model = replace(model, toolset=inspect_tools(config, model.tokenizer))
    return replace(model, source=_with_saved_quantization(model.source), adapter=model.adapter or adapter)


def inspect_source(source: ModelSource, has_weights: bool = True) -> StartingModel:
    name = source.adapter or source.base
    adapter = None
    try:
        if source.adapter:
            adapter = PeftConfig.from_pretrained(source.adapter, revision=source.adapter_revision)
        config = load_config(source)
        embeddings = base_tensors(source) if has_weights else {}
        text_config = config.get_text_config()
        listed_eos_ids = _listed_eos_ids(source, text_config)
    except Exception as error:
        raise cannot_load(name, error) from None
    tokenizer = load_tokenizer(source)
    identity = identify(source) if has_weights else {}
    if tokenizer.eos_token_id is None:
        raise InputError(f"{name} has no tokenizer with an end-of-text token. Save one beside it.")
    is_converted = bool(embeddings) or quantization_of(config).get("quant_method") in DEQUANTIZED
    return StartingModel(
        replace(source, is_converted=is_converted),
        adapter,
        tokenizer,
        getattr(text_config, "max_position_embeddings", None),
        (tokenizer.eos_token_id, *listed_eos_ids),
        identity,
        max(map(len, embeddings.values()), default=getattr(text_config, "vocab_size", None)),
        _rope_switch(text_config),
    )


def validate_token_ids(model: StartingModel, prompt_sets: Sequence[Prompts]) -> None:
    """Refuse tokens that have no embedding. Some published tokenizers have them, which is harmless if none is used."""
    rows, tokenizer = model.embedding_rows, model.tokenizer
    if rows is None or max(tokenizer.get_vocab().values()) < rows:
        return
    fix = "Call resize_token_embeddings(len(tokenizer)) on the model and save it, or use its own tokenizer."
    for prompt in (prompt for prompts in prompt_sets for prompt in prompts):
        token = max(prompt.ids)
        if token >= rows:
            raise InputError(
                f"model: its embeddings have {rows} rows, but {prompt.where} has the token "
                f"{tokenizer.convert_ids_to_tokens(token)!r}, whose id is {token}. {fix}"
            )
    if tokenizer.eos_token_id >= rows:
        raise InputError(
            f"model: its embeddings have {rows} rows, so it can never write the end-of-text token "
            f"{tokenizer.eos_token!r}, whose id is {tokenizer.eos_token_id}. {fix}"
        )


def validate_rope_lengths(model: StartingModel, prompt_sets: Sequence[Prompts], config: Config) -> None:
    """Refuse lengths on both sides of LongRoPE's switch, at which the sampler and the learner would disagree.

    LongRoPE rescales a whole batch once its longest row passes the switch, and the two make different batches. vLLM
    rescales every row once its context passes the switch.
    """
    switch = model.rope_switch
    used = [prompts for prompts in prompt_sets if prompts]
    if switch is None or min(min(prompts.lengths) for prompts in used) > switch:
        return
    prompt = max(prompts.longest for prompts in used)
    length = prompt + config.trl.max_completion_length
    if (config.generators.max_model_len or 0) > switch:
        cause = f"generators.max_model_len is {config.generators.max_model_len}"
        fix = "generators.max_model_len"
    elif length > switch:
        cause = f"a prompt of {prompt} tokens and trl.max_completion_length make {length}"
        fix = "trl.max_completion_length or data.max_prompt_tokens"
    else:
        return
    raise InputError(
        f"model: it rescales all its positions past {switch} tokens (LongRoPE), and {cause}, so the sampler and the "
        f"learner would disagree. Lower {fix}. To use the long scale at every length, give a copy of the model whose "
        "config.json has the values of long_factor as its short_factor too."
    )


def _rope_switch(text_config: Any) -> int | None:
    parameters = getattr(text_config, "rope_parameters", None) or {}
    for rope in (parameters, *parameters.values()):  # Some models have one set per type of layer.
        if isinstance(rope, dict) and rope.get("rope_type") == "longrope":
            short, long = ((rope.get(f"{side}_factor"), rope.get(f"{side}_mscale")) for side in ("short", "long"))
            if short != long:
                return rope.get("original_max_position_embeddings")
    return None


def _with_saved_quantization(source: ModelSource) -> ModelSource:
    options = saved_quantization(load_config(source))
    if not options:
        return source
    saved = Quantization(**{key: value for key, value in options.items() if key in Quantization.model_fields})
    if source.quantization not in (None, saved):
        log.warning("%s was saved in 4 bits, so its own quantization_config holds, not the one given.", source.base)
    return replace(source, quantization=saved)


def _listed_eos_ids(source: ModelSource, text_config: Any) -> list[int]:
    file = find_file(source, "generation_config.json")
    listed = json.loads(file.read_bytes()).get("eos_token_id") if file else getattr(text_config, "eos_token_id", None)
    return [listed] if isinstance(listed, int) else listed or []


def _validate_continued_adapter(config: Config, existing: Any) -> None:
    if not isinstance(existing, LoraConfig):
        raise InputError(f"model: {config.model} is not a LoRA adapter. Merge it into its base model first.")
    if config.lora is None:
        return
    for key in sorted(config.lora.model_fields_set):
        wanted, found = getattr(config.lora, key), getattr(existing, key)
        if key == "target_modules" and not isinstance(wanted, list):
            continue  # peft saves the modules that a pattern matched, not the pattern.
        if (set(wanted) if isinstance(found, set) else wanted) != found:
            raise InputError(f"lora.{key} is {wanted}, but the adapter in {config.model} has {found}. Remove lora.")
