"""The columns that go to the chat template: `tools` and `chat_template_kwargs`."""

import logging
from collections.abc import Mapping
from typing import Any

from actors.errors import InputError
from pipeline.data.nested import decoded, without_arrays, without_none
from pipeline.data.table import Table
from pipeline.inputs.templating import SET_BY_THE_RUN, template_uses

log = logging.getLogger("grpo")

_TOOLS, _OPTIONS = "tools", "chat_template_kwargs"
# These are arguments of `apply_chat_template`, which no template would see.
_NOT_FOR_A_ROW = (*SET_BY_THE_RUN, "chat_template", "padding", "truncation", "max_length", "return_tensors")


def row_options(row: Mapping[str, Any], where: str, has_filled_keys: bool = False) -> dict[str, Any]:
    """What one row adds to `trl.chat_template_kwargs`."""
    options, tools = (_cell(row.get(name), name, where, has_filled_keys) for name in (_OPTIONS, _TOOLS))
    if options and not isinstance(options, Mapping):
        raise InputError(f"{where}: the column {_OPTIONS!r} holds {options!r:.80}. Give an object of options.")
    options = {name: value for name, value in (options or {}).items() if value is not None}
    if refused := [name for name in options if name in _NOT_FOR_A_ROW]:
        raise InputError(f"{where}: {_OPTIONS}.{refused[0]} is set by the run. Remove it.")
    tools = [tools] if isinstance(tools, Mapping) else tools
    if isinstance(tools, list) and tools:
        tools = [_cell(tool, _TOOLS, where, has_filled_keys) for tool in tools]
        if all(isinstance(tool, Mapping) for tool in tools):
            options[_TOOLS] = tools
    return options


def options_by_row(
    table: Table, prompts: list[Any], is_chat: bool, tokenizer: Any, shared: dict[str, Any]
) -> dict[int, dict[str, Any]]:
    """For the rows whose options reach the template. Those that do not are pointed out. `is_chat` is for text."""
    columns = {name: table.columns[name] for name in (_TOOLS, _OPTIONS) if name in table.columns}
    found, unused = {}, dict[str, list[int]]()
    for index in range(len(table) if columns else 0):
        row = {name: values[index] for name, values in columns.items()}
        if isinstance(prompts[index], str) and not is_chat:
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
            unused.setdefault(cause, []).append(index)
    for cause, rows in unused.items():
        log.warning("In %d rows, from %s on, the model does not see %s.", len(rows), table.where(rows[0]), cause)
    return found


def _is_filled(cell: Any) -> bool:
    return without_arrays(cell) not in (None, "", [], {}, "[]", "{}", "null")


def _cell(value: Any, name: str, where: str, has_filled_keys: bool) -> Any:
    if not isinstance(value, str):
        return without_none(without_arrays(value)) if has_filled_keys else without_arrays(value)
    if not value.lstrip().startswith(("[", "{")):
        return None if value.strip() in ("", "null") else value
    try:
        return decoded(value)
    except ValueError:
        raise InputError(f"{where}: the column {name!r} is not valid JSON. Correct it, or rename the column.") from None
