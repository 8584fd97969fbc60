"""Finding the final answer in a completion. Extraction comes before comparison, so working earns nothing."""

import re
from itertools import pairwise

from .._text import tagged
from .wording import HEDGE

_BOXED_OR_BRACE = re.compile(r"\\(?:boxed|fbox)\s?\{|\\[\\{}]|[{}]")
_DENIED_BOX = re.compile(r"\bnot (?:\$|\\\()?$")
_RIVAL_OF_BOX = re.compile(r"(?:[$, (]|\\\)){1,6}(or (?:maybe |perhaps |possibly )?\$?(?:-?\d[\d.,/]*%?|[A-H]\b))")

# The rest of the line, and the lines below it that only add candidates.
_VALUE = rf"([^\n]*+(?:\n\s{{0,4}}(?:(?i:{HEDGE})[^\n]*+|[-* $]{{0,4}}\d++(?=[ .]{{0,2}}$))){{0,20}})"
_GAP = r"(?:[*_]{1,3}(?=\s)|\s|(?:\\\[|\$\$)(?=\n)){0,20}+"
_HASHES = re.compile(rf"(?<!#)####(?!#)[ \t]*{_VALUE}", re.MULTILINE)
_HEADING = re.compile(r"[*_ ]*+(?:\d+[.):] +[*_]*)?[^\W\d_]{2}")
_LABEL = re.compile(
    r"(?:(?i:\b(?:answer|antwort|respuesta|resposta|risposta|réponse|ответ)|答案|答え?|정답)[*_]{0,2} ?[:\uff1a]"
    r"|^[#* ]{1,9}(?i:(?:final )?answer)[* ]{0,4}$"
    rf"|^A:(?![^\n]*+\nB:)){_GAP}{_VALUE}",  # above a line "B:", it is one of the options
    re.MULTILINE,
)
_PHRASE = re.compile(
    r"(?i:(?<!\bif the )(?<!whether the )(?<!wrong )(?<!incorrect )(?<!n't think the )(?<!not think the )"
    r"\b(?:answer(?: (?:to|for) [^.\n]{1,80}?)?|(?:correct|right|best) (?:option|choice))[*_]{0,2}"
    r" (?:is|(?:would|should|must|will) be)\b(?![*_ ]{1,4}not\b)"
    r"(?:,? (?:therefore|thus|then|indeed|clearly|definitely|obviously|simply|of course)\b,?)?"
    r"|\b(?:respuesta (?:correcta |final )?es|resposta é|risposta è|réponse est|antwort (?:ist|lautet))\b"
    rf"|答案[是为為]|答えは|정답은)[*_]{{0,2}}[:\uff1a]?{_GAP}"
)
_PHRASE_VALUE = re.compile(_VALUE, re.MULTILINE)
_RETRACTION = re.compile(r"\b(?:wait|actually|correction|mistake|oops|sorry|wrong|instead|final)\b", re.IGNORECASE)
_STARTS_WITH_NUMBER = re.compile(
    r"(?:[^\w\n]|_|\\[a-z]+|\b(?:[a-z]|about|approximately|exactly|roughly|just|either"
    r"|between|negative|minus|USD|Rs)\b){0,20}+\d"
)


def stated_answers(text: str, tag: str, numeric: bool = False) -> list[str]:
    """The answers in the most explicit form that the text uses: tags, `\\boxed`, `####`, "Answer:", "the answer is".

    With `numeric`, a heading or a label that gives no number is passed over.
    """
    if answers := tagged(text, tag):
        return [inner for answer in dict.fromkeys(answers) for inner in _untagged(answer, numeric, True) or [answer]]
    return _untagged(text, numeric, False)


def _untagged(text: str, numeric: bool, in_tags: bool) -> list[str]:
    if boxed := _boxed(text):
        return boxed
    hashes: list[str] = []
    headings: list[str] = []
    end = len(text.rstrip())
    for match in _HASHES.finditer(text):
        if match[1].strip():
            (headings if _HEADING.match(match[1]) and match.end() < end else hashes).append(match[1])
    if labels := hashes or [label for label in _LABEL.findall(text) if label.strip()]:
        labels = [inner for label in dict.fromkeys(labels) for inner in _phrases(label, numeric) or [label]]
    if hashes or not numeric:
        return labels or _phrases(text, numeric) or headings
    with_number = [label for label in labels if re.search(r"\d", label)]
    if any(map(_STARTS_WITH_NUMBER.match, with_number)):
        # A label before a calculation only introduced the working, and a later "the answer is" is a second answer.
        results = [label for label in with_number[:-1] if not re.search(r"\d ?[-+*/] ?\$?\d.*=", label[:200])]
        *_, last = _LABEL.finditer(text)
        return [*results, with_number[-1], *_phrases(text[last.end() :], numeric)]
    # A label before prose may only introduce the working.
    closing = [label for label in labels if in_tags or text.endswith(label.rstrip(), 0, end)]
    return _phrases(text, numeric) or with_number or closing


def _phrases(text: str, numeric: bool) -> list[str]:
    """What follows "the answer is", leaving out what the text goes on to take back."""
    found: list[str] = []
    reached = 0
    for phrase, following in pairwise([*_PHRASE.finditer(text), None]):
        assert phrase
        value = _PHRASE_VALUE.match(text, phrase.end(), following.start() if following else len(text))
        if value and (_STARTS_WITH_NUMBER.match(value[1]) if numeric else value[1].strip()):
            if _RETRACTION.search(text, reached, phrase.start()):
                found.clear()
            found.append(re.sub(r"\. (?:[Tt]he )?$", "", value[1]))  # less the start of the next phrase
            reached = phrase.end()
    return found


def _boxed(text: str) -> list[str]:
    """Each outermost, closed and filled `\\boxed{…}` as inline maths, with a "not" before it or an "or 17" after it."""
    found, opening, start, depth = [], 0, 0, 0
    for match in _BOXED_OR_BRACE.finditer(text):
        if match[0] in ("\\\\", "\\{", "\\}"):
            continue
        if depth:
            depth += -1 if match[0] == "}" else 1
            if not depth and (inside := text[start : match.start()].strip()):
                denied = _DENIED_BOX.search(text, max(0, opening - 6), opening)
                found.append(rf"{'not ' if denied else ''}\({inside}\)")
                if rival := _RIVAL_OF_BOX.match(text, match.end()):
                    found[-1] += f" {rival[1]}"
        elif match[0] not in "{}":
            opening, start, depth = match.start(), match.end(), 1
    return found
