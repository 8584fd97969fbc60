"""Tokenising each distinct word once, for tokenizers whose tokens never reach across a space."""

import os
import re
from array import array
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

_CUT = re.compile(r" (?<=\S )")  # the first space after a word
_SPANS_A_CUT = re.compile(r"[!-~]Ġ|[^\s▁][ ▁]")  # in the three ways that vocabularies write a space
_MOST_WORDS = 500_000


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
        self._backend = tokenizer.backend_tokenizer
        self._known: dict[str, tuple[int, ...]] = {}

    def encode(self, texts: list[str]) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
        """All the ids, with no special tokens added, and the bounds of each text's."""
        import pyarrow

        encoded = [text.encode() for text in texts]
        data, text_bounds = b"".join(encoded), np.cumsum([0, *map(len, encoded)])
        is_bound = np.append(_cuts(np.frombuffer(data, np.uint8)), True)
        is_bound[text_bounds] = True
        bounds = np.flatnonzero(is_bound)
        words = pyarrow.LargeStringArray.from_buffers(len(bounds) - 1, *map(pyarrow.py_buffer, (bounds, data)))
        words = words.dictionary_encode()
        distinct = pyarrow.array(self._ids(words.dictionary.to_pylist()), pyarrow.large_list(pyarrow.int32()))
        ids = distinct.take(words.indices)
        return ids.flatten().to_numpy(), ids.offsets.to_numpy()[np.searchsorted(bounds, text_bounds)]

    def _ids(self, words: list[str]) -> list[tuple[int, ...]]:
        if len(self._known) > _MOST_WORDS:
            self._known.clear()
        found = list(map(self._known.get, words))
        new = [index for index, ids in enumerate(found) if ids is None]
        encodings = self._backend.encode_batch_fast([words[index] for index in new], add_special_tokens=False)
        for index, encoding in zip(new, encodings, strict=True):
            found[index] = self._known[words[index]] = tuple(encoding.ids)
        return cast(list[tuple[int, ...]], found)


def _cuts(utf8: NDArray[np.uint8]) -> NDArray[np.bool_]:
    """Where a space follows a character that is surely not whitespace. Unicode's starts with C2, E1, E2 or E3."""
    one, two, three = (np.roll(utf8, back) for back in (1, 2, 3))
    may_be_space = (one <= 0x20) | (two == 0xC2) | ((three >= 0xE1) & (three <= 0xE3))
    return (utf8 == 0x20) & ~may_be_space


def encode_all(texts: list[str], tokenizer: Any, add_special_tokens: bool) -> list[bytes]:
    encoded = tokenizer(texts, add_special_tokens=add_special_tokens, return_attention_mask=False, verbose=False)
    return [array("i", ids).tobytes() for ids in encoded["input_ids"]]
