"""Whether a number is only a part of a formula, an interval or a tuple, judged by what stands on either side."""

import re
import string

_SIGNS = r"[\xd7·÷^√∛∜±∓]"
_GREEK = r"(?![μΩ])[\N{GREEK CAPITAL LETTER ALPHA}-\N{GREEK SMALL LETTER OMEGA}](?![\u0370-\u03ff]{2})"
_ENDS = r"(?![a-zA-Z]|[-' ][a-zA-Z]{2}|\.[a-z])"  # after a letter that is not the start of `a day`, `x-rays` or `p.m.`
_CONSTANT = rf"(?:\\(?:infty|pi|sqrt|[dt]?frac)|inf\b|[∞√]|{_GREEK})"
_VARIABLE = rf"(?:(?:[a-zA-Z]|ab|bc|mn|pq|xy|yz){_ENDS}|{_CONSTANT})"
_TERMS = r"(?>\\[a-z]+|inf\b|[^\w()\[\]\n.]|[^\W\d](?![a-zA-Z]))*"  # mathematics without words
_IN_WORDS = r"(?:plus|minus|times|over|mod|modulo|(?:divided|multiplied) by|to the power of)"

_BEFORE = re.compile(
    rf"(?:{_SIGNS}|[\w)}}] ?[+/]|(?:\b[a-z]|\b(?:ab|xy)|_\w|\\[a-z]+|{_GREEK}|[)}}\]]) ?[-*]"
    r"|\\(?!(?:to|implies|\w*arrow)\b)[a-z]+(?:\[[^\]]*\]| [a-z](?=$)| \\)?|\}\{|[a-z}]_\{?"
    r"|\b(?:sqrt|log|ln|exp|abs|(?:arc)?(?:sin|cos|tan))|\b(?:root|square|cube|half|third|quarter) of|\btwice"
    rf"|\b[b-z] {_IN_WORDS}|{_CONSTANT} +(?:or|and))[ ({{\[]*$"
    r"|(?<![\w'])[a-z]'*\($|(?<![\w'.\\])[a-qs-z]$|(?<!\w)[b-z]:$"  # `f(2)`, `x2` and `x:2`
    r"|(?<![\w-])-[({]$"
    rf"|(?:[(\[⟨]|\\\{{){_TERMS}[,;] *$|matrix\}}{_TERMS}$"
)
_AFTER = re.compile(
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

# What may stand right against a number without multiplying it: an ordinal's ending, a time of day, a unit.
_SHORT_UNIT = re.compile(
    r"st|nd|rd|th|[ap]m|[AP]M|in|ft|yd|mi|lb|oz|hr|yr|cc|px|pt|sq|Hz|Pa|eV|Wh|Ah|Nm|dB|BC|AD|[KMGT][Bb]|[hCF]"
    r"|K[GM]|[CM]M|[kKMGdcmn]?[mgslLAVWJNK]"
)


def is_part_of_formula(before: str, after: str) -> bool:
    """`before` is in lower case."""
    if _BEFORE.search(before) or _AFTER.match(after) or _multiplies(after):
        return True
    is_first = _OPENS_LIST.search(before) and _LIST_GOES_ON.match(after)
    return bool(is_first or (_LIST_WENT_ON.fullmatch(before) and _CLOSES_LIST.match(after)))


def _multiplies(after: str) -> bool:
    """`2ab` and `2xyz` are products. `2kg` and `2eggs` are not."""
    letters = re.match(r"[a-zA-Z]*", after)
    assert letters
    if not letters[0] or _SHORT_UNIT.fullmatch(letters[0]):
        return False
    return len(letters[0]) <= 2 or letters[0].lower() in string.ascii_lowercase
