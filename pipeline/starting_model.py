"""What can be known of the model without loading its weights."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from peft import LoraConfig, PeftConfig
from transformers import AutoTokenizer, GenerationConfig
from transformers.utils import find_adapter_config_file
from trl.chat_template_utils import get_chat_template_end_of_turn_token_id

from actors.errors import InputError, summary
from actors.learning.checks import checked_lora_config
from actors.model import ModelSource, load_config
from pipeline.config import Config

log = logging.getLogger("grpo")


@dataclass(frozen=True)
class StartingModel:
    source: ModelSource
    adapter: LoraConfig | None  # the one that will train, new or existing
    tokenizer: Any
    context_length: int | None
    eos_ids: tuple[int, ...]

    @property
    def lora_rank(self) -> int | None:
        return max([self.adapter.r, *(self.adapter.rank_pattern or {}).values()]) if self.adapter else None

    def stop_ids(self, chat: bool) -> tuple[int, ...]:
        """As in TRL, a chat also ends on the token that closes a turn, which not every model lists."""
        end_of_turn = get_chat_template_end_of_turn_token_id(self.tokenizer) if chat else None
        return tuple(sorted({*self.eos_ids, *([] if end_of_turn is None else [end_of_turn])}))


def inspect_model(config: Config) -> StartingModel:
    new_adapter = checked_lora_config(config.lora) if config.lora else None
    if Path(config.model).is_absolute() and not Path(config.model).is_dir():
        raise InputError(f"model: the folder {config.model} does not exist. A path in a config is relative to it.")
    try:
        existing = PeftConfig.from_pretrained(config.model) if find_adapter_config_file(config.model) else None
        init = config.trl.model_init_kwargs
        source = ModelSource(
            base=existing.base_model_name_or_path if existing else config.model,
            adapter=config.model if existing else None,
            revision=init.revision or (existing.revision if existing else None),
            trust_remote_code=config.trl.trust_remote_code,
            attn_implementation=init.attn_implementation,
        )
        model_config = load_config(source)
        own_tokenizer = Path(config.model, "tokenizer_config.json").exists()
        tokenizer = AutoTokenizer.from_pretrained(config.model if own_tokenizer else source.base, **source.hub_options)
    except Exception as error:
        raise InputError(
            f"model: cannot load {config.model} ({summary(error)}). Check the folder, or for a Hub id its spelling, "
            "the connection and HF_TOKEN."
        ) from None
    if Path(source.base).is_dir() and not any(
        f.suffix in (".safetensors", ".bin") for f in Path(source.base).iterdir()
    ):
        raise InputError(f"model: {source.base} holds no weights. Give the folder that save_pretrained wrote.")
    if tokenizer.eos_token_id is None:
        raise InputError(f"model: {config.model} has no tokenizer with an end-of-text token. Save one beside it.")
    if existing:
        _check_continuation(config, existing)
    text_config = model_config.get_text_config()
    context_length = getattr(text_config, "max_position_embeddings", None)
    return StartingModel(
        source, existing or new_adapter, tokenizer, context_length, _eos_ids(source, text_config, tokenizer)
    )


def _eos_ids(source: ModelSource, text_config: Any, tokenizer: Any) -> tuple[int, ...]:
    try:
        listed = GenerationConfig.from_pretrained(source.base, revision=source.revision).eos_token_id
    except OSError:
        listed = getattr(text_config, "eos_token_id", None)
    return (tokenizer.eos_token_id, *([listed] if isinstance(listed, int) else listed or []))


def _check_continuation(config: Config, existing: Any) -> None:
    if not isinstance(existing, LoraConfig):
        raise InputError(f"model: {config.model} is not a LoRA adapter. Merge it into its base model first.")
    for key in sorted(config.lora.model_fields_set) if config.lora else ():
        wanted, found = getattr(config.lora, key), getattr(existing, key)
        if key == "target_modules" and not isinstance(wanted, list):
            continue  # peft saves the modules that a pattern matched, not the pattern
        if (set(wanted) if isinstance(found, set) else wanted) != found:
            raise InputError(f"lora.{key} is {wanted}, but the adapter in {config.model} has {found}. Remove lora.")
    log.info("Training continues from the adapter in %s, which is also the reference for KL.", config.model)
