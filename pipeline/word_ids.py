"""Tokenising each distinct word once, for tokenizers whose tokens never reach across a space."""

import os
import re
from typing import Any

import numpy as np

_CUT = re.compile(r" (?<=\S )")  # the first space after a word
_SPANS_A_CUT = re.compile(r"[!-~]Ġ|[^\s▁][ ▁]")  # in the three ways that vocabularies write a space
_MOST_WORDS = 1_000_000


def splits_at_spaces(tokenizer: Any) -> bool:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    return (
        type(getattr(backend, "model", None)).__name__ == "BPE"
        and not any(token.rstrip for token in tokenizer.added_tokens_decoder.values())
        and not any(map(_SPANS_A_CUT.search, tokenizer.get_vocab()))
    )


def shared_start(texts: list[str]) -> str:
    """The whole words that all the texts start with."""
    start = os.path.commonprefix(texts)  # noqa: RUF071 (these are not paths)
    return start[: max((cut.start() for cut in _CUT.finditer(start)), default=0)]


class WordIds:
    """It is a guess that words can be tokenised apart, so the caller compares some results with the tokenizer's."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._later: dict[str, bytes] = {}  # the ids of a word with a space before it

    def encode(self, texts: list[str], continued: bool) -> list[bytes]:
        """Each text's ids as int32, with no special tokens added. `continued` texts start at a cut."""
        if len(self._later) > _MOST_WORDS:
            self._later.clear()
        split = [_CUT.split("." + text if continued else text) for text in texts]
        firsts = [words.pop(0) for words in split]
        first = {"": b"", ".": b""} if continued else self._ids(list(set(firsts)), "")
        self._later |= self._ids(list(set().union(*split).difference(self._later)), " ")
        later = self._later.__getitem__
        return [first[word] + b"".join(map(later, words)) for word, words in zip(firsts, split, strict=True)]

    def _ids(self, words: list[str], before: str) -> dict[str, bytes]:
        encoded = encode_all([before + word for word in words], self._tokenizer, add_special_tokens=False)
        return dict(zip(words, encoded, strict=True))


def encode_all(texts: list[str], tokenizer: Any, add_special_tokens: bool) -> list[bytes]:
    if not texts:
        return []
    encoded = tokenizer(texts, add_special_tokens=add_special_tokens, return_attention_mask=False, verbose=False)
    return [np.array(ids, np.int32).tobytes() for ids in encoded["input_ids"]]
