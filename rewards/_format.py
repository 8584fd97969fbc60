"""Rewards for the shape `<reasoning>…</reasoning><answer>…</answer>`.

`template_opens` says whether the prompt already ends with the opening reasoning tag. By default the prompt tells.
"""

import re
from collections.abc import Sequence
from typing import Any

from ._reasoning import Prompts, PromptTexts, as_written, opened_by_prompts, outside_reasoning, with_opening
from ._text import Completion, FinishReasons, check_tags, cut_off, tagged, text_of
from ._traits import Traits


@Traits(reasoning_tag="reasoning_tag", answer_tag="answer_tag")
def strict_format(
    completions: Sequence[Completion],
    prompts: Prompts = None,
    prompt_texts: PromptTexts = None,
    *,
    reasoning_tag: str = "reasoning",
    answer_tag: str = "answer",
    template_opens: bool | None = None,
    **_: Any,
) -> list[float]:
    """1 if the completion is a reasoning section, then an answer section, and nothing else."""
    tags = _tags(reasoning_tag, answer_tag)
    texts = _texts(completions, prompts, prompt_texts, reasoning_tag, template_opens)
    return [float(_is_strict(text, tags)) for text in texts]


@Traits(reasoning_tag="reasoning_tag", answer_tag="answer_tag")
def soft_format(
    completions: Sequence[Completion],
    prompts: Prompts = None,
    prompt_texts: PromptTexts = None,
    *,
    reasoning_tag: str = "reasoning",
    answer_tag: str = "answer",
    template_opens: bool | None = None,
    **_: Any,
) -> list[float]:
    """1 if a reasoning section is followed by an answer section, whatever stands around them."""
    tags = _tags(reasoning_tag, answer_tag)
    texts = _texts(completions, prompts, prompt_texts, reasoning_tag, template_opens)
    return [float(_is_soft(text, tags)) for text in texts]


@Traits(reasoning_tag="reasoning_tag", answer_tag="answer_tag")
def incremental_format(
    completions: Sequence[Completion],
    prompts: Prompts = None,
    prompt_texts: PromptTexts = None,
    *,
    reasoning_tag: str = "reasoning",
    answer_tag: str = "answer",
    template_opens: bool | None = None,
    **_: Any,
) -> list[float]:
    """0.2 for each of the four tags that appears once and in order, and 0.2 more for the strict format."""
    tags = _tags(reasoning_tag, answer_tag)
    texts = _texts(completions, prompts, prompt_texts, reasoning_tag, template_opens)
    return [(_tags_in_order(text, tags) + _is_strict(text, tags)) / 5 for text in texts]


@Traits(answer_tag="answer_tag")
def integer(
    completions: Sequence[Completion],
    finish_reasons: FinishReasons = None,
    *,
    reasoning_tag: str = "reasoning",
    answer_tag: str = "answer",
    **_: Any,
) -> list[float]:
    """1 if the tagged answer is one integer in ASCII digits. Drafts in the reasoning do not count."""
    check_tags(reasoning_tag=reasoning_tag, answer_tag=answer_tag)

    def score(completion: Completion, is_cut: bool) -> float:
        final, unclosed = outside_reasoning(text_of(completion), {reasoning_tag, "think", "thinking"} - {answer_tag})
        # In a finished text, only the reasoning's closing tag was forgotten. In one that was cut off, it is a draft.
        found = tagged(final, answer_tag) or ([] if is_cut else tagged(unclosed, answer_tag))
        answers = {answer.strip() for answer in found}
        return float(len(answers) == 1 and re.fullmatch(r"[+-]?[0-9]+", answers.pop()) is not None)

    return list(map(score, completions, cut_off(finish_reasons, len(completions))))


def _tags(reasoning: str, answer: str) -> list[str]:
    check_tags(reasoning_tag=reasoning, answer_tag=answer)
    return [f"<{reasoning}>", f"</{reasoning}>", f"<{answer}>", f"</{answer}>"]


def _texts(
    completions: Sequence[Completion], prompts: Prompts, prompt_texts: PromptTexts, tag: str, opens: bool | None
) -> list[str]:
    opened = opened_by_prompts(f"<{tag}>", len(completions), prompts, prompt_texts, opens)
    # Parsed reasoning is the reasoning section, unless the content has one of its own.
    texts = (text_of(item) if f"<{tag}>" in text_of(item) else as_written(item, tag) for item in completions)
    return [with_opening(text, tag, is_open) for text, is_open in zip(texts, opened, strict=True)]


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
