"""Numbers below a hundred, written in words."""

import re

_SMALL = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"
_WORDS = {word: value for value, word in enumerate(f"{_SMALL} seventeen eighteen nineteen".split())}
_TENS = {"twenty": 20, "thirty": 30, "forty": 40, "fifty": 50, "sixty": 60, "seventy": 70, "eighty": 80, "ninety": 90}
_SPELLED = re.compile(rf"\W*+(?:({'|'.join(_TENS)})\b[- ]?)?(?:({'|'.join(_WORDS)})\b)?((?: \w+)?)\W*", re.IGNORECASE)


def in_digits(text: str) -> str:
    """A text that is only such a number and its unit, in digits. Any other text as it is."""
    match = _SPELLED.fullmatch(text) if len(text) < 60 else None
    if not match or not (match[1] or match[2]) or re.match(r" (?:half|third|quarter|\w+th)s?$", match[3]):
        return text
    return f"{_TENS.get((match[1] or '').lower(), 0) + _WORDS.get((match[2] or '').lower(), 0)}{match[3]}"
