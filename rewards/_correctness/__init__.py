"""A reward for a final answer that is right, and that the completion does not take back.

gold         holds the kinds of gold answer, which decide how a completion is read
gold_reader  reads a gold answer as one of those kinds
answers      finds the answers that a completion marks, with tags, a box or a label
claims       picks the number that a sentence gives as its result
numerals     parses numbers
units        reads and compares their units
expressions  extracts mathematical expressions, and decides how to compare them
latex        normalises an expression, and sets its units and remarks apart
names        matches named values with unnamed ones
intervals    writes inequalities and set-builder notation as intervals
check_maths  compares two expressions, in a subprocess
choices      reads choice letters
words        compares short texts
wording      holds the patterns for hedges, sentences and markup that the others share
"""

import re
import string
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

from .._checker import CpuBudget, seconds_needed
from .._reasoning import Prompts, PromptTexts, final_turns_opened, outside_reasoning, parsed_reasoning
from .._text import Completion, FinishReasons, cut_off, final_turns, tagged, text_of, validate_tags
from .._traits import Traits
from .answers import AnswerSpan, IsChoice, closed_answers, labelled_answers, phrase_answers, stated_answers
from .choices import declared_letters, mentions_letter, stated_letter
from .expressions import is_unparsable
from .gold import ChoiceGold, ExpressionGold, Gold, NumberGold, OptionGold
from .gold_reader import is_plainly_readable, is_readable, read_gold
from .wording import ALSO_POSSIBLE, WRONG, sentences

_MAX_WORDINGS = 8  # Each different wording of the answer in a completion may need a check of its own.
_NEAR = 200  # Beyond this many characters, everyday words such as "actually" are about something else.
_MAX_RESTATEMENTS = 8
_MAX_PARSED_ROWS = 1000
_NEXT_QUESTION = re.compile(r"\n[#* ]{0,6}(?:Q|Question|Problem)(?: \d{1,3})?\*{0,2}:")
_OPENING = r"(?<=[-.,;!?(}\n—])[ *_$]{0,4}+(?:(?:hm+|oh|but|no)[,.]{0,3} ){0,3}"
_WRONG = rf"(?:that|this|it)(?: answer)?(?:'s| is| was){WRONG}"
_DISOWNED = (
    r"(?<!if )(?<!whether )\b(?:i(?:'ve| have)? made an? (?:mistake|error)|i was wrong|i take (?:that|it) back"
    r"|just kidding|scratch that|my mistake)\b"
)
_DOUBT = re.compile(rf"{_OPENING}(?:wait(?! for| until)|oops|correction|on second thoughts?)\b|{_DISOWNED}", re.I)
_NEAR_DOUBT = re.compile(
    rf"{_OPENING}(?:actually\b|(?:sorry|no)[,:]|i meant?\b)|{ALSO_POSSIBLE}"
    r"|(?<=[.!?\n])[ *]{0,4}+(?:(?:or|maybe|perhaps|alternatively),? |it is |it's ){1,3}"
    r"\W{0,3}(?-i:[A-Z\d]\w*+(?:[.,]\d++)*+(?![ ']\w))"
    rf"|\A\s*+[^.\n]*+[.\s]++(?:but |no, )?(?={_WRONG})",
    re.I,
)
_REJECTION = re.compile(rf"(?<!if )(?<!whether )\b{_WRONG}|{_DISOWNED}", re.I)
_FILLER = re.compile(
    r"\W*+(?:(?:hm+|oh|but|wait|actually|yes|let(?: me|'s) (?:double.|re-?)?(?:check|verify)(?: that| this| again)?"
    r"|(?:that|it)(?:'s| is) (?:right|correct)\W*+$)(?!\w)\W*+)*+",
    re.I,
)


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
    validate_tags(answer_tag=answer_tag)
    validate_tags(reasoning_tag=reasoning_tag)
    if column not in columns:
        raise ValueError(f"the data has no column {column!r}; name the one with the gold answers in args.column")
    tags = {reasoning_tag, "think", "thinking"} - {answer_tag}
    opened = [final_turns_opened(f"<{tag}>", completions, prompts, prompt_texts) for tag in tags]
    scores: list[float | None] = []
    answers, cut = final_turns(completions, finish_reasons), cut_off(finish_reasons, len(completions))
    for completion, value, is_cut, *is_open in zip(answers, columns[column], cut, *opened, strict=True):
        text, unclosed = outside_reasoning(text_of(completion), tags, any(is_open) and not parsed_reasoning(completion))
        if not is_cut and tagged(unclosed, answer_tag) and not tagged(text, answer_tag):
            text = unclosed  # The model only forgot to close its reasoning.
        is_right = _is_right_so_far if is_cut else _is_right
        golds = read_gold(value, answer_tag)
        budget = CpuBudget()
        matches = any(is_right(text, gold, answer_tag, budget) for gold in golds)
        scores.append(float(matches) if matches or is_readable(golds) else None)
    return scores


def _check_row(row: Mapping[str, Any], *, column: str = "answer", answer_tag: str = "answer", **_: Any) -> str | None:
    if is_plainly_readable(row.get(column), answer_tag):
        return None
    golds = read_gold(row.get(column), answer_tag)
    if is_readable(golds):
        return None
    cause = "is prose that marks no answer with \\boxed{} or ####" if golds else "is empty or unreadable"
    return f"the gold answer in column {column!r} {cause}"


