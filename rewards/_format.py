"""Rewards for the shape `<reasoning>…</reasoning><answer>…</answer>`."""

from collections.abc import Sequence
from typing import Any

from ._text import Completion, text_of


def strict_format(
    completions: Sequence[Completion], *, reasoning_tag: str = "reasoning", answer_tag: str = "answer", **_: Any
) -> list[float]:
    """1 if the completion is a reasoning section, then an answer section, and nothing else."""
    tags = _tags(reasoning_tag, answer_tag)
    return [float(_is_strict(text_of(completion), tags)) for completion in completions]


def soft_format(
    completions: Sequence[Completion], *, reasoning_tag: str = "reasoning", answer_tag: str = "answer", **_: Any
) -> list[float]:
    """1 if a reasoning section is followed by an answer section, whatever stands around them."""
    tags = _tags(reasoning_tag, answer_tag)
    return [float(_is_soft(text_of(completion), tags)) for completion in completions]


def incremental_format(
    completions: Sequence[Completion], *, reasoning_tag: str = "reasoning", answer_tag: str = "answer", **_: Any
) -> list[float]:
    """0.2 for each of the four tags that appears once and in order, and 0.2 more for the strict format."""
    tags = _tags(reasoning_tag, answer_tag)
    return [(_tags_in_order(text, tags) + _is_strict(text, tags)) / 5 for text in map(text_of, completions)]


def _tags(reasoning: str, answer: str) -> list[str]:
    if reasoning == answer or not all(name and not set(name) & set("<>/") for name in (reasoning, answer)):
        raise ValueError("reasoning_tag and answer_tag must be two different names, without angle brackets")
    return [f"<{reasoning}>", f"</{reasoning}>", f"<{answer}>", f"</{answer}>"]


def _pieces(text: str, tags: list[str]) -> list[str] | None:
    """The five stretches of text before, between and after the tags, or None if one is missing."""
    pieces = []
    for tag in tags:
        before, found, text = text.partition(tag)
        if not found:
            return None
        pieces.append(before.strip())
    return [*pieces, text.strip()]


def _is_soft(text: str, tags: list[str]) -> bool:
    pieces = _pieces(text, tags)
    return pieces is not None and bool(pieces[1] and pieces[3])


def _is_strict(text: str, tags: list[str]) -> bool:
    filled = [bool(piece) for piece in _pieces(text, tags) or []]
    return filled == [False, True, False, True, False] and all(text.count(tag) == 1 for tag in tags)


def _tags_in_order(text: str, tags: list[str]) -> int:
    count, reached = 0, -1
    for tag in tags:
        if text.count(tag) == 1 and text.index(tag) > reached:
            count, reached = count + 1, text.index(tag)
    return count
