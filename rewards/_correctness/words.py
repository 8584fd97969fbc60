"""Reading answers that are a short text or a choice letter."""

import re
import unicodedata

from .wording import (
    CONCLUSION,
    DENIAL,
    HEDGE,
    REASON,
    SENTENCE_END,
    has_hedge,
    sentences,
    without_markup,
    without_spaces,
)

_DECORATION = " \t\r\n*_`\"'$€£¥%.。“”\u2018\u2019«»「」"
_ASIDE = re.compile(rf"{SENTENCE_END.pattern}| \(| [-—] |,? (?:because|since|which|not)\b|, (?:as|the|it)\b")
_IS_THE_ANSWER = re.compile(r" is the (?:correct |right |final )?answer\W*$")
_VERDICTS = {"yes", "no", "true", "false"}
_PLEASANTRY = re.compile(r"\A\s*(?:sure|certainly|of course|okay|ok|well|(?:good|great) question)[!.,]\s+", re.I)
_LINK = re.compile(r"\b(?:is|was|are|were)\b(?: (?!not|never)[a-z]+ by\b|:)?|(?i:\bit's\b)")
_FIELD = re.compile(r"[*_]{0,2}\w+(?: \w+)?[*_]{0,2}:(?=[ *])")
_DESCRIPTION = re.compile(r" the [a-z]+(?: (?!but\b|and\b)[\w'-]+){2,12}[.!]?")
_LEADING_LETTER = re.compile(
    r"(?i:(?:the )?(?:option|choice|letter):? ?)?[(\[]?([A-Za-z])"
    r"(?=[)\]]|[.:,!。](?!\w)| ?$| ?\n| [-(—]| (?:is|because|since|as|or|and)\b)"
)
_ENDORSED = r"\b([A-Z])\)? is (?:also )?(?:the )?(?:correct|right|best|answer)\b"
_MARKED_LETTER = re.compile(
    r"(?i:\b(?:option|choice|choose|pick|select|go with|is|be|it's):? )\(?([A-Z])(?![\w'+#-])(?! [a-z]{3})"
    rf"|\(([A-Z])\)|(?<!\S)([A-Z])\)|(?:^|(?<=[a-z], )|(?<=[Ss]o )|(?<=hus )|(?<=ence )|(?<=fore ))(?={_ENDORSED})."
)
_RIVAL_LETTER = re.compile(
    rf"(?:(?i:{HEDGE})(?: [a-z']+){{0,3}} |(?:\band|[,/&;]|^\W{{0,3}}|\n) ?)\(?([A-HJ]|[a-h](?=\W*$))(?![\w'])"
    r"(?! (?!or\b|and\b)[a-z])|(?<!not )(?<![\w(])\(?([A-J])\)(?! (?:is|are|was)\b)"
)
_LATE_RIVAL = re.compile(rf"[.,;!(\n] ?(?i:{HEDGE})(?: [a-z']+){{0,3}} \(?([A-HJ])(?![\w']| (?!or\b)[a-z])")
_REJECTED = re.compile(
    r"\)? (?:is|was)(?: not|n't)\b"
    r"|[).:]?(?:(?!\b(?:[A-H]|if)\b)[^.,;(\n]){0,80}?"
    r" (?:is|are|was)(?: wrong| incorrect|(?: not|n't) (?:correct|right|the answer))\b"
)


def normalize_text(answer: str) -> str:
    """Return the form in which texts are compared: without case, spaces, markup or a leading article."""
    text = unicodedata.normalize("NFKC", without_markup(answer)).casefold().replace("\u2019", "'")
    text = text.strip(_DECORATION)
    is_factorial = re.search(r"(?<![^\W\d_])[a-z]!$", text[-3:])
    text = text.rstrip("!" + _DECORATION) if text.rstrip("!")[-1:].isalpha() and not is_factorial else text
    return without_spaces(re.sub(r"^(?:the|an?) +(?=[*_\"']*\w\w)|です$|입니다$", "", text).strip(_DECORATION))


def states_text(answer: str, gold: str) -> bool:
    """Whether the answer is the gold text, apart from a sentence around it or an explanation after it."""
    if gold in (normalize_text(answer), normalize_text(_IS_THE_ANSWER.sub("", answer))):
        return True
    answer = without_markup(answer).strip()
    if gold in _VERDICTS and (verdict := re.match(r"\W*+(\w++)[*_]*[,.!:;](.*)", answer, re.DOTALL)):
        words = set(re.findall(r"\w++(?=\s*+(?:[^\w\s]|$))", verdict[2].lower()))
        return verdict[1].lower() == gold and not words & {"yes": {"no"}, "no": {"yes"}}.get(gold, _VERDICTS - {gold})
    for aside in list(_ASIDE.finditer(answer[:300]))[:8]:  # "St. Louis" has a full stop of its own.
        if normalize_text(answer[: aside.start()]) == gold:
            return _explains(answer[aside.start() :])
    return _frame(answer, gold) is not None


