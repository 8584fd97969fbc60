"""Which number a piece of text gives as its result, if it commits to one."""

import re
from itertools import dropwhile, pairwise

from .mentions import (
    is_alternative,
    is_bare,
    is_calculated,
    is_context,
    is_correction,
    is_denied,
    is_joined,
    is_listed,
    is_named,
    is_offered,
    is_outcome,
    stands_alone,
)
from .numerals import Number, in_digits, is_conversion, last_numbers, plain, unit_of
from .wording import CONCLUSION, REASON, SENTENCE_END, hedges

_MOST_NUMBERS, _MAX_LENGTH = 50, 3000
_CLAUSE = re.compile(r"([,;\n]\s|\n|\. |\b(?:or|and)\b)")
_CALCULATION = re.compile(r"[-+*/x\xd7÷][ ($]*\.?\d[^=\n]{0,60}=")
_CONDITION = re.compile(r"\b(?:if|for|with|at|using) [a-z] ?=")


def stated_number(answer: str) -> Number | None:
    """Units, working and context (`9 * 2 = 18 pens, for 3 days`) are fine. A second candidate (`17 or 18`) is not."""
    text = in_digits(plain(answer[:_MAX_LENGTH]).strip())
    if re.search(r"\d", answer[_MAX_LENGTH:]) or len(last_numbers(text, _MOST_NUMBERS)) in (0, _MOST_NUMBERS):
        return None
    text = _from_solution(_from_last_calculation(text))
    claim = _results(_claim(text))
    if not (chosen := _choose(last_numbers(claim, _MOST_NUMBERS))):
        return None
    # What follows the claim may explain it, but not offer another value.
    everything = last_numbers(_results(text), _MOST_NUMBERS)
    later = dropwhile(lambda number: not number.equals(chosen), everything)
    if any(is_offered(number) and not number.equals(chosen) for number in later):
        return None
    for one, other in pairwise(everything):
        is_rival = is_bare(other) or is_correction(other) or is_alternative(one, other)
        if is_rival and not (one.equals(chosen) and other.equals(chosen)):
            return None
    return chosen


def final_number(text: str) -> Number | None:
    """The last number, unless it is denied, is a bound or an operand, or ends a list of candidates."""
    end = len(text) - (digit.start() if (digit := re.search(r"[\d¼-¾⅐-⅞]", text[::-1])) else 0)
    numbers = last_numbers(plain(text[max(0, end - _MAX_LENGTH) : end + _MAX_LENGTH]), 3)
    if not numbers or is_denied(last := numbers[-1]) or not stands_alone(last):
        return None
    if len(numbers) > 1 and not last.equals(previous := numbers[-2]):
        continues = is_listed(previous) and (len(numbers) == 2 or not previous.equals(numbers[0]))
        if (is_listed(last) and continues) or is_joined(last) or is_alternative(previous, last):
            return None
    return last


def _from_last_calculation(text: str) -> str:
    """The text from the result of its working on. A calculation that explains an earlier number is left in place."""
    calculations = list(_CALCULATION.finditer(text))
    if not calculations or hedges(text):
        return text
    earlier = re.sub(r"^\D*", "", text[: calculations[0].start()])
    result = text[calculations[-1].end() :]
    explains = REASON.search(earlier) or SENTENCE_END.search(earlier) or re.fullmatch(r"[^=(]*[^-+*/ ] ?\(.*", earlier)
    return text if explains or not re.match(r"\W*\d", result) else result


def _from_solution(text: str) -> str:
    """The value in `Dividing by 2, we get s = 8`. A result that was given before the equation is left in place."""
    head, _, value = text.partition("=")
    numbers = last_numbers(head, _MOST_NUMBERS)
    if not numbers or "=" in value or not re.match(r"[ $*-]*\d", value) or not re.search(r"\b[a-zA-Z]+ ?$", head):
        return text
    given = _leads(numbers[0]) or any(is_named(number) or is_outcome(number) for number in numbers)
    return text if given or hedges(text) or REASON.search(numbers[-1].after) or _CONDITION.search(text) else value


def _leads(first: Number) -> bool:
    return not re.search(
        r"\w\w", re.sub(r"(?i)\b(?:about|approximately|exactly|roughly|just|only)\b", "", first.before)
    )


def _claim(text: str) -> str:
    """The part that gives the result: the opening if that is a number, and otherwise the conclusion."""
    leads = _leads(last_numbers(text, _MOST_NUMBERS)[0])
    if re.search(r"\d", conclusion := CONCLUSION.split(text)[-1]) and (not leads or "=" in text.partition(",")[0]):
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
    """In `2 * (4 + 5) = 18` and `54 / 3.01 ≈ 18` the result is yet to come."""
    return rest[:1] in "≈ " and re.search(r"[-+*\xd7÷^]", head.rpartition("=")[2].replace("**", "")) is not None


def _results(text: str) -> str:
    """Each equation reduced to its result: the last side that is no calculation."""

    def result(clause: str) -> str:
        sides = re.split(r"(?<![<>!])[=≈]", clause)
        if len(sides) == 1 or not any(map(is_calculated, last_numbers(sides[-1], _MOST_NUMBERS)[1:2])):
            return sides[-1]
        return next((side for side in reversed(sides) if len(last_numbers(side, 2)) == 1), clause)

    return "".join(map(result, _CLAUSE.split(text)))


def _candidates(numbers: list[Number]) -> list[int]:
    """The places of the numbers that may be the result. It takes a sign in its favour to prefer one to the others."""
    offered = [i for i, number in enumerate(numbers) if not is_denied(number)]
    bold = [i for i in offered if numbers[i].before.rstrip("$€£¥").endswith("**") and numbers[i].before.strip("*$ ")]
    named = [i for i in offered if is_named(numbers[i])]
    main = [i for i in offered if i in named or not is_context(numbers[i])]
    marked = [i for i in main if i in named or is_outcome(numbers[i]) or (i == 0 and _leads(numbers[0]))]
    if bold or not marked:
        return bold or offered
    return [i for i in main if i >= marked[0]]


def _choose(numbers: list[Number]) -> Number | None:
    main = _candidates(numbers)
    if not main:
        return None
    chosen = numbers[main[0]]
    for i in main:
        number = numbers[i]
        converted = hedges(number.before) and is_conversion(unit_of(chosen.after), unit_of(number.after))
        joined = any(is_joined(numbers[j]) for j in (i, i + 1) if 0 < j < len(numbers))
        if joined or not (stands_alone(number) and (converted or number.equals(chosen))):
            return None
    return chosen
