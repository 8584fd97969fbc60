"""A reward for the right final answer."""

import math
import re
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

from ._answers import stated_answers
from ._numbers import numbers_in, without_numbers
from ._text import Completion, text_of

_DECORATION = " \t\r\n*_`\"'$€£¥%."
_LATEX_TEXT = re.compile(r"\\(?:text|textbf|mathrm|mathbf)\{([^{}]{0,200})\}")
_OPERATOR = re.compile(r"[\^√π²³]|\\(?:sqrt|pi|[dt]?frac)")


def correctness(
    completions: Sequence[Completion], *, column: str = "answer", answer_tag: str = "answer", **columns: Any
) -> list[float | None]:
    """1 if the final answer equals the gold one in `column`, else 0. None where the gold answer is empty.

    The final answer is read from tags, `\\boxed`, `####` or "Answer:", and otherwise is the last number. Numbers are
    compared by value and anything else as text. A completion that gives two different answers is wrong.
    """
    if column not in columns:
        raise ValueError(f"the data has no column {column!r}; name the one with the gold answers in args.column")
    golds = (_read_gold(value, answer_tag) for value in columns[column])
    return [
        None if gold is None else float(_is_right(text_of(completion), gold, answer_tag))
        for completion, gold in zip(completions, golds, strict=True)
    ]


def _check_row(row: Mapping[str, Any], *, column: str = "answer", answer_tag: str = "answer") -> str | None:
    readable = _read_gold(row.get(column), answer_tag) is not None
    return None if readable else f"the gold answer in column {column!r} is empty or unreadable"


correctness.check_row = _check_row  # type: ignore[attr-defined]


def _read_gold(value: object, tag: str) -> Fraction | str | None:
    if not isinstance(value, str | int | float) or (isinstance(value, float) and not math.isfinite(value)):
        return None
    text = _bare((stated_answers(str(value), tag) or [str(value)])[-1])
    numbers = numbers_in(text)
    if len(numbers) == 1 and not without_numbers(text).strip(_DECORATION):
        return numbers[0]
    return _as_text(text) or None


def _is_right(text: str, gold: Fraction | str, tag: str) -> bool:
    answers = stated_answers(text, tag)
    if isinstance(gold, str):
        return all(_as_text(answer) == gold for answer in answers or [text])
    if not answers:
        return numbers_in(text)[-1:] == [gold]
    return all(_states_number(answer, gold) for answer in answers)


def _states_number(answer: str, gold: Fraction) -> bool:
    """Units and working (`9 * 2 = 18 pens`) are fine; a second candidate (`17 or 18`, `x = 17 or x = 18`) is not."""
    results = [claim.rpartition("=")[2] for claim in re.split(r"\bor\b", answer)]
    return {number for result in results for number in numbers_in(result)} == {gold} and not any(
        _OPERATOR.search(without_numbers(result)) for result in results
    )


def _bare(text: str) -> str:
    return _LATEX_TEXT.sub(r"\1", text).strip()


def _as_text(answer: str) -> str:
    text = "".join(_bare(answer).strip(_DECORATION).casefold().split())
    return text.strip("()") if re.fullmatch(r"\(?[a-z]\)", text) else text  # a choice letter: (B) or B)
