"""Rewards that penalise repetition within a completion, and similarity within its group."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from ._reasoning import Prompts, parsed_reasoning
from ._text import Completion, calls_of, is_episode, own_turns, text_of

# Thai, Lao, Myanmar, Khmer, kana and Han are written without spaces, so each character is a unit.
_LETTER = r"[^\W_\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]"
# A run too long to be a word is also split into characters. A ruled line or a stretch of blank space is one unit.
_UNIT = re.compile(rf"(?<!{_LETTER}){_LETTER}{{1,20}}+(?!{_LETTER})|[-=_─]{{3,80}}|\S| {{16}}|\s{{4}}(?<!  )")


def repetition(
    completions: Sequence[Completion], *, ngram: int = 5, tolerance: float = 0.3, limit: float = 0.8, **_: Any
) -> list[float]:
    """1 while at most `tolerance` of the text's n-grams repeat an earlier one, falling to 0 at `limit`. 0 if empty."""
    _validate_ngram(ngram)
    if not 0 <= tolerance < limit <= 1:
        raise ValueError("tolerance and limit are shares of the text: choose 0 <= tolerance < limit <= 1")

    def score(text: str) -> float:
        grams = _ngrams(_UNIT.findall(text), ngram)
        repeated = 1 - len(set(grams)) / len(grams) if grams else 0
        return min(1.0, max(0.0, (limit - repeated) / (limit - tolerance)))

    return [score(text) if text.strip() else 0.0 for text in map(_whole_text, completions)]


def diversity(completions: Sequence[Completion], prompts: Prompts = None, *, ngram: int = 2, **_: Any) -> list[float]:
    """The share of a completion's phrases of up to `ngram` words that another lacks, averaged over its prompt's others.

    A completion without words scores 0 and is not compared with. One that has no others scores 1.
    """
    _validate_ngram(ngram)
    groups: dict[str, dict[int, set[tuple[str, ...]]]] = defaultdict(dict)
    for index, (completion, prompt) in enumerate(zip(completions, prompts or [""] * len(completions), strict=True)):
        if words := [unit for unit in _UNIT.findall(_whole_text(completion)) if unit.isalnum()]:
            sizes = range(1, min(ngram, len(words)) + 1)
            groups[repr(prompt)][index] = {gram for size in sizes for gram in _ngrams(words, size)}
    scores = [0.0] * len(completions)
    for group in groups.values():
        occurrences = Counter(gram for grams in group.values() for gram in grams)
        for index, grams in group.items():
            scores[index] = 1 - sum(occurrences[gram] - 1 for gram in grams) / (len(grams) * max(1, len(group) - 1))
    return scores


diversity.groupwise = True  # type: ignore[attr-defined]


def _validate_ngram(ngram: int) -> None:
    if ngram < 1:
        raise ValueError(f"ngram is {ngram}; give a number of words, 1 or more")


def _whole_text(completion: Completion) -> str:
    """Return all that the model wrote. Of a call, that is the name and the values: the rest is the same in all."""
    if not is_episode(completion):
        return f"{parsed_reasoning(completion)} {text_of(completion)}".casefold()
    pieces = []
    for turn in own_turns(completion):
        pieces += [parsed_reasoning([turn]), text_of([turn])]
        for name, arguments in calls_of(turn):
            pieces += [name, *map(str, arguments.values() if isinstance(arguments, dict) else [arguments])]
    return " ".join(filter(None, pieces)).casefold()


def _ngrams(units: list[str], size: int) -> list[tuple[str, ...]]:
    return [tuple(units[start : start + size]) for start in range(len(units) - size + 1)]
