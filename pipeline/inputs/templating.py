"""The chat template, without running it for each of a million prompts."""

import datetime
import functools
import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from actors.errors import InputError
from pipeline.data.messages import with_text
from pipeline.data.nested import decoded, without_arrays, without_none
from pipeline.data.table import Table

log = logging.getLogger("grpo")


SET_BY_THE_RUN = ("conversation", "messages", "tokenize", "add_generation_prompt", "continue_final_message")
CLOCK = "strftime_now"  # the function that transformers gives templates
_SLOT = "\ue000"
_PROBE = " \n a \"B\" <c> & 'é' \\ {d}\t1\r\n\n\n" + "e  " * 400 + "\n "  # what a template might alter
_MOST_SHAPES = 256


def render(messages: list[dict[str, Any]], tokenizer: Any, options: dict[str, Any]) -> str:
    """Content that is a list of text parts is joined, unless the template reads such lists."""
    if any(isinstance(message["content"], list) for message in messages) and not _reads_parts(tokenizer, options):
        messages = with_text(messages)
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **options)


def template_uses(name: str, tokenizer: Any, options: dict[str, Any]) -> bool:
    return name in _words(_source(tokenizer, options))


def dated(now: datetime.datetime) -> dict[str, Any]:
    """The option that gives a template this date and time in place of the clock's."""
    return {CLOCK: now.strftime}


def check_options(options: dict[str, Any], tokenizer: Any, has_chat: bool) -> None:
    """A template takes any variable, and says nothing of those that it does not read."""
    for name in options:
        key = f"trl.chat_template_kwargs.{name}"
        if name in SET_BY_THE_RUN:
            raise InputError(f"{key} is set by the run. Remove it.")
        if not has_chat:
            log.warning("%s has no effect, because the prompts are plain text. Set data.chat=true.", key)
        elif name != "chat_template" and not template_uses(name, tokenizer, options):
            log.warning("%s has no effect: the model's chat template does not use it. Check its spelling.", key)


@dataclass(frozen=True)
class _Frame:
    """What the template writes around the messages' texts."""

    parts: list[str]
    strips: bool

    def fill(self, texts: list[str]) -> str:
        filled = self.parts[0]
        for text, part in zip(texts, self.parts[1:], strict=True):
            filled += (text.strip() if self.strips else text) + part
        return filled


class Frames:
    """Learns a frame for each sequence of roles. It is a guess, so the caller compares some results with `render`."""

    def __init__(self, tokenizer: Any, options: dict[str, Any]) -> None:
        self._tokenizer, self._options = tokenizer, options
        self._frames: dict[tuple[str, ...], _Frame | None] = {}
        # A template may act on a marker in a message, such as `</think>` or `/no_think`, so it has to quote that.
        quoted = re.findall(r"""(?=["']([<\[/][^"'\\\n]{2,40})["'])""", _source(tokenizer, options))
        self._marker = re.compile("|".join(map(re.escape, {_SLOT, *quoted})))

    def text(self, messages: list[dict[str, Any]], shared: int) -> str:
        """The first `shared` messages are the same in every call that has as many."""
        own = messages[shared:]
        texts = [message["content"] for message in own]
        is_plain = all(len(message) == 2 for message in own) and self._is_plain(texts)
        if is_plain and (frame := self._frame(messages[:shared], own)):
            return frame.fill(texts)
        return render(messages, self._tokenizer, self._options)

    def questions(self, lead: list[dict[str, Any]], texts: list[str]) -> list[str] | None:
        """Each text as a user's message after `lead`, if one frame does for them all."""
        if not self._is_plain(texts) or not (frame := self._frame(lead, [{"role": "user"}])):
            return None
        before, after = frame.parts
        return [f"{before}{text}{after}" for text in (map(str.strip, texts) if frame.strips else texts)]

    def _is_plain(self, texts: list[str]) -> bool:
        return all(isinstance(text, str) and text.strip() for text in texts) and not self._marker.search(
            "\n".join(texts)
        )

    def _frame(self, lead: list[dict[str, Any]], own: list[dict[str, Any]]) -> _Frame | None:
        shape = (str(len(lead)), *[message["role"] for message in own])
        if shape not in self._frames and len(self._frames) < _MOST_SHAPES:
            self._frames[shape] = self._learn(lead, own)
        return self._frames.get(shape)

    def _learn(self, lead: list[dict[str, Any]], own: list[dict[str, Any]]) -> _Frame | None:
        def rendered(texts: list[str]) -> str:
            messages = [message | {"content": text} for message, text in zip(own, texts, strict=True)]
            return render(lead + messages, self._tokenizer, self._options)

        parts, probes = rendered([_SLOT] * len(own)).split(_SLOT), [f"{_PROBE}{n} " for n in range(len(own))]
        if len(parts) != len(own) + 1:
            return None
        expected, frames = rendered(probes), (_Frame(parts, strips) for strips in (False, True))
        return next((frame for frame in frames if frame.fill(probes) == expected), None)


@functools.lru_cache(maxsize=16)
def _words(source: str) -> frozenset[str]:
    return frozenset(re.findall(r"\w+", source))


def _reads_parts(tokenizer: Any, options: dict[str, Any]) -> bool:
    """Other templates fail on a list, leave it out, or print it as Python does, which escapes the slot."""
    probe = [{"role": "user", "content": [{"type": "text", "text": _SLOT}]}]
    try:
        text = tokenizer.apply_chat_template(probe, add_generation_prompt=True, tokenize=False, **options)
    except Exception:
        return False
    return _SLOT in text and f'"{_SLOT}"' not in text


def _source(tokenizer: Any, options: dict[str, Any]) -> str:
    try:
        return tokenizer.get_chat_template(options.get("chat_template"), options.get("tools"))
    except ValueError:  # it has none, which rendering reports
        return ""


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
