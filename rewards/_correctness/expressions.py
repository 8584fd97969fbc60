"""Telling mathematical expressions from words, and comparing them."""

import re
from itertools import accumulate
from pathlib import Path

from .._checker import Checker, CpuBudget
from .wording import REASON, has_hedge, sentences, without_markup, without_spaces

_MAX_LENGTH = 500
_MATHS = Checker(Path(__file__).with_name("check_maths.py"))
_FUNCTIONS = r"sqrt|pi|sin|cos|tan|log|ln|exp"
_SPAN = re.compile(
    r"\$\$([^$]{1,500})\$\$|(?<!\\)\$([^$\n]{1,500})\$|(?<!\\)\\[(\[]((?:[^\\]|\\[^()\[\]]){1,500}+)\\[)\]]"
)
_COMMAND = re.compile(rf"\\(?:begin|end)\{{\w+\}}|\\[a-zA-Z]+|(?<![a-zA-Z])(?:{_FUNCTIONS})(?![a-zA-Z])")
_SYMBOLIC = re.compile(r"[\^√π²³]|\d\*\*\d|!(?:\\\)|\$)|sqrt|\\(?:[dt]?frac|binom|log|ln|sin|cos|tan|pi)")
_UNIT = re.compile(
    r"(?<=[^\s,=({])(?:\s|\\[ ,;]){0,4}\\(?:text|mathrm|mbox)\{ ?[a-zA-Z][a-zA-Z /]{0,30}(?<!\{[ei])\}(?:\^\{?\d\}?)?$"
    r"|(?<=[\w})π]) (?:square |cubic )?(?:units?|cm|mm|km|ft|meters|inches|feet|degrees|radians)(?:\^\d|[²³])?$"
)
_NEXT_EQUATION = re.compile(
    r"(=[^=\n]*?[^=\s,;:+*/^&({\\-])"
    r"(?:(?: ?(?:\n|\\\\|\\q?quad\b)){1,4} *+|(?<=\d) )(?=[a-zA-Z](?:_\{?\w\}?)? ?=)"
)
_NUMBER = r"-?\d+(?:\.\d+)?"
_SEQUENCE = re.compile(rf"{_NUMBER}(?:\s+{_NUMBER})+")
# The parser would add these up. A mixed number, thousands and a command's arguments are spaced in the same way.
_SPACED_NUMBERS = re.compile(r"(?<![\w.^])(?<!frac )(?<!sqrt )(?<!binom )[\d.]++\s+(?!\d+/\d|\d{3}(?!\d))\d")
_ALTERED = re.compile(
    r"\bnot\b|n't\b|\b(?:at least|at most|(?:more|less|greater|smaller) than|or (?:more|less)|half of|twice"
    r"|negative|minus|thousand|[mb]illion)\b(?= ?(?:[$\\}\d]|$))"
)
_SYMBOLS = {"π": r"\pi ", "∞": r"\infty ", "≤": r"\le ", "≥": r"\ge ", "<=": r"\le ", ">=": r"\ge ", "≠": r"\ne "}
_SYMBOLS |= {"\xd7": r"\times ", "·": r"\cdot ", "÷": "/", "±": r"\pm ", "\N{UNION}": r"\cup ", "°": r"^\circ"}
_SYMBOLS |= {"\N{MINUS SIGN}": "-", "²": "^2", "³": "^3", "**": "^", "√": "sqrt"}
_REWRITES = [
    (r"(?<!\\)sqrt ?(?:\(((?:[^()]|\([^()]*\))*)\)|(\d+|[a-z]))", r"\\sqrt{\1\2}"),
    (rf"(?<![\\a-zA-Z])({_FUNCTIONS})(?![a-zA-Z])", r"\\\1"),
    (r"\^(?:\(([^()]*)\)|(-?\d+))", r"^{\1\2}"),
    (r",? +(?:or|and)\b", ","),
    (r"(?<![^,])( ?[a-zA-Z](?:_\S+)? ?)(?:\\approx|≈)", r"\1="),  # After a name, ≈ gives the value.
    (r"(?<=\S) ?(?:\\approx|≈)(?:[^,]|,\d)*", ""),
]


def is_expression(text: str) -> bool:
    """Whether a gold answer is mathematics. Names, dates and times that hold digits or signs are not."""
    text = _latex(text)
    letters = _COMMAND.sub(" ", text)
    if re.search(r"[^\W\d_]{4}", letters) or re.fullmatch(r"\d+(?:[-:]\d+)+|\d+(?:[/.]\d+){2,}", text):
        return False
    if re.search(r"[\\^=<>]", text) or (has_both_cases(text) and re.fullmatch(r"\w(?: ?[-+*/] ?\w)+", text)):
        return True
    return bool(re.search(r"[\d+*/(-]", text)) and not re.search(r"[A-Z]|[^\W\d_]{3}", letters)


