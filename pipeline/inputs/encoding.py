"""Turns prompts into token ids: applies the chat template, and tokenises one prompt or a whole table.

The template gets the config's options, and on top of them each row's `tools` and `chat_template_kwargs`.
"""

import datetime
import functools
import logging
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from actors.errors import InputError, summary
from actors.types import Content
from pipeline.config.schema import Config
from pipeline.data.messages import with_text
from pipeline.data.table import Table, parse_nested, without_arrays, without_none
from pipeline.inputs.prompts import template_input

log = logging.getLogger("grpo")

RowOptions = dict[int, dict[str, Any]]  # template options, by the index of each row that has its own

_TOOLS, _OPTIONS = "tools", "chat_template_kwargs"
_SET_BY_THE_RUN = ("conversation", "messages", "tokenize", "add_generation_prompt", "continue_final_message")
# These are arguments of `apply_chat_template`, which no template would see.
_NOT_FOR_A_ROW = (*_SET_BY_THE_RUN, "chat_template", "padding", "truncation", "max_length", "return_tensors")
_PROBE = "\ue000"  # a character that no template writes, and that Python escapes when it prints a list
CLOCK = "strftime_now"  # the function with which a chat template writes the date
BLOCK_SIZE = 4096  # prompts that are tokenised and stored together


def _render(content: Content, tokenizer: Any, options: dict[str, Any]) -> str:
    """Return the text to tokenise. A list of text parts is joined, unless the template can read such lists."""
    if isinstance(content, str):
        return content
    if any(isinstance(message["content"], list) for message in content) and not _reads_parts(tokenizer, options):
        content = with_text(content)
    return tokenizer.apply_chat_template(content, add_generation_prompt=True, tokenize=False, **options)


def template_uses(name: str, tokenizer: Any, options: dict[str, Any]) -> bool:
    try:
        return name in _words(tokenizer.get_chat_template(options.get("chat_template"), options.get("tools")))
    except ValueError:  # The tokenizer has no template, which rendering reports.
        return False


def validate_template_options(options: dict[str, Any], tokenizer: Any, has_chat: bool) -> None:
    """Check `trl.chat_template_kwargs`, because a template silently ignores variables that it does not read."""
    for name in options:
        key = f"trl.chat_template_kwargs.{name}"
        if name in _SET_BY_THE_RUN:
            raise InputError(f"{key} is set by the run. Remove it.")
        if not has_chat:
            log.warning("%s has no effect, because the prompts are plain text. Set data.chat=true.", key)
        elif name != "chat_template" and not template_uses(name, tokenizer, options):
            log.warning("%s has no effect: the model's chat template does not use it. Check its spelling.", key)


def row_options(row: Mapping[str, Any], where: str, has_filled_keys: bool = False) -> dict[str, Any]:
    """Return the options that one row adds to `trl.chat_template_kwargs`."""
    options = _parse_cell(row.get(_OPTIONS), _OPTIONS, where, has_filled_keys) or {}
    tools = _parse_cell(row.get(_TOOLS), _TOOLS, where, has_filled_keys)
    if not isinstance(options, Mapping):
        raise InputError(f"{where}: the column {_OPTIONS!r} holds {options!r:.80}. Give an object of options.")
    options = {name: value for name, value in options.items() if value is not None}
    for name in options:
        if name in _NOT_FOR_A_ROW:
            raise InputError(f"{where}: {_OPTIONS}.{name} is set by the run. Remove it.")
    tools = [tools] if isinstance(tools, Mapping) else tools
    if isinstance(tools, list) and tools:
        tools = [_parse_cell(tool, _TOOLS, where, has_filled_keys) for tool in tools]
        if all(isinstance(tool, Mapping) for tool in tools):
            options[_TOOLS] = tools
    return options


def options_by_row(
    table: Table, prompts: list[Any], text_is_chat: bool, tokenizer: Any, shared: dict[str, Any]
) -> RowOptions:
    """Return the options of the rows whose options reach the template, and warn of the other rows."""
    columns = {name: table.columns[name] for name in (_TOOLS, _OPTIONS) if name in table.columns}
    if not columns:
        return {}
    found = {}
    rows_by_cause: dict[str, list[int]] = {}
    for index, prompt in enumerate(prompts):
        row = {name: values[index] for name, values in columns.items()}
        if isinstance(prompt, str) and not text_is_chat:
            causes = [f"{name!r}, because the prompt is plain text" for name, cell in row.items() if _is_filled(cell)]
        else:
            options = row_options(row, table.where(index), table.has_filled_keys)
            ignored = [name for name in options if not template_uses(name, tokenizer, shared | options)]
            causes = [f"{name!r}, which the model's chat template does not use" for name in ignored]
            if _TOOLS not in options and _is_filled(row.get(_TOOLS)):
                causes.append(f"{_TOOLS!r}, because it is not a list of JSON schemas")
            if len(ignored) < len(options):
                found[index] = options
        for cause in causes:
            rows_by_cause.setdefault(cause, []).append(index)
    for cause, rows in rows_by_cause.items():
        log.warning("In %d rows, from %s on, the model does not see %s.", len(rows), table.where(rows[0]), cause)
    return found