def _warn_about(
    rows: Mapping[str, Mapping[str, Any]], *, column: str = "answer", answer_tag: str = "answer", **_: Any
) -> str | None:
    """Name the gold answers that math-verify cannot parse. It is slow, so it reads only the first rows."""
    places, checked, budget = [], 0, CpuBudget()
    for where, row in islice(rows.items(), _MAX_PARSED_ROWS):
        if budget.seconds <= 0:
            break
        checked += 1
        golds = read_gold(row.get(column), answer_tag)
        if golds and all(isinstance(gold, ExpressionGold) and is_unparsable(gold.text, budget) for gold in golds):
            places.append(where)
    if not places:
        return None
    return (
        f"math-verify cannot parse the gold answer in {len(places)} of the first {checked} rows "
        f"({'; '.join(places[:5])}), so only an answer that is written in the same way will score there"
    )


correctness.warn_about = _warn_about  # type: ignore[attr-defined]
correctness.check_row = _check_row  # type: ignore[attr-defined]
correctness.seconds_needed = seconds_needed  # type: ignore[attr-defined]


def _is_right(text: str, gold: Gold, tag: str, budget: CpuBudget) -> bool:
    numeric = isinstance(gold, NumberGold)
    stated = stated_answers(text, tag, numeric, _choice_test(gold))
    if not stated:
        return gold.is_concluded(text, budget) and (numeric or not _is_retracted(text, gold, budget))
    return _all_match(stated, gold, budget) and not _is_retracted(_from_last_answer(text, stated, tag), gold, budget)


def _is_right_so_far(text: str, gold: Gold, tag: str, budget: CpuBudget) -> bool:
    """Judge a text that was cut off. Its end is not a conclusion, and its last word may be incomplete."""
    stated = closed_answers(text, tag, isinstance(gold, NumberGold), _choice_test(gold))
    if not stated:
        return False
    tail = _from_last_answer(text, stated, tag).rstrip(string.ascii_letters + string.digits)
    return _all_match(stated, gold, budget) and not _is_retracted(tail, gold, budget, finished=False)


def _choice_test(gold: Gold) -> IsChoice:
    return mentions_letter if isinstance(gold, ChoiceGold) else None


def _from_last_answer(text: str, stated: list[AnswerSpan], tag: str) -> str:
    return text[stated[-1].start :].replace(f"</{tag}>", "\n")


def _all_match(stated: list[AnswerSpan], gold: Gold, budget: CpuBudget) -> bool:
    answers = list(dict.fromkeys(answer.text.strip() for answer in stated))
    if len(answers) > _MAX_WORDINGS:
        return False
    if all(gold.is_stated(answer, budget) for answer in answers):
        return True
    # The members of a set may be boxed one by one.
    has_members = isinstance(gold, ExpressionGold) and re.search(r"[,;±]|\\pm|\b(?:or|and)\b", gold.text) is not None
    return has_members and len(answers) > 1 and gold.is_stated(", ".join(answers), budget)


def _is_retracted(tail: str, gold: Gold, budget: CpuBudget, finished: bool = True) -> bool:
    """Whether the text from the last answer onward gives another answer, or doubts it without confirming it."""
    tail = _NEXT_QUESTION.split(tail, maxsplit=1)[0].replace("\u2019", "'")
    if _answers_again(tail, gold, budget):
        return True
    doubts = [doubt.start() for doubt in (_DOUBT.search(tail), _NEAR_DOUBT.search(tail[:_NEAR])) if doubt]
    if not doubts:
        return False
    rest = tail[min(doubts) :]
    if rejections := list(_REJECTION.finditer(rest)):
        if not finished:
            return True
        rest = rest[rejections[-1].end() :]
    if isinstance(gold, NumberGold):
        if re.search(r"\d", rest):
            return not gold.is_concluded(rest, budget)
        return bool(rejections or re.search(ALSO_POSSIBLE, rest, re.I))
    remarks = [part for sentence in sentences(rest) if (part := _without_filler(sentence))]
    if not remarks:
        return bool(rejections)
    last = phrase_answers(remarks[-1], False)
    return not (gold.is_stated(last[-1].text, budget) if last else gold.is_concluded(remarks[-1], budget))


def _without_filler(sentence: str) -> str:
    filler = _FILLER.match(sentence)
    return sentence[filler.end() :] if filler and re.search(r"\w", filler[0]) else sentence


def _answers_again(tail: str, gold: Gold, budget: CpuBudget) -> bool:
    """Whether a different answer follows. A text answer cannot be told from a remark, so it is not checked."""
    if not isinstance(gold, NumberGold | ChoiceGold | OptionGold):
        return False
    later = {answer.text for answer in labelled_answers(tail, isinstance(gold, NumberGold))}
    if not isinstance(gold, NumberGold):
        return not {*map(stated_letter, later), *declared_letters(tail, after_answer=True)} <= {gold.letter, None}
    return len(later) > _MAX_RESTATEMENTS or not all(gold.is_stated(answer, budget) for answer in later)
