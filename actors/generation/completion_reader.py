"""From a completion's ids to what rewards read.

Decoding drops special tokens, but some models mark their reasoning or their answer with nothing else.
"""

import logging
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from actors.types import Content, Prompt

log = logging.getLogger("grpo")

_TAG = re.compile(r"</?(?!(?:s|system|user|assistant)>)(\w+)>")  # those only end a turn or a text
_ABOUT_REASONING = re.compile(r"think|thought|reason", re.IGNORECASE)
_CLOSES = re.compile(r"/|end|stop", re.IGNORECASE)
_MAY_MATTER = re.compile(r"think|thought|reason|channel|answer", re.IGNORECASE)
_LONGEST_OPENING = 8  # tokens
_DEEPEST_MESSAGE = 64  # copying, pickling and writing a message all recurse


@dataclass(frozen=True)
class _Style:
    """How a family of models marks its reasoning. All but `tokens` are patterns."""

    tokens: tuple[str, ...]
    opening: str
    closing: str
    headers: str = "(?!)"  # words that belong to the markup


_STYLES = (
    _Style(  # gpt-oss
        ("<|channel|>", "<|message|>", "<|start|>", "<|end|>"),
        r"<\|channel\|>(?!final)[^<]*(?:<\|message\|>)?",
        r"<\|end\|>|(?=<\|channel\|>)",
        r"<\|start\|>[^<]*|<\|channel\|>[^<]*",
    ),
    _Style(("<|channel>", "<channel|>"), r"<\|channel>(?:thought\n?)?", r"<channel\|>"),  # Gemma 4
    _Style(("<|content_thinking|>", "<|end_message|>"), r"<\|content_thinking\|>", r"<\|end_message\|>"),  # Inkling
    _Style(  # Muse
        ("<|message|>", "<|start|>", "<|eom|>"),
        r"to=self<\|message\|>",
        r"<\|eom\|>",
        r"<\|start\|>[^<\n]*|to=user(?=<\|message\|>)",
    ),
)


class CompletionReader:
    """Gives a completion the form that TRL gives reward functions for its kind of prompt, with its markup.

    Tags such as `<answer>` stay in the text. Reasoning that is marked in another way goes to `reasoning_content`, as
    a response parser would put it, or between `<think>` tags where the prompt is no chat.
    """

    def __init__(self, tokenizer: Any, warn: Callable[[str], None] = log.warning) -> None:
        self._tokenizer = tokenizer
        self._warn = warn
        self._has_parser = any(getattr(tokenizer, name, None) for name in ("response_template", "response_schema"))
        special = _special_tokens(tokenizer)
        tags = _tags(special.values())
        self._style = _style_of(set(special.values()) - tags)
        markers = self._style.tokens if self._style else ()
        self._kept = {index for index, token in special.items() if token in tags or token in markers}
        self._dropped = special.keys() - self._kept
        self._to_warn_of = {index: special[index] for index in self._dropped if _MAY_MATTER.search(special[index])}

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        return self._tokenizer.decode(list(ids), skip_special_tokens=skip_special_tokens)

    def content(
        self, prompt: Prompt, ids: Sequence[int], text: str | None = None, tools: Sequence[dict[str, Any]] = ()
    ) -> Content:
        """The completion as text or messages. If the ids were encoded from a text, pass that `text` too."""
        if prompt.is_chat and self._has_parser and len(ids):  # the parser takes no ids for an empty batch
            from trl.chat_template_utils import parse_response

            with suppress(RecursionError):  # a call that is nested too deeply is plain text, like any malformed one
                message = parse_response(self._tokenizer, list(ids), list(prompt.ids), list(tools) or None)
                if _depth(message) <= _DEEPEST_MESSAGE:
                    return [message]
        self._warn_of_dropped_markup(ids)
        if text is None:
            has_markup = self._kept and not self._kept.isdisjoint(ids)
            text = self.decode([i for i in ids if i not in self._dropped]) if has_markup else self.decode(ids, True)
        reasoning, text = self._split_reasoning(self._style, prompt, text) if self._style else ("", text)
        if prompt.is_chat:
            return [{"role": "assistant", "content": text} | ({"reasoning_content": reasoning} if reasoning else {})]
        return f"<think>{reasoning}{'</think>' if text else ''}{text}" if reasoning else text

    def _split_reasoning(self, style: _Style, prompt: Prompt, text: str) -> tuple[str, str]:
        """Returns the reasoning and the rest. The prompt may already have opened the reasoning."""
        if opened := re.search(rf"(?:{style.opening})\s*\Z", self.decode(prompt.ids[-_LONGEST_OPENING:])):
            text = opened[0] + text
        if not any(token in text for token in style.tokens):
            return "", text
        parts = re.split(rf"(?s)(?:{style.opening})(.*?)(?:{style.closing}|\Z)", text)
        return _without_markup(parts[1::2], style), _without_markup(parts[::2], style)

    def _warn_of_dropped_markup(self, ids: Sequence[int]) -> None:
        if not self._to_warn_of:  # the usual case, which spares a pass over the ids
            return
        for index in self._to_warn_of.keys() & ids:
            self._warn(
                f"Completions hold the special token {self._to_warn_of.pop(index)}, which decoding drops, so rewards "
                "cannot see what it marks. Give the tokenizer a response_template, or let your reward read "
                "completion_ids."
            )


def _depth(value: Any) -> int:
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(_depth, value.values() if isinstance(value, dict) else value), default=0)


def _special_tokens(tokenizer: Any) -> dict[int, str]:
    """A fast tokenizer can have special tokens that `all_special_ids` does not list."""
    added = tokenizer.added_tokens_decoder if getattr(tokenizer, "is_fast", False) else {}
    indices = list({*tokenizer.all_special_ids, *(index for index, token in added.items() if token.special)})
    return dict(zip(indices, tokenizer.convert_ids_to_tokens(indices), strict=True))


def _tags(special: Collection[str]) -> set[str]:
    """The special tokens that come in pairs such as `<answer>` and `</answer>`, unlike `<pad>` and `<image>`."""
    closed = {tag[1] for token in special if token.startswith("</") and (tag := _TAG.fullmatch(token))}
    return {tag for name in closed for tag in (f"<{name}>", f"</{name}>")}


def _style_of(special: set[str]) -> _Style | None:
    """A known style, or else a pair such as `[THINK]` and `[/THINK]`, or `<|START_THINKING|>` and its end."""
    if known := next((style for style in _STYLES if special.issuperset(style.tokens)), None):
        return known
    markers = sorted(filter(_ABOUT_REASONING.search, special))
    closing = list(filter(_CLOSES.search, markers))
    opening = [marker for marker in markers if marker not in closing]
    if not (opening and closing):
        return None
    return _Style(tuple(markers), "|".join(map(re.escape, opening)), "|".join(map(re.escape, closing)))


def _without_markup(parts: list[str], style: _Style) -> str:
    """A line break replaces the markup, so that the messages "1" and "8" do not read as 18."""
    markup = "|".join([style.headers, *map(re.escape, style.tokens)])
    pieces = (piece for part in parts for piece in re.split(markup, part))
    return "\n".join(piece for piece in pieces if piece.strip())