@functools.lru_cache(maxsize=16)
def _words(template: str) -> frozenset[str]:
    return frozenset(re.findall(r"\w+", template))


def _reads_parts(tokenizer: Any, options: dict[str, Any]) -> bool:
    """Whether the template reads a list of text parts. Other templates fail on a list, omit it, or print it raw."""
    messages = [{"role": "user", "content": [{"type": "text", "text": _PROBE}]}]
    try:
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **options)
    except Exception:
        return False
    return _PROBE in text and f'"{_PROBE}"' not in text


def _is_filled(cell: Any) -> bool:
    return without_arrays(cell) not in (None, "", [], {}, "[]", "{}", "null")


def _parse_cell(value: Any, name: str, where: str, has_filled_keys: bool) -> Any:
    """Return a cell as plain lists and dicts, whether it holds those, NumPy arrays or JSON text."""
    if not isinstance(value, str):
        return without_none(without_arrays(value)) if has_filled_keys else without_arrays(value)
    if not value.lstrip().startswith(("[", "{")):
        return None if value.strip() in ("", "null") else value
    try:
        return parse_nested(value)
    except ValueError:
        raise InputError(f"{where}: the column {name!r} is not valid JSON. Correct it, or rename the column.") from None


def prompt_ids(
    content: Content, where: str, config: Config, tokenizer: Any, options: Mapping[str, Any] | None = None
) -> tuple[int, ...]:
    """Tokenise one prompt. `options` go to the chat template, on top of `trl.chat_template_kwargs`."""
    if not isinstance(content, str) and not tokenizer.chat_template:
        raise InputError(
            "the model has no chat template. Use an instruct model, or text without data.chat, system_prompt and "
            "few_shot."
        )
    try:
        text = _render(content, tokenizer, {**(config.trl.chat_template_kwargs or {}), **(options or {})})
        ids = tokenizer(text, add_special_tokens=_adds_special_tokens(content, tokenizer), verbose=False)["input_ids"]
    except Exception as error:
        raise InputError(f"{where}: the model's template or tokenizer refuses it ({summary(error)}).") from None
    if not ids:
        raise InputError(f"{where}: the prompt has no tokens. Check that the model's folder holds its tokenizer.")
    return tuple(ids)


def _adds_special_tokens(content: Content, tokenizer: Any) -> bool:
    """Only plain text gets special tokens. Templated text starts with BOS already, and must not get a second."""
    return isinstance(content, str) and not (tokenizer.bos_token and content.startswith(tokenizer.bos_token))


class TokenIds:
    """The token ids of many prompts. A prefix that a block shares, such as a system prompt, is stored once."""

    def __init__(self) -> None:
        self.lengths: list[int] = []
        # Each block has its shared prefix, the rest of its prompts end to end, and the bounds of each prompt in those.
        self._blocks: list[tuple[list[int], NDArray[Any], NDArray[np.int64]]] = []

    def add_block(self, prompts: list[list[int]]) -> None:
        prefix = list(os.path.commonprefix(prompts))  # noqa: RUF071 (it compares lists item by item)
        suffixes = [np.array(ids[len(prefix) :], np.int32) for ids in prompts]
        joined = np.concatenate(suffixes)
        smallest_type = np.min_scalar_type(int(joined.max(initial=0)))
        self._blocks.append((prefix, joined.astype(smallest_type), np.cumsum([0, *map(len, suffixes)])))
        self.lengths += map(len, prompts)

    def __getitem__(self, row: int) -> tuple[int, ...]:
        block, index = divmod(row, BLOCK_SIZE)
        prefix, joined, bounds = self._blocks[block]
        return (*prefix, *joined[bounds[index] : bounds[index + 1]].tolist())


def encode(day: datetime.datetime, table: Table, by_row: RowOptions, config: Config, tokenizer: Any) -> TokenIds:
    """Tokenise every row. A chat template that writes the date writes `day`."""
    options = {CLOCK: day.strftime} | (config.trl.chat_template_kwargs or {})
    values = table.columns[config.data.prompt_column]
    token_ids = TokenIds()
    for start in range(0, len(values), BLOCK_SIZE):
        rows = range(start, min(start + BLOCK_SIZE, len(values)))
        contents = {row: template_input(values[row], table.where(row), config.data) for row in rows}
        ids: dict[int, list[int]] = {}
        with suppress(Exception):  # The rows are then tokenised singly below, which names the one at fault.
            texts = {row: _render(contents[row], tokenizer, options | by_row.get(row, {})) for row in rows}
            for add_special in (True, False):
                batch = [row for row in rows if _adds_special_tokens(contents[row], tokenizer) == add_special]
                if batch:
                    encoded = tokenizer([texts[row] for row in batch], add_special_tokens=add_special, verbose=False)
                    ids.update(zip(batch, encoded["input_ids"], strict=True))
        for row in rows:
            if not ids.get(row):
                own = options | by_row.get(row, {})
                ids[row] = list(prompt_ids(contents[row], table.where(row), config, tokenizer, own))
        token_ids.add_block([ids[row] for row in rows])
    return token_ids
