"""Picking the number that a piece of text gives as its result, if it commits to one."""

import re
from itertools import dropwhile, pairwise

from . import mentions
from .numerals import Number, is_conversion, last_numbers, normalize_numerals, spelled_to_digits, unit_of
from .wording import CONCLUSION, REASON, SENTENCE_END, has_hedge

_MAX_NUMBERS, _MAX_LENGTH = 50, 3000
_CLAUSE = re.compile(r"([,;\n]\s|\n|\. |\b(?:or|and)\b)")
_CALCULATION = re.compile(r"[-+*/x\xd7÷][ ($]*\.?\d[^=\n]{0,60}=")
_CONDITION = re.compile(r"\b(?:if|for|with|at|using) [a-z] ?=")


def stated_number(answer: str) -> Number | None:
    """Return the number that a marked answer gives.

    Units, working and context (`9 * 2 = 18 pens, for 3 days`) are allowed. A second candidate (`17 or 18`) gives None.
    """
    text = spelled_to_digits(normalize_numerals(answer[:_MAX_LENGTH]).strip())
    if re.search(r"\d", answer[_MAX_LENGTH:]) or len(last_numbers(text, _MAX_NUMBERS)) in (0, _MAX_NUMBERS):
        return None
    text = _from_solution(_from_last_calculation(text))
    claim = _reduce_equations(_claim(text))
    chosen = _choose(last_numbers(claim, _MAX_NUMBERS))
    if not chosen:
        return None
    # What follows the claim may explain it, but not offer another value.
    everything = last_numbers(_reduce_equations(text), _MAX_NUMBERS)
    later = dropwhile(lambda number: not number.equals(chosen), everything)
    if any(mentions.is_offered(number) and not number.equals(chosen) for number in later):
        return None
    for one, other in pairwise(everything):
        is_rival = mentions.is_bare(other) or mentions.is_correction(other) or mentions.is_alternative(one, other)
        if is_rival and not (one.equals(chosen) and other.equals(chosen)):
            return None
    return chosen


def final_number(text: str) -> Number | None:
    """Return the last number, unless it is denied, is a bound or an operand, or ends a list of candidates."""
    last_digit = re.search(r"[\d¼-¾⅐-⅞]", text[::-1])
    end = len(text) - (last_digit.start() if last_digit else 0)
    numbers = last_numbers(normalize_numerals(text[max(0, end - _MAX_LENGTH) : end + _MAX_LENGTH]), 3)
    if not numbers or mentions.is_denied(numbers[-1]) or not mentions.stands_alone(numbers[-1]):
        return None
    last = numbers[-1]
    if len(numbers) > 1 and not last.equals(numbers[-2]):
        previous = numbers[-2]
        continues = mentions.is_listed(previous) and (len(numbers) == 2 or not previous.equals(numbers[0]))
        if (
            (mentions.is_listed(last) and continues)
            or mentions.is_joined(last)
            or mentions.is_alternative(previous, last)
        ):
            return None
    return last


def _from_last_calculation(text: str) -> str:
    """Drop the working before the result. A calculation that explains an earlier number is left in place."""
    calculations = list(_CALCULATION.finditer(text))
    if not calculations or has_hedge(text):
        return text
    earlier = re.sub(r"^\D*", "", text[: calculations[0].start()])
    result = text[calculations[-1].end() :]
    explains = REASON.search(earlier) or SENTENCE_END.search(earlier) or re.fullmatch(r"[^=(]*[^-+*/ ] ?\(.*", earlier)
    return text if explains or not re.match(r"\W*\d", result) else result


def _from_solution(text: str) -> str:
    """Keep only the value in `Dividing by 2, we get s = 8`, unless a result was given before the equation."""
    head, _, value = text.partition("=")
    numbers = last_numbers(head, _MAX_NUMBERS)
    if not numbers or "=" in value or not re.match(r"[ $*-]*\d", value) or not re.search(r"\b[a-zA-Z]+ ?$", head):
        return text
    given = _opens_text(numbers[0]) or any(
        mentions.is_named(number) or mentions.is_outcome(number) for number in numbers
    )
    return text if given or has_hedge(text) or REASON.search(numbers[-1].after) or _CONDITION.search(text) else value


def _opens_text(first: Number) -> bool:
    """Whether no word precedes the first number, other than a qualifier such as "about"."""
    before = re.sub(r"(?i)\b(?:about|approximately|exactly|roughly|just|only)\b", "", first.before)
    return not re.search(r"\w\w", before)


def _claim(text: str) -> str:
    """Return the part that gives the result: the opening if it is a number, and otherwise the conclusion."""
    leads = _opens_text(last_numbers(text, _MAX_NUMBERS)[0])
    conclusion = CONCLUSION.split(text)[-1]
    if re.search(r"\d", conclusion) and (not leads or "=" in text.partition(",")[0]):
        text = conclusion
    first = next(re.finditer(r"\d", text)).start()
    ends = [REASON.search(text, first), re.compile(r"≈| \((?=[^)]{0,40}[^\d)])").search(text, first)]
    ends.append(_CONDITION.search(text, first))
    line = text[first:].partition("\n")[0]
    if leads and "=" not in line:
        ends.append(SENTENCE_END.search(text, first))
    ends_at = (end.start() for end in ends if end and not _is_working(text[first : end.start()], text[end.start() :]))
    return text[: min(ends_at, default=None)]


def _is_working(head: str, rest: str) -> bool:
    """Whether the result is still to come, as it is in `2 * (4 + 5) = 18` and `54 / 3.01 ≈ 18`."""
    return rest[:1] in "≈ " and re.search(r"[-+*\xd7÷^]", head.rpartition("=")[2].replace("**", "")) is not None


def _reduce_equations(text: str) -> str:
    """Replace each equation with its result, which is the last side that is not a calculation."""

    def result(clause: str) -> str:
        sides = re.split(r"(?<![<>!])[=≈]", clause)
        if len(sides) == 1 or not any(map(mentions.is_calculated, last_numbers(sides[-1], _MAX_NUMBERS)[1:2])):
            return sides[-1]
        return next((side for side in reversed(sides) if len(last_numbers(side, 2)) == 1), clause)

    return "".join(map(result, _CLAUSE.split(text)))


def _candidates(numbers: list[Number]) -> list[int]:
    """Return the indices of the numbers that may be the result. Only bold type or wording favours a number."""
    offered = [i for i, number in enumerate(numbers) if not mentions.is_denied(number)]
    bold = [i for i in offered if numbers[i].before.rstrip("$€£¥").endswith("**") and numbers[i].before.strip("*$ ")]
    named = [i for i in offered if mentions.is_named(numbers[i])]
    main = [i for i in offered if i in named or not mentions.is_context(numbers[i])]
    marked = [i for i in main if i in named or mentions.is_outcome(numbers[i]) or (i == 0 and _opens_text(numbers[0]))]
    if bold or not marked:
        return bold or offered
    return [i for i in main if i >= marked[0]]


def _choose(numbers: list[Number]) -> Number | None:
    """Return the first candidate, provided that the others only repeat it or convert it to another unit."""
    main = _candidates(numbers)
    if not main:
        return None
    chosen = numbers[main[0]]
    for i in main:
        number = numbers[i]
        converted = has_hedge(number.before) and is_conversion(unit_of(chosen.after), unit_of(number.after))
        joined = any(mentions.is_joined(numbers[j]) for j in (i, i + 1) if 0 < j < len(numbers))
        if joined or not (mentions.stands_alone(number) and (converted or number.equals(chosen))):
            return None
    return chosen
