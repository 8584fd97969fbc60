"""From rows to token ids, once, and from sampled ids to what reward functions read."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from actors.errors import InputError, suggest, summary
from actors.scoring.calls import KEYWORDS
from pipeline.config import Config
from pipeline.data import Rows

log = logging.getLogger("grpo")


@dataclass(frozen=True)
class Prompt:
    where: str
    content: str | list[dict[str, Any]]  # text, or messages
    ids: tuple[int, ...]
    columns: dict[str, Any]

    @property
    def is_chat(self) -> bool:
        return not isinstance(self.content, str)


def build_prompts(rows: Rows, config: Config, tokenizer: Any, context_length: int | None) -> list[Prompt]:
    """Prompts that leave no room for a whole completion are dropped, with a count. None is ever cut."""
    column, (first, first_row) = config.data.prompt_column, next(iter(rows.items()))
    if column not in first_row:
        raise InputError(f"{first} has no column {column!r}; set data.prompt_column. {suggest(column, first_row)}")
    for name in set(first_row) & set(KEYWORDS) - {column}:
        log.warning("The column %r does not reach the rewards, which get an argument of that name. Rename it.", name)
    prompts = []
    for where, row in rows.items():
        content = prompt_content(row[column], where, config)
        prompts.append(Prompt(where, content, prompt_ids(content, where, config, tokenizer), reward_columns(row)))
    return _that_fit(prompts, config, context_length)


def reward_columns(row: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in row.items() if name not in ("prompt", *KEYWORDS)}


def completion_content(
    prompt: Prompt, ids: Sequence[int], tokenizer: Any, text: str | None = None
) -> str | list[dict[str, Any]]:
    """A completion in the form that TRL gives reward functions for this kind of prompt. `text` spares decoding."""
    if prompt.is_chat and any(getattr(tokenizer, name, None) for name in ("response_template", "response_schema")):
        from trl.chat_template_utils import parse_response

        return [parse_response(tokenizer, list(ids), prefix=list(prompt.ids))]
    if text is None:
        text = tokenizer.decode(list(ids), skip_special_tokens=True)
    return [{"role": "assistant", "content": text}] if prompt.is_chat else text


def prompt_content(value: Any, where: str, config: Config) -> str | list[dict[str, Any]]:
    data = config.data
    if isinstance(value, str) and value.strip():
        if not (data.chat or data.system_prompt):
            return value
        messages = [{"role": "user", "content": value}]
    elif is_messages(value):
        if data.chat is False:
            raise InputError(f"{where} holds messages, which need the chat template. Remove `chat: false` from data.")
        messages = [{key: item for key, item in message.items() if item is not None} for message in value]
    else:
        raise InputError(
            f"{where}: the column {data.prompt_column!r} holds {value!r:.80}. It should be text, or a list of "
            "messages that each have a role and text as content."
        )
    if not data.system_prompt:
        return messages
    if messages[0]["role"] == "system":
        raise InputError(f"{where} has a system message, and data.system_prompt gives another. Remove one.")
    return [{"role": "system", "content": data.system_prompt}, *messages]


def is_messages(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(map(_is_message, value))


def _is_message(message: Any) -> bool:
    return isinstance(message, Mapping) and all(isinstance(message.get(key), str) for key in ("role", "content"))


def prompt_ids(content: str | list[dict[str, Any]], where: str, config: Config, tokenizer: Any) -> tuple[int, ...]:
    if not isinstance(content, str) and not tokenizer.chat_template:
        raise InputError("the model has no chat template. Use an instruct model, or text without data.system_prompt.")
    try:
        if isinstance(content, str):
            # Text that is already templated starts with BOS, and must not get a second.
            text, add_special_tokens = content, not (tokenizer.bos_token and content.startswith(tokenizer.bos_token))
        else:
            options = config.trl.chat_template_kwargs or {}
            text = tokenizer.apply_chat_template(content, add_generation_prompt=True, tokenize=False, **options)
            add_special_tokens = False
        ids = tuple(tokenizer(text, add_special_tokens=add_special_tokens, verbose=False)["input_ids"])
    except Exception as error:
        raise InputError(f"{where}: the model's template or tokenizer refuses it ({summary(error)}).") from None
    if not ids:
        raise InputError(f"{where}: the prompt has no tokens. Check that the model's folder holds its tokenizer.")
    return ids


def _that_fit(prompts: list[Prompt], config: Config, context_length: int | None) -> list[Prompt]:
    contexts = {"the model's context": context_length, "generators.max_model_len": config.generators.max_model_len}
    completion = config.trl.max_completion_length
    limits = {f"{name} of {n} less trl.max_completion_length": n - completion for name, n in contexts.items() if n}
    if config.data.max_prompt_tokens:
        limits["data.max_prompt_tokens"] = config.data.max_prompt_tokens
    if not limits:
        return prompts
    cause, limit = min(limits.items(), key=lambda item: item[1])
    too_long = [prompt for prompt in prompts if len(prompt.ids) > limit]
    if len(too_long) == len(prompts):
        shortest = min(len(prompt.ids) for prompt in prompts)
        raise InputError(f"no prompt fits: the shortest has {shortest} tokens and {cause} is {limit}. Make more room.")
    if too_long:
        message = "Dropped %d of %d prompts as longer than %d tokens (%s). The first is %s."
        log.warning(message, len(too_long), len(prompts), limit, cause, too_long[0].where)
    return [prompt for prompt in prompts if len(prompt.ids) <= limit]
