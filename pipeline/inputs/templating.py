"""Applies the chat template, with the config's options and each row's `tools` and `chat_template_kwargs`."""

import functools
import logging
import re
from collections.abc import Mapping
from typing import Any

from actors.errors import InputError
from actors.types import Content
from pipeline.data.messages import with_text
from pipeline.data.nested import parse_nested, without_arrays, without_none
from pipeline.data.table import Table

log = logging.getLogger("grpo")

RowOptions = dict[int, dict[str, Any]]  # template options, by the index of each row that has its own

_TOOLS, _OPTIONS = "tools", "chat_template_kwargs"
_SET_BY_THE_RUN = ("conversation", "messages", "tokenize", "add_generation_prompt", "continue_final_message")
# These are arguments of `apply_chat_template`, which no template would see.
_NOT_FOR_A_ROW = (*_SET_BY_THE_RUN, "chat_template", "padding", "truncation", "max_length", "return_tensors")
_PROBE = "\ue000"  # a character that no template writes, and that Python escapes when it prints a list


def render(content: Content, tokenizer: Any, options: dict[str, Any]) -> str:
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
