"""Classifying the role of a number in its sentence, by the words and symbols on either side of it."""

import re
import string

from .numerals import Number, is_conversion, unit_of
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

# The remaining patterns recognise a number that is only part of a formula, an interval or a tuple.
_SIGNS = r"[\xd7·÷^√∛∜±∓]"
_GREEK = r"(?![μΩ])[\N{GREEK CAPITAL LETTER ALPHA}-\N{GREEK SMALL LETTER OMEGA}](?![\u0370-\u03ff]{2})"
_ENDS = r"(?![a-zA-Z]|[-' ][a-zA-Z]{2}|\.[a-z])"  # This rules out `a day`, `x-rays` and `p.m.`.
_CONSTANT = rf"(?:\\(?:infty|pi|sqrt|[dt]?frac)|inf\b|[∞√]|{_GREEK})"
_VARIABLE = rf"(?:(?:[a-zA-Z]|ab|bc|mn|pq|xy|yz){_ENDS}|{_CONSTANT})"
_TERMS = r"(?>\\[a-z]+|inf\b|[^\w()\[\]\n.]|[^\W\d](?![a-zA-Z]))*"  # This is mathematics without words.
_IN_WORDS = r"(?:plus|minus|times|over|mod|modulo|(?:divided|multiplied) by|to the power of)"

_FORMULA_BEFORE = re.compile(
    rf"(?:{_SIGNS}|[\w)}}] ?[+/]|(?:\b[a-z]|\b(?:ab|xy)|_\w|\\[a-z]+|{_GREEK}|[)}}\]]) ?[-*]"
    r"|\\(?!(?:to|implies|\w*arrow)\b)[a-z]+(?:\[[^\]]*\]| [a-z](?=$)| \\)?|\}\{|[a-z}]_\{?"
    r"|\b(?:sqrt|log|ln|exp|abs|(?:arc)?(?:sin|cos|tan))|\b(?:root|square|cube|half|third|quarter) of|\btwice"
    rf"|\b[b-z] {_IN_WORDS}|{_CONSTANT} +(?:or|and))[ ({{\[]*$"
    r"|(?<![\w'])[a-z]'*\($|(?<![\w'.\\])[a-qs-z]$|(?<!\w)[b-z]:$"  # `f(2)`, `x2` and `x:2`
    r"|(?<![\w-])-[({]$"
    rf"|(?:[(\[⟨]|\\\{{){_TERMS}[,;] *$|matrix\}}{_TERMS}$"
)
_FORMULA_AFTER = re.compile(
    rf"[ )}}]*(?:{_SIGNS}|[+²³⁴-⁹∞]|{_GREEK}|\\(?!end|to\b|implies|\w*arrow|check)[a-z]"
    r"|(?:pi|squared|cubed|factorial|sqrt|thirds|fourths|fifths)\b|[-*/] ?[abinxyz]\b(?! \w)"
    rf"|(?:[-*<>≤≥≠]=?|/(?! ?[dghlmsL]\b)) ?{_VARIABLE}|[-/]\()"
    r"|\([a-z]{1,2}[-+)]|\[[a-z]\]|\*[A-Za-z]{2}|_\{?[a-z]\b|[:!'][b-rt-z]\b|\.\\(?:overline|bar|dot)"
    rf"| +(?:[abeijknp-ru-z]|ab|bc|mn|pq|xy|yz){_ENDS}"
    rf"| +(?:{_IN_WORDS}|or|and) +(?:[b-z]{_ENDS}|{_CONSTANT})|[,;] ?[-+]?{_CONSTANT}"
    rf"|{_TERMS}\\end\{{\w*matrix"
)
_OPENS_LIST = re.compile(r"(?:[(\[⟨]|\\\{) *$")
_LIST_GOES_ON = re.compile(rf" ?[,;]{_TERMS}(?:[)\]}}⟩]|$)")
_LIST_WENT_ON = re.compile(rf"{_TERMS}[,;] *")
_CLOSES_LIST = re.compile(r" *(?:[)\]⟩]|\\\})")

