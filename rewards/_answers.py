"""Finding the final answer in a completion. Extraction comes before comparison, so working earns nothing."""

import re

from ._text import tagged

_BOXED_OR_BRACE = re.compile(r"\\boxed\s?\{|[{}]")
_HASHES = re.compile(r"(?<!#)####(?!#)[ \t]*([^\n]*)")
_LABEL = re.compile(r"(?:\b(?i:answer)[*_]{0,2} ?:|^A:)[*_\s]{0,20}([^\n]*)", re.MULTILINE)


def stated_answers(text: str, tag: str) -> list[str]:
    """The answers given in the most explicit form that the text uses: tags, `\\boxed`, `####`, then "Answer:"."""
    if answers := tagged(text, tag):
        return [inner for answer in answers for inner in stated_answers(answer, tag) or [answer]]
    return _boxed(text) or _filled(_HASHES.findall(text)) or _filled(_LABEL.findall(text))


def _filled(answers: list[str]) -> list[str]:
    return [answer for answer in answers if answer.strip()]


def _boxed(text: str) -> list[str]:
    """The contents of each outermost, closed `\\boxed{…}`."""
    found, start, depth = [], 0, 0
    for match in _BOXED_OR_BRACE.finditer(text):
        if depth:
            depth += -1 if match[0] == "}" else 1
            if not depth:
                found.append(text[start : match.start()])
        elif match[0] not in "{}":
            start, depth = match.end(), 1
    return found
