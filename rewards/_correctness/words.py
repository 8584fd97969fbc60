"""Answers that are a choice letter or a short text."""

import re
import unicodedata

from .wording import CONCLUSION, HEDGE, REASON, SENTENCE_END, hedges, sentences, without_markup

_DECORATION = " \t\r\n*_`\"'$€£¥%.。“”\u2018\u2019«»「」"
_DENIAL = re.compile(r"\b(?:not|no|never|neither|wrong|incorrect|false|if|unless)\b|n't", re.IGNORECASE)
_ASIDE = re.compile(rf"{SENTENCE_END.pattern}| \(| [-—] |,? (?:because|since|which|not)\b|, (?:as|the|it)\b")
_IS_THE_ANSWER = re.compile(r" is the (?:correct |right |final )?answer\W*$")
_VERDICTS = {"yes", "no", "true", "false"}

_LEADING_LETTER = re.compile(
    r"(?i:(?:the )?(?:option|choice|letter):? ?)?[(\[]?([A-Za-z])"
    r"(?=[)\]]|[.:,!。](?!\w)| ?$| ?\n| [-(—]| (?:is|because|since|as|or|and)\b)"
)
_MARKED_LETTER = re.compile(
    r"(?i:\b(?:option|choice|choose|pick|select|go with|is|be|it's):? )\(?([A-Z])(?![\w'+#-])(?! [a-z]{3})"
    r"|\(([A-Z])\)|(?<!\S)([A-Z])\)"
)
_RIVAL_LETTER = re.compile(
    rf"(?:(?i:{HEDGE})(?: [a-z']+){{0,3}} |(?:\band|[,/&;]|^\W{{0,3}}|\n) ?)\(?([A-HJ]|[a-h](?=\W*$))(?![\w'])"
    r"(?! (?!or\b|and\b)[a-z])|(?<!not )(?<![\w(])\(?([A-J])\)(?! (?:is|are|was)\b)"
)


def as_text(answer: str) -> str:
    """The form in which texts are compared: without case, spaces, markup or a leading article."""
    text = unicodedata.normalize("NFKC", without_markup(answer)).casefold().replace("\u2019", "'")
    text = text.strip(_DECORATION)
    text = text.rstrip("!" + _DECORATION) if text.rstrip("!")[-1:].isalpha() else text
    return "".join(re.sub(r"^(?:the|an?) +(?=[*_\"']*\w\w)|です$|입니다$", "", text).strip(_DECORATION).split())


def states_text(answer: str, gold: str) -> bool:
    """The whole answer is the gold text, but for a sentence around it or an explanation after it."""
    if gold in (as_text(answer), as_text(_IS_THE_ANSWER.sub("", answer))):
        return True
    answer = without_markup(answer).strip()
    if gold in _VERDICTS and (verdict := re.match(r"\W*+(\w++)[*_]*[,.!:;](.*)", answer, re.DOTALL)):
        words = set(re.findall(r"\w++(?=\s*+(?:[^\w\s]|$))", verdict[2].lower()))
        return verdict[1].lower() == gold and not words & {"yes": {"no"}, "no": {"yes"}}.get(gold, _VERDICTS - {gold})
    for aside in list(_ASIDE.finditer(answer[:300]))[:8]:  # "St. Louis" has a full stop of its own
        if as_text(answer[: aside.start()]) == gold:
            return _explains(answer[aside.start() :])
    parts = re.split(r"\b(?:is|was|are|were)\b:?|(?i:\bit's\b)", answer)
    return (
        len(parts) == 2
        and as_text(parts[1]) == gold
        and not (_DENIAL.search(parts[0]) or hedges(parts[0]) or SENTENCE_END.search(parts[0].strip()))
    )


def concludes_with_text(text: str, gold: str) -> bool:
    """For a completion that marks no answer."""
    *earlier, last = sentences(text) or [""]
    # A bare last line is an answer after prose, and one more candidate after a list.
    concludes = CONCLUSION.match(last) or (as_text(last) == gold and earlier and len(earlier[-1].split()) > 3)
    return states_text(text, gold) or bool(concludes and states_text(CONCLUSION.sub("", last).lstrip(", "), gold))


def _explains(rest: str) -> bool:
    """Whether what follows an answer is an explanation, and neither a retraction nor more candidates."""
    first = (sentences(rest.lstrip(".!?*_ ")) or [""])[0]
    if hedges(REASON.split(first)[0]) or re.match(
        r"\W*(?:no|wait|actually|(?:it|the answer) is (?-i:[A-Z]))", first, re.I
    ):
        return False
    return not first or len(first.split()) > 2 or bool(re.match(r"\W*not\b|\([^,()]*\)\W*$", first))


def stated_letter(answer: str) -> str | None:
    """The one choice that an answer makes, in upper case."""
    text = re.sub(r"[*_`$\"]", "", unicodedata.normalize("NFKC", without_markup(answer[:2000]))).strip()
    match = _LEADING_LETTER.match(text) or _MARKED_LETTER.search(text)
    if not match or _DENIAL.search(text[: match.start()]):
        return None
    letter, rest = match[match.lastindex or 0].upper(), text[match.end() :]
    if re.match(r"\)? (?:is|was)(?: not|n't| wrong| incorrect)\b", rest):
        return None
    # After these words other letters are discussed, or belong to the option's own text.
    rest = re.split(r"(?i)\b(?:because|since|both|explanation|while|whereas)\b", rest)[0]
    rivals = {(first or second).upper() for first, second in _RIVAL_LETTER.findall(rest)}
    return letter if rivals <= {letter} else None


def final_letter(text: str) -> str | None:
    """For a completion that marks no answer: the letter that it starts with, or else that of its last sentence."""
    bare = re.sub(r"[*_`$]", "", text).strip()
    lines = [line.strip() for line in bare.splitlines() if line.strip()]
    listed = {match[1] for line in lines if (match := _LEADING_LETTER.match(line))}
    if not lines or (len(listed) > 1 and _LEADING_LETTER.match(lines[-1])):
        return None
    if len(listed) == 1 and _LEADING_LETTER.match(bare):
        return stated_letter(bare)
    return stated_letter(lines[-1] if _LEADING_LETTER.match(lines[-1]) else (sentences(lines[-1]) or [""])[-1])