# An ordinal's ending, a time of day or a unit may touch a number without multiplying it.
_SHORT_UNIT = re.compile(
    r"st|nd|rd|th|[ap]m|[AP]M|in|ft|yd|mi|lb|oz|hr|yr|cc|px|pt|sq|Hz|Pa|eV|Wh|Ah|Nm|dB|BC|AD|[KMGT][Bb]|[hCF]"
    r"|K[GM]|[CM]M|[kKMGdcmn]?[mgslLAVWJNK]"
)


def _before(number: Number) -> str:
    return re.sub(r"\*\*|[$€£¥`]", "", number.before[-80:]).lower()


def _after(number: Number) -> str:
    return re.sub(r"\*\*|[$€£¥`]", "", number.after[:80])


def is_denied(number: Number) -> bool:
    return bool(_DENIAL_BEFORE.search(_before(number)) or _DENIAL_AFTER.match(_after(number)))


def stands_alone(number: Number) -> bool:
    """Whether the number is neither part of a formula nor a bound, as in `more than 18`."""
    before, after = _before(number), _after(number)
    return not (_is_part_of_formula(before, after) or _BOUND_BEFORE.search(before) or _BOUND_AFTER.match(after))


def is_joined(number: Number) -> bool:
    """Whether the number forms a range or a calculation with the number before it."""
    return bool(_RANGE.fullmatch(_before(number)) or is_calculated(number))


def is_alternative(one: Number, other: Number) -> bool:
    return bool(_ALTERNATIVE.search(_before(other))) and not is_conversion(unit_of(one.after), unit_of(other.after))


def is_correction(number: Number) -> bool:
    return _CORRECTION.search(_before(number)) is not None


def is_context(number: Number) -> bool:
    """Whether the number only describes the circumstances, as in `for 9 eggs` and `after 3 days`."""
    return _CONTEXT.search(_before(number)) is not None


def is_named(number: Number) -> bool:
    """Whether the number is named as a result, as in `a total of 18`."""
    return _NAMED.search(_before(number)) is not None


def is_outcome(number: Number) -> bool:
    """Whether the number follows a verb of outcome, as in `she makes 18` and `there are 18`."""
    return _OUTCOME.search(_before(number)) is not None


def is_offered(number: Number) -> bool:
    """Whether a sentence only proposes the number, as in `It is 17.` and `17 is also possible`."""
    *earlier, before = SENTENCE_END.split(_before(number))
    after = SENTENCE_END.split(_after(number))[0]
    if re.search(ALSO_POSSIBLE, f"{before} {after}"):
        return True
    is_terse = len(before.split()) <= 2 and not re.search(r"\w", after) and not is_denied(number)
    return bool(earlier) and (is_terse or (bool(_RESTATED.match(before)) and len(after.split()) == 1))


def is_listed(number: Number) -> bool:
    """Whether only punctuation separates the number from what came before."""
    return _LIST.fullmatch(_before(number)) is not None


def is_bare(number: Number) -> bool:
    return is_listed(number) and _LIST.fullmatch(_after(number)) is not None


def is_calculated(number: Number) -> bool:
    """Whether an arithmetic operator joins the number to the number before it."""
    return _ARITHMETIC.fullmatch(_before(number)) is not None


def _is_part_of_formula(before: str, after: str) -> bool:
    if _FORMULA_BEFORE.search(before) or _FORMULA_AFTER.match(after) or _is_product(after):
        return True
    is_first = _OPENS_LIST.search(before) and _LIST_GOES_ON.match(after)
    return bool(is_first or (_LIST_WENT_ON.fullmatch(before) and _CLOSES_LIST.match(after)))


def _is_product(after: str) -> bool:
    """Whether the letters that touch a number multiply it. `2ab` and `2xyz` are products, but `2kg` is not."""
    letters = re.match(r"[a-zA-Z]+", after)
    if not letters or _SHORT_UNIT.fullmatch(letters[0]):
        return False
    return len(letters[0]) <= 2 or letters[0].lower() in string.ascii_lowercase
