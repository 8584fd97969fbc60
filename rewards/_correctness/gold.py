"""Reading a gold answer. Its kind decides how a completion is read.

Each kind has two methods. `is_stated` judges an answer that the completion marked, and `is_concluded` judges a whole
completion that marks none.
"""

import re
from dataclasses import dataclass
from decimal import Decimal
from numbers import Real
from typing import Any

from .._checker import CpuBudget
from . import expressions
from .answers import closed_answers, stated_answers
from .claims import final_number, stated_number
from .numerals import UNITS, Number, last_numbers, normalize_numerals, unit_of
from .wording import without_markup, without_spaces
from .words import concludes_with_text, final_letter, normalize_text, stated_letter, states_text

_BLURRED = re.compile(r"[²³]|(?<!\d)\.(?=\d)|(?<=[a-zA-Z])'")
_CHOICE = re.compile(r"([A-Za-d])\.?|\(?([A-Za-z])\)(?:\.| +([^\W_].*))?")


@dataclass(frozen=True)
class NumberGold:
    number: Number

    def is_stated(self, answer: str, budget: CpuBudget) -> bool:
        if stated := stated_number(answer):
            return self._matches(stated) and not expressions.is_false_equation(answer, budget)
        value = self.number.value
        assert value is not None
        latex = f"{Decimal(value.numerator) / value.denominator:f}" if self.number.places >= 6 else str(value)
        return expressions.is_symbolic(answer) and expressions.same_expression(latex, answer, budget)

    def is_concluded(self, text: str, budget: CpuBudget) -> bool:
        if number := final_number(text):
            return self._matches(number)
        return not re.search(r"\d", text) and self._matches(stated_number(_last_answer(text, "answer")))

    def _matches(self, number: Number | None) -> bool:
        if number is None or not number.equals(self.number):
            return False
        expected, given = unit_of(self.number.after), unit_of(number.after)
        return not (expected and given) or (expected <= given and not (given - expected) & set("²³"))


@dataclass(frozen=True)
class ExpressionGold:
    text: str

    def is_stated(self, answer: str, budget: CpuBudget) -> bool:
        return self._same_text(answer) or expressions.same_expression(self.text, answer, budget)

    def is_concluded(self, text: str, budget: CpuBudget) -> bool:
        return self._same_text(text) or self.is_stated(expressions.final_expression(text), budget)

    def _same_text(self, answer: str) -> bool:
        """Compare as text, for gold answers that only look like mathematics. Keep `x²`, `.5` and `f'` distinct."""
        if normalize_text(answer) != normalize_text(self.text):
            return False
        return _BLURRED.findall(answer) == _BLURRED.findall(self.text) and not expressions.has_both_cases(self.text)


@dataclass(frozen=True)
class ChoiceGold:
    letter: str

    def is_stated(self, answer: str, budget: CpuBudget) -> bool:
        return stated_letter(answer) == self.letter

    def is_concluded(self, text: str, budget: CpuBudget) -> bool:
        return final_letter(text) == self.letter


@dataclass(frozen=True)
class TextGold:
    text: str

    def is_stated(self, answer: str, budget: CpuBudget) -> bool:
        return states_text(answer, self.text)

    def is_concluded(self, text: str, budget: CpuBudget) -> bool:
        return concludes_with_text(text, self.text)


Gold = NumberGold | ExpressionGold | ChoiceGold | TextGold


def read_gold(value: Any, tag: str) -> list[Gold]:
    """Return the accepted answers. There are none if the value is empty or unreadable."""
    if hasattr(value, "tolist") and not isinstance(value, Real):  # This covers arrays and numpy's bool.
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [gold for item in value for gold in read_gold(item, tag)]
    if isinstance(value, bool):
        return [TextGold(word) for word in (("true", "yes") if value else ("false", "no"))]
    if isinstance(value, Real | Decimal):
        return _from_number(value)
    return _from_solution(value, tag) if isinstance(value, str) else []


def _from_solution(text: str, tag: str) -> list[Gold]:
    """Read a worked solution. Several boxes mean all of their values, unless one is a choice letter."""
    marked = [answer.text for answer in closed_answers(text, tag, numeric=False) if "\\phantom" not in answer.text]
    members = list({without_spaces(member): member for member in map(_as_member, marked)}.values())
    if len(members) < 2:
        return _from_text(marked[-1] if marked else _last_answer(text, tag))
    letters = [member for member in members if re.fullmatch(r"\(?[A-E]\)?", without_markup(member).strip())]
    return _from_text(letters[0] if len(letters) == 1 else ", ".join(members))


def _as_member(answer: str) -> str:
    """Spell a number in one way, so that a repeat is recognised and it has no commas of its own."""
    match _from_text(answer):
        case [NumberGold(number)]:
            return str(number.value)
    return answer.strip().removeprefix("\\(").removesuffix("\\)")


def _last_answer(text: str, tag: str) -> str:
    return answers[-1].text if (answers := stated_answers(text, tag)) else text


def _from_number(value: Real | Decimal) -> list[Gold]:
    try:
        # A float's last digits are noise: 0.1 + 0.2 means 0.3.
        text = f"{value:.15g}" if isinstance(value, float) and not value.is_integer() else str(value)
    except ValueError:  # str() refuses an int of thousands of digits.
        return []
    return [gold for gold in _from_text(text) if isinstance(gold, NumberGold)]


def _from_text(text: str) -> list[Gold]:
    numbers = last_numbers(normalize_numerals(text), 2)
    if len(numbers) == 1 and not numbers[0].before.strip(" \t\r\n*_`\"'$€£¥+") and _is_unit(numbers[0].after):
        return [] if numbers[0].value is None else [NumberGold(numbers[0])]
    if choice := _CHOICE.fullmatch(without_markup(text).strip(" \t\r\n*_`$")):
        return [ChoiceGold((choice[1] or choice[2]).upper()), *(_from_text(choice[3][:200]) if choice[3] else [])]
    if not normalize_text(text):
        return []
    if len(text) <= 2000 and expressions.is_expression(text):
        return [ExpressionGold(text)] if expressions.has_balanced_braces(text) else []
    return [TextGold(normalize_text(text))]


def _is_unit(after: str) -> bool:
    """Whether the text after a number is a unit. `18 cm` and `5 apples` are numbers, but `2x` and `3 pi` are not."""
    after = after.rstrip(" \t\r\n*_`\"'$€£¥.")
    if not re.fullmatch(r"(?:° ?[CF]?)?[a-zA-Z /²³]{0,40}", after) or re.match(r"[a-z](?![a-z])", after):
        return False
    words = re.findall(r"[a-zA-Z]+", after)
    return all(word.lower() in UNITS or (word.islower() and len(word) > 2 and after[0] == " ") for word in words)