def concludes_with_text(text: str, gold: str) -> bool:
    """Judge an unmarked completion by its last sentence if that is a conclusion, and otherwise by its opening."""
    text = _PLEASANTRY.sub("", text).strip()
    *earlier, last = sentences(text) or [""]
    if CONCLUSION.match(last) and states_text(CONCLUSION.sub("", last).lstrip(", "), gold):
        return True
    # A bare last line is an answer after prose, and one more candidate after a list.
    if normalize_text(last) == gold and earlier and len(earlier[-1].split()) > 3:
        return True
    if earlier and (frame := _frame(earlier[0], gold)):
        return not any(_competes(sentence, frame) for sentence in [*earlier[1:], last])
    is_contested = earlier and (CONCLUSION.match(last) or len(earlier[-1].split()) > 3) and _is_terse(last)
    return not is_contested and states_text(text, gold)


def _frame(sentence: str, gold: str) -> str | None:
    """Return the words around the gold text in `The capital is …`, `… is the capital of France` or `City: …`."""
    parts = _LINK.split(sentence)
    if len(parts) == 1 and (field := _FIELD.match(sentence)):
        parts = [field[0], sentence[field.end() :]]
    if len(parts) != 2:
        return None
    subject, rest = parts
    asides = (aside[0] for aside in _ASIDE.finditer(subject.strip()))
    if normalize_text(rest) == gold and all(aside in (", the", ", it") for aside in asides):
        frame = subject
    elif normalize_text(subject) == gold and _DESCRIPTION.fullmatch(rest):  # The rest is too long to be a candidate.
        frame = rest
    else:
        return None
    return None if DENIAL.search(frame) or has_hedge(frame) else frame


def _is_terse(sentence: str) -> bool:
    """Whether the sentence may do no more than name something, as in `Lyon` and `It is Lyon`."""
    *subject, rest = _LINK.split(CONCLUSION.sub("", sentence))
    return len(re.findall(r"\w+", rest)) <= 2 and bool(subject or not sentence.endswith("!"))


def _competes(sentence: str, frame: str) -> bool:
    repeats = len(normalize_text(frame)) > 2 and normalize_text(frame) in normalize_text(sentence)
    return repeats or _is_terse(sentence) or has_hedge(sentence) or bool(CONCLUSION.match(sentence))


def _explains(rest: str) -> bool:
    """Whether what follows an answer is an explanation, and neither a retraction nor more candidates."""
    first = (sentences(rest.lstrip(".!?*_ ")) or [""])[0]
    if re.match(r"Wait(?:,|$)", first):  # The check for a retraction judges what comes of the doubt.
        return True
    corrects = re.match(r"\W*(?:no|wait|actually|(?:it|the answer) is (?-i:[A-Z]))", first, re.I)
    if corrects or has_hedge(REASON.split(first)[0]):
        return False
    if re.match(r", (?:the|it)\b", rest) and _LINK.search(first) and _is_terse(first):
        return False
    return not first or len(first.split()) > 2 or bool(re.match(r"\W*not\b|\([^,()]*\)\W*$", first))


def stated_letter(answer: str) -> str | None:
    """Return the choice that an answer makes, in upper case, or None unless it makes exactly one."""
    text = re.sub(r"[*_`$\"]", "", unicodedata.normalize("NFKC", without_markup(answer[:2000]))).strip()
    match = _LEADING_LETTER.match(text) or _MARKED_LETTER.search(text)
    if not match or DENIAL.search(text[: match.start()]):
        return None
    letter, rest = match[match.lastindex or 0].upper(), text[match.end() :]
    rivals = {*_LATE_RIVAL.findall(rest), *re.findall(_ENDORSED, rest)}
    # After these words other letters are discussed, or belong to the option's own text.
    rest = re.split(r"(?i)\b(?:because|since|both|explanation|while|whereas)\b|(?-i:^\) [A-H] and [A-H]\.?$)", rest)[0]
    if _REJECTED.match(rest):
        return None
    rivals |= {(first or second).upper() for first, second in _RIVAL_LETTER.findall(rest)}
    return letter if rivals <= {letter} else None


def final_letter(text: str) -> str | None:
    """Return the letter that an unmarked completion starts with, or else the letter in its last sentence."""
    bare = re.sub(r"[*_`$]", "", text).strip()
    lines = [line.strip() for line in bare.splitlines() if line.strip()]
    listed = {match[1] for line in lines if (match := _LEADING_LETTER.match(line))}
    if not lines or (len(listed) > 1 and _LEADING_LETTER.match(lines[-1])) or len({*re.findall(_ENDORSED, bare)}) > 1:
        return None
    if len(listed) == 1 and _LEADING_LETTER.match(bare):
        return stated_letter(bare)
    return stated_letter(lines[-1] if _LEADING_LETTER.match(lines[-1]) else (sentences(lines[-1]) or [""])[-1])
