"""Reading answers that are a choice letter."""

import re
import unicodedata

from .wording import DENIAL, HEDGE, sentences, without_markup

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
