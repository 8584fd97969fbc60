"""The part that a number plays in its sentence, judged by the words on either side."""

import re

from .algebra import is_part_of_formula
from .numerals import Number
from .units import is_conversion, unit_of
from .wording import ALSO_POSSIBLE, HEDGE, SENTENCE_END

_ARITHMETIC = re.compile(r"[ ()]*(?:[-+*x/:\xd7÷]|plus|minus|times|(?:divided|multiplied) by)[ ()]*")
_DENIAL_BEFORE = re.compile(
    r"(?:(?:\bnot|\bcannot|n't|\bnever)(?: be| equal(?: to)?| exactly| (?:think|believe)[^.,]{0,30})?|≠|!=|不是"
    r"|\b(?:anything but|except|other than|rather than|instead of|(?:wrong|incorrect) answer is)) ?$"
)
_DENIAL_AFTER = re.compile(r" (?:is|was|would be)(?: wrong| incorrect|(?: not|n't) (?:the|it|right|correct))\b")
_BOUND_BEFORE = re.compile(
    r"(?:\b(?:more|less|fewer|greater|smaller|larger|higher|lower) than|(?<![-=>])>=?|<=?|[≤≥]"
    r"|^\W*(?:at least|at most|up to|over|under|above|below)) ?$"
)
_BOUND_AFTER = re.compile(r"(?: \w+)? or (?:more|less|fewer|so|greater|higher|lower|above|below)\W*$")
_CONTEXT = re.compile(
    r"\b(?:for|from|per|after|before|in|on|at|over|with|within|of|by|during|across|among|than|each|every|all|the"
    r"|step|day|week|selling|buying|using)(?: (?:his|her|their|its|first|last|next|remaining|other|\w+ing))? ?$"
)
_ABOUT = r"(?: (?:about|approximately|exactly|only|just))? ?$"
_NAMED = re.compile(rf"\b(?:total|profit|cost|sum|average|difference|result) (?:of|is|was|will be){_ABOUT}")
_OUTCOME = re.compile(
    r"(?:\b(?:is|are|was|were|be|has|have|had|made|got|paid|spent|took|left with"
    rf"|(?:make|earn|get|give|need|take|cost|pay|spend|save|leave|equal)(?:s|e?d)?)|'s){_ABOUT}"
)
_RESTATED = re.compile(rf"\W*(?:it|that|this|the (?:result|value|number))(?: is|'s| equals){_ABOUT}")
_RANGE = re.compile(r"(?: ?[a-z]+)?? ?(?:to|through|and|[-~&—]|±) ?")
_LIST = re.compile(r"[\s,;|.*-]*")
_CORRECTION = re.compile(r"\b(?:no,|wait|actually|sorry|i mean|make that)\W{0,3}(?:it is |it's )?$")
_ALTERNATIVE = re.compile(rf"(?:{HEDGE})(?: [a-z']+){{0,4}}[ ,=(]*$")


def _gap(number: Number) -> str:
    return re.sub(r"\*\*|[$€£¥`]", "", number.before[-80:]).lower()


def _after(number: Number) -> str:
    return re.sub(r"\*\*|[$€£¥`]", "", number.after[:80])


def is_denied(number: Number) -> bool:
    return bool(_DENIAL_BEFORE.search(_gap(number)) or _DENIAL_AFTER.match(_after(number)))


def stands_alone(number: Number) -> bool:
    before, after = _gap(number), _after(number)
    return not (is_part_of_formula(before, after) or _BOUND_BEFORE.search(before) or _BOUND_AFTER.match(after))


def is_joined(number: Number) -> bool:
    """Whether it forms a range or a calculation with the number before it."""
    return bool(_RANGE.fullmatch(_gap(number)) or is_calculated(number))


def is_alternative(one: Number, other: Number) -> bool:
    return bool(_ALTERNATIVE.search(_gap(other))) and not is_conversion(unit_of(one.after), unit_of(other.after))


def is_correction(number: Number) -> bool:
    return _CORRECTION.search(_gap(number)) is not None


def is_context(number: Number) -> bool:
    """As in `for 9 eggs` and `after 3 days`."""
    return _CONTEXT.search(_gap(number)) is not None


def is_named(number: Number) -> bool:
    """As in `a total of 18`."""
    return _NAMED.search(_gap(number)) is not None


def is_outcome(number: Number) -> bool:
    """As in `she makes 18` and `there are 18`."""
    return _OUTCOME.search(_gap(number)) is not None


def is_offered(number: Number) -> bool:
    """Whether a sentence does no more than put it forward: `It is 17.`, `17 is also possible`."""
    *earlier, before = SENTENCE_END.split(_gap(number))
    after = SENTENCE_END.split(_after(number))[0]
    if re.search(ALSO_POSSIBLE, f"{before} {after}"):
        return True
    is_terse = len(before.split()) <= 2 and not re.search(r"\w", after) and not is_denied(number)
    return bool(earlier) and (is_terse or (bool(_RESTATED.match(before)) and len(after.split()) == 1))


def is_listed(number: Number) -> bool:
    """Whether nothing but punctuation separates it from what came before."""
    return _LIST.fullmatch(_gap(number)) is not None


def is_bare(number: Number) -> bool:
    return is_listed(number) and _LIST.fullmatch(_after(number)) is not None


def is_calculated(number: Number) -> bool:
    """Whether a sign of arithmetic joins it to the number before it."""
    return _ARITHMETIC.fullmatch(_gap(number)) is not None
