"""The chat template, without running it for each of a million prompts."""

import datetime
import functools
import logging
import re
from dataclasses import dataclass
from typing import Any

from actors.errors import InputError
from pipeline.data.messages import with_text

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
