"""From rows to token ids, once, and from sampled ids to what reward functions read."""

import logging
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from actors.errors import InputError, PromptLimitError, summary
from actors.scoring.built_ins import as_scored
from actors.scoring.calls import KEYWORDS
from actors.scoring.config import RewardConfig
from actors.scoring.loading import traits
from actors.types import Content, Prompt
from pipeline.config.schema import Config
from pipeline.data.config import DataConfig
from pipeline.data.messages import read_messages, spells_messages, with_text
from pipeline.data.table import Table
from pipeline.inputs.templating import render

log = logging.getLogger("grpo")

_DOTTED_PLACEHOLDER = re.compile(r"\{([^\W\d][\w -]*(?:\.\w+)+)\}")


@dataclass(frozen=True)
class PromptRow:
    where: str
    content: Content
    ids: tuple[int, ...]
    columns: dict[str, Any]

    @property
    def is_chat(self) -> bool:
        return not isinstance(self.content, str)

    @property
    def prompt(self) -> Prompt:
        """The part of the row that generators and learners get."""
        return Prompt(self.ids, self.is_chat)


def named_columns(rewards: Sequence[RewardConfig]) -> list[str]:
    """The columns that the rewards' options name, and those with dotted names that their rubrics quote."""
    names = []
    for reward in map(as_scored, rewards):
        args, declared = reward.args, traits(reward.fn)
        panel = args[declared.nested] if declared.nested and isinstance(args.get(declared.nested), list) else []
        for key, value in (item for options in (args, *panel) if isinstance(options, dict) for item in options.items()):
            if key.endswith("column") and isinstance(value, str):
                names.append(value)
            elif key in declared.templates and key not in declared.files:
                names += _DOTTED_PLACEHOLDER.findall(str(value))
            elif key in declared.templates:
                with suppress(OSError):  # the judge reports it
                    names += _DOTTED_PLACEHOLDER.findall(Path(str(value)).read_text(errors="ignore").replace("\0", ""))
    return names


def reward_columns(row: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in row.items() if name not in ("prompt", *KEYWORDS)}


def completion_content(prompt: PromptRow, ids: Sequence[int], tokenizer: Any, text: str | None = None) -> Content:
    """A completion in the form that TRL gives reward functions for this kind of prompt. `text` spares decoding."""
    if prompt.is_chat and any(getattr(tokenizer, name, None) for name in ("response_template", "response_schema")):
        from trl.chat_template_utils import parse_response

        return [parse_response(tokenizer, list(ids), prefix=list(prompt.ids))]
    if text is None:
        text = tokenizer.decode(list(ids), skip_special_tokens=True)
    return [{"role": "assistant", "content": text}] if prompt.is_chat else text


def prompt_content(value: Any, where: str, config: Config) -> Content:
    return for_rewards(content_for(value, where, config.data))


def for_rewards(content: Content) -> Content:
    """They get each message's content as text."""
    return content if isinstance(content, str) else with_text(content)


def is_text(value: Any, data: DataConfig) -> bool:
    return isinstance(value, str) and (data.chat is False or not spells_messages(value))


def content_for(value: Any, where: str, data: DataConfig) -> Content:
    if is_text(value, data) and value.strip():
        if not data.makes_text_a_chat:
            return value
        messages = [{"role": "user", "content": value}]
    else:
        try:
            messages = read_messages([] if is_text(value, data) else value)
        except ValueError as error:
            raise InputError(f"{where}: the column {data.prompt_column!r} holds {value!r:.80}. It {error}.") from None
        if data.chat is False:
            raise InputError(f"{where} holds messages, which need the chat template. Remove `chat: false` from data.")
    own_system = messages[0]["role"] == "system"
    if own_system and data.system_prompt:
        raise InputError(f"{where} has a system message, and data.system_prompt gives another. Remove one.")
    return messages[:own_system] + data.leading_messages + messages[own_system:]


def is_messages(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(map(_is_message, value))


def _is_message(message: Any) -> bool:
    return isinstance(message, Mapping) and all(isinstance(message.get(key), str) for key in ("role", "content"))


def prompt_ids(
    content: Content, where: str, config: Config, tokenizer: Any, options: Mapping[str, Any] | None = None
) -> tuple[int, ...]:
    """`options` go to the template, over those of the config."""
    if not isinstance(content, str) and not tokenizer.chat_template:
        raise InputError(
            "the model has no chat template. Use an instruct model, or text without data.chat, system_prompt and "
            "few_shot."
        )
    try:
        options = {**(config.trl.chat_template_kwargs or {}), **(options or {})}
        text = content if isinstance(content, str) else render(content, tokenizer, options)
        adds = adds_special_tokens(content, tokenizer.bos_token)
        ids = tuple(tokenizer(text, add_special_tokens=adds, verbose=False)["input_ids"])
    except Exception as error:
        raise InputError(f"{where}: the model's template or tokenizer refuses it ({summary(error)}).") from None
    if not ids:
        raise InputError(f"{where}: the prompt has no tokens. Check that the model's folder holds its tokenizer.")
    return ids


def adds_special_tokens(content: Content, bos: str | None) -> bool:
    """Text that is already templated starts with BOS, and must not get a second."""
    return isinstance(content, str) and not (bos and content.startswith(bos))


def length_limit(config: Config, context_length: int | None) -> tuple[str, float]:
    """What sets the most tokens that a prompt may have, and that number."""
    contexts = {"the model's context": context_length, "generators.max_model_len": config.generators.max_model_len}
    completion = config.trl.max_completion_length
    limits = {f"{name} of {n} less trl.max_completion_length": n - completion for name, n in contexts.items() if n}
    if config.data.max_prompt_tokens:
        limits["data.max_prompt_tokens"] = config.data.max_prompt_tokens
    return min(limits.items(), key=lambda item: item[1]) if limits else ("", math.inf)


def that_fit(lengths: NDArray[np.int64], table: Table, cause: str, limit: float) -> NDArray[np.int64]:
    """Prompts that leave no room for a whole completion are dropped, with a count. None is ever cut."""
    if (least := lengths.min()) > limit:
        kind = PromptLimitError if cause == "data.max_prompt_tokens" else InputError
        raise kind(f"no prompt fits: the shortest has {least} tokens and {cause} is {limit}. Make more room.")
    if len(too_long := np.flatnonzero(lengths > limit)):
        message = "Dropped %d of %d prompts as longer than %d tokens (%s). The first is %s."
        log.warning(message, len(too_long), len(lengths), limit, cause, table.where(int(too_long[0])))
    return np.flatnonzero(lengths <= limit)