def has_both_cases(text: str) -> bool:
    """Whether case tells two of its letters apart, as in `R - r`."""
    letters = set(re.findall(r"[a-zA-Z]", _COMMAND.sub("", text)))
    return any(letter.swapcase() in letters for letter in letters)


def is_symbolic(answer: str) -> bool:
    """Whether the answer takes more than school arithmetic, as `2^{10}` does. `7 + 5` only restates a question."""
    return _SYMBOLIC.search(answer) is not None


def final_expression(text: str) -> str:
    """Return the last sentence that holds mathematics, for a text that marks no answer."""
    parts = _sentences(text[-4 * _MAX_LENGTH :])
    return next((part for part in reversed(parts) if re.search(r"[\d\\$^=+π√]", part)), "")


def same_expression(gold: str, answer: str, budget: CpuBudget) -> bool:
    if len(answer) > 4 * _MAX_LENGTH:
        return False
    expected, given = _latex(gold), _latex(_mathematics_in(answer))
    if without_spaces(expected) == without_spaces(given):
        return True
    if _SPACED_NUMBERS.search(expected) or _SPACED_NUMBERS.search(given):
        return False
    is_prose = re.search(r"[^\W\d_]{4}|\bnot\b", _COMMAND.sub(" ", given))
    # An unmatched brace would end the expression early, and what follows it would go unread.
    is_readable = 0 < len(given) <= _MAX_LENGTH and not is_prose and has_balanced_braces(given)
    return is_readable and _MATHS.passes(budget, "equal", expected, given)


def is_false_equation(answer: str, budget: CpuBudget) -> bool:
    """Whether the answer is nothing but an equation between numbers that does not hold."""
    if answer.count("=") != 1 or len(answer) > _MAX_LENGTH:
        return False
    latex = _latex(answer)
    is_numeric = re.fullmatch(r"[-+*/^=_!.(){}\d ]+", _COMMAND.sub("", latex)) and not re.search(r"\d \d", latex)
    return bool(is_numeric) and has_balanced_braces(latex) and _MATHS.passes(budget, "false", latex)


def has_balanced_braces(text: str) -> bool:
    steps = [{"{": 1, "}": -1}.get(brace, 0) for brace in re.findall(r"\\.|[{}]", text)]
    return sum(steps) == 0 and all(depth >= 0 for depth in accumulate(steps))


def _mathematics_in(answer: str) -> str:
    """Strip the sentence around an expression. Several candidates stay together, and so make a set."""
    first, *rest = _sentences(_NEXT_EQUATION.sub(r"\1, ", answer)) or [""]
    if any(has_hedge(part) or not re.search(r"[^\W\d_]{3}", _COMMAND.sub("", part)) for part in rest):
        return ", ".join([first, *rest])
    if not has_hedge(first):
        first = REASON.split(first)[0]
    if _ALTERED.search(first):
        return ""
    first = re.split(r"\b(?:is|are|equals|get|gives)\b:?", first, maxsplit=1 if has_hedge(first) else 0)[-1]
    spans = ["".join(groups) for groups in _SPAN.findall(first)]
    outside = _SPAN.sub(" ", first)
    return ", ".join(spans) if spans and not re.search(r"\d", outside) else first


def _sentences(text: str) -> list[str]:
    """Split into sentences. Within mathematics, neither a line break nor a factorial ends a sentence."""
    text = _SPAN.sub(lambda span: re.sub(r"([!.])\s+", r"\1", span[0]).replace("\n", " "), text)
    return sentences(re.sub(r":\s+", ": ", text))


def _latex(text: str) -> str:
    """Normalise an expression in plain text, Unicode or LaTeX to the LaTeX that the parser reads."""
    text = re.sub(r"^\\[(\[]|\\[)\]]$", "", text.lstrip(" \t\r\n*`$,").rstrip(" \t\r\n*`$.,")).strip()
    text = _NEXT_EQUATION.sub(r"\1, ", text)
    text = without_markup(_UNIT.sub("", text)).replace("\\$", "").replace("$", "")
    for symbol, latex in _SYMBOLS.items():
        text = text.replace(symbol, latex)
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text)
    text = text.strip()
    is_sequence = _SEQUENCE.fullmatch(text) and not re.fullmatch(r"-?\d{1,3}(?: \d{3})+(?:\.\d+)?", text)
    return f"({', '.join(text.split())})" if is_sequence else text
