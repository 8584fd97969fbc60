"""A reward for the right final answer."""

import string
from collections.abc import Mapping, Sequence
from typing import Any

from .._checker import Budget, seconds_needed
from .._reasoning import Prompts, PromptTexts, opened_by_prompts, outside_reasoning, parsed_reasoning
from .._text import Completion, FinishReasons, check_tags, cut_off, tagged, text_of
from .._traits import Traits
from .answers import Answer, closed_answers, stated_answers
from .gold import ExpressionGold, Gold, NumberGold, read_gold
from .retractions import is_taken_back

_MOST_WORDINGS = 8  # of one answer in one completion; each may take a check of its own


@Traits(checks_answer=True, gold_column="column")
def correctness(
    completions: Sequence[Completion],
    prompts: Prompts = None,
    prompt_texts: PromptTexts = None,
    finish_reasons: FinishReasons = None,
    *,
    column: str = "answer",
    answer_tag: str = "answer",
    reasoning_tag: str = "reasoning",
    **columns: Any,
) -> list[float | None]:
    """1 if the final answer equals the gold one in `column`, else 0. None where the gold answer is unreadable.

    The final answer is read from tags, `\\boxed`, `####`, "Answer:" or "the answer is", and otherwise is the last
    number. Reasoning sections are not read. A completion that gives two different answers, or takes its answer
    back, is wrong. One that was cut off scores only by a closed tag or box. The gold answer is a number, an
    expression, a choice letter, a short text, or a list of these.
    """
    check_tags(answer_tag=answer_tag)
    check_tags(reasoning_tag=reasoning_tag)
    if column not in columns:
        raise ValueError(f"the data has no column {column!r}; name the one with the gold answers in args.column")
    tags = {reasoning_tag, "think", "thinking"} - {answer_tag}
    opened = [opened_by_prompts(f"<{tag}>", len(completions), prompts, prompt_texts) for tag in tags]
    scores: list[float | None] = []
    cut = cut_off(finish_reasons, len(completions))
    for completion, value, is_cut, *is_open in zip(completions, columns[column], cut, *opened, strict=True):
        text, unclosed = outside_reasoning(text_of(completion), tags, any(is_open) and not parsed_reasoning(completion))
        if not is_cut and tagged(unclosed, answer_tag) and not tagged(text, answer_tag):
            text = unclosed  # only the closing tag was forgotten
        is_right = _is_right_so_far if is_cut else _is_right
        golds, budget = read_gold(value, answer_tag), Budget()
        scores.append(float(any(is_right(text, gold, answer_tag, budget) for gold in golds)) if golds else None)
    return scores


def _check_row(row: Mapping[str, Any], *, column: str = "answer", answer_tag: str = "answer", **_: Any) -> str | None:
    readable = read_gold(row.get(column), answer_tag)
    return None if readable else f"the gold answer in column {column!r} is empty or unreadable"


correctness.check_row = _check_row  # type: ignore[attr-defined]
correctness.seconds_needed = seconds_needed  # type: ignore[attr-defined]


def _is_right(text: str, gold: Gold, tag: str, budget: Budget) -> bool:
    numeric = isinstance(gold, NumberGold)
    if not (stated := stated_answers(text, tag, numeric)):
        return gold.is_concluded(text, budget) and (numeric or not is_taken_back(text, gold, budget))
    return _all_state(stated, gold, budget) and not is_taken_back(_onward(text, stated, tag), gold, budget)


def _is_right_so_far(text: str, gold: Gold, tag: str, budget: Budget) -> bool:
    """For a text that was cut off. Where it happens to end is no conclusion, and its last word may be half of one."""
    if not (stated := closed_answers(text, tag, isinstance(gold, NumberGold))):
        return False
    onward = _onward(text, stated, tag).rstrip(string.ascii_letters + string.digits)
    return _all_state(stated, gold, budget) and not is_taken_back(onward, gold, budget, finished=False)


def _onward(text: str, stated: list[Answer], tag: str) -> str:
    return text[stated[-1].start :].replace(f"</{tag}>", "\n")


def _all_state(stated: list[Answer], gold: Gold, budget: Budget) -> bool:
    answers = list(dict.fromkeys(answer.text.strip() for answer in stated))
    if len(answers) > _MOST_WORDINGS:
        return False
    if all(gold.is_stated(answer, budget) for answer in answers):
        return True
    # The members of a set may be boxed one by one.
    has_members = isinstance(gold, ExpressionGold) and "," in gold.text
    return has_members and len(answers) > 1 and gold.is_stated(", ".join(answers), budget)
