"""Detecting that a completion takes its answer back."""

import re

from .._checker import CpuBudget
from .answers import phrase_answers
from .gold import ChoiceGold, Gold, NumberGold
from .letters import stated_letter
from .wording import ALSO_POSSIBLE, sentences

_NEAR = 200  # Beyond this many characters, everyday words such as "actually" are about something else.
_MAX_RESTATEMENTS = 8
_NEXT_QUESTION = re.compile(r"\n[#* ]{0,6}(?:Q|Question|Problem)(?: \d{1,3})?\*{0,2}:")
_OPENING = r"(?<=[-.,;!?(}\n—])[ *_$]{0,4}+(?:(?:hm+|oh|but|no)[,.]{0,3} ){0,3}"
_WRONG = r"(?:that|this|it)(?: answer)?(?:'s| is| was)(?: wrong| incorrect|(?: not|n't) (?:right|correct))"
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


def is_retracted(tail: str, gold: Gold, budget: CpuBudget, finished: bool = True) -> bool:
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
    if not isinstance(gold, NumberGold | ChoiceGold):
        return False
    later = {answer.text for answer in phrase_answers(tail, isinstance(gold, NumberGold))}
    if isinstance(gold, ChoiceGold):
        return not {stated_letter(answer) for answer in later} <= {gold.letter, None}
    return len(later) > _MAX_RESTATEMENTS or not all(gold.is_stated(answer, budget) for answer in later)
