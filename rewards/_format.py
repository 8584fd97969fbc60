"""Rewards for the shape `<reasoning>…</reasoning><answer>…</answer>`.

`template_opens` says whether the prompt already ends with the opening reasoning tag. By default the prompt tells.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

from ._reasoning import Prompts, PromptTexts, as_written, final_turns_opened, outside_reasoning, with_opening
from ._text import Completion, FinishReasons, cut_off, final_turns, tagged, text_of, validate_tags
from ._traits import Traits


def _format_reward(score: Callable[[str, list[str]], float]) -> Callable[..., list[float]]:
    """Turn a function of one text and the four tags into a reward function of the same name."""

    def reward(
        completions: Sequence[Completion],
        prompts: Prompts = None,
        prompt_texts: PromptTexts = None,
        finish_reasons: FinishReasons = None,
        *,
        reasoning_tag: str = "reasoning",
        answer_tag: str = "answer",
        template_opens: bool | None = None,
        **_: Any,
    ) -> list[float]:
        validate_tags(reasoning_tag=reasoning_tag, answer_tag=answer_tag)
        tags = [f"<{reasoning_tag}>", f"</{reasoning_tag}>", f"<{answer_tag}>", f"</{answer_tag}>"]
        opened = final_turns_opened(tags[0], completions, prompts, prompt_texts, template_opens)
        scores = []
        for completion, is_open in zip(final_turns(completions, finish_reasons), opened, strict=True):
            text = text_of(completion)
            if tags[0] not in text:  # Parsed reasoning counts as the section, unless the content has its own.
                text = as_written(completion, reasoning_tag)
            scores.append(score(with_opening(text, reasoning_tag, is_open), tags))
        return scores

    # functools.wraps would also copy the signature, from which the reward pool reads the options.
    reward.__name__ = reward.__qualname__ = score.__name__
    reward.__doc__ = score.__doc__
    return Traits(reasoning_tag="reasoning_tag", answer_tag="answer_tag")(reward)


@_format_reward
def strict_format(text: str, tags: list[str]) -> float:
    """1 if the completion is a reasoning section, then an answer section, and nothing else."""
    return float(_is_strict(text, tags))


@_format_reward
def soft_format(text: str, tags: list[str]) -> float:
    """1 if a reasoning section is followed by an answer section, whatever stands around them."""
    pieces = _pieces(text, tags)
    return float(pieces is not None and bool(pieces[1] and pieces[3]))


@_format_reward
def incremental_format(text: str, tags: list[str]) -> float:
    """0.2 for each of the four tags that appears once and in order, and 0.2 more for the strict format."""
    in_order, position = 0, -1
    for tag in tags:
        if text.count(tag) == 1 and text.index(tag) > position:
            in_order += 1
            position = text.index(tag)
    return (in_order + _is_strict(text, tags)) / 5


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
    validate_tags(reasoning_tag=reasoning_tag, answer_tag=answer_tag)

    def score(completion: Completion, is_cut: bool) -> float:
        final, unclosed = outside_reasoning(text_of(completion), {reasoning_tag, "think", "thinking"} - {answer_tag})
        # An answer in unclosed reasoning counts if the text finished. If the text was cut off, it is only a draft.
        found = tagged(final, answer_tag) or ([] if is_cut else tagged(unclosed, answer_tag))
        answers = {answer.strip() for answer in found}
        return float(len(answers) == 1 and re.fullmatch(r"[+-]?[0-9]+", answers.pop()) is not None)

    return list(map(score, final_turns(completions, finish_reasons), cut_off(finish_reasons, len(completions))))


def _pieces(text: str, tags: list[str]) -> list[str] | None:
    """Return the five stretches of text before, between and after the tags, or None if a tag is missing."""
    pieces = []
    for tag in tags:
        before, found, text = text.partition(tag)
        if not found:
            return None
        pieces.append(before.strip())
    return [*pieces, text.strip()]


def _is_strict(text: str, tags: list[str]) -> bool:
    filled = [bool(piece) for piece in _pieces(text, tags) or []]
    return filled == [False, True, False, True, False] and all(text.count(tag) == 1 for tag in tags)
