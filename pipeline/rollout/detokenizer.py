"""From sampled ids to text, at a pace that hundreds of generators do not outrun.

A tokenizer decodes one or two million tokens a second. Most join fixed bytes for each token, which a table does faster.
"""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]  # a byte-level vocabulary moves the others up
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE}
_BYTE_OF |= {chr(256 + n): byte for n, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))}

_SENTENCE_PIECE = [
    {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
    {"type": "ByteFallback"},
    {"type": "Fuse"},
]
_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")
_FIRST_SPACE = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
_TIDIED = "a . b , c n't"  # by `clean_up_tokenization_spaces`


class Detokenizer:
    """`decode` gives what the tokenizer's does. A kind of tokenizer that is not known here does the work itself."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, steps = tokenizer, _decoding_steps(tokenizer)
        self._is_byte_level = [step["type"] for step in steps] == ["ByteLevel"]
        self._strips = steps == [*_SENTENCE_PIECE, _FIRST_SPACE]
        self._table: _Table | None = None
        if self._is_byte_level or self._strips or steps == _SENTENCE_PIECE:
            self._table = _Table(tokenizer.backend_tokenizer, _byte_level if self._is_byte_level else _sentence_piece)
            probe = tokenizer.encode(_TIDIED, add_special_tokens=False)
            if self.decode(probe) != tokenizer.decode(probe):
                self._table = None

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        if self._table:
            joined = self._table.joined(ids, skip_special_tokens)
            with suppress(UnicodeDecodeError):  # SentencePiece marks broken characters in a way of its own
                text = joined.decode(errors="replace" if self._is_byte_level else "strict")
                return text.removeprefix(" ") if self._strips else text
        return self._tokenizer.decode(list(ids), skip_special_tokens=skip_special_tokens)


class _Table:
    """Every token's bytes, end to end."""

    def __init__(self, backend: Any, spell: Callable[[str], bytes]) -> None:
        # The empty one at the end is for the ids that the model has beyond the tokenizer's.
        tokens = [backend.id_to_token(index) or "" for index in range(max(backend.get_vocab().values()) + 2)]
        special = {token.content for token in backend.get_added_tokens_decoder().values() if token.special}
        spelled = list(map(spell, tokens))
        self._bytes, sizes = np.frombuffer(b"".join(spelled), np.uint8), np.array(list(map(len, spelled)))
        self._ends, self._sizes = sizes.cumsum(), {False: sizes, True: sizes * [t not in special for t in tokens]}

    def joined(self, ids: Sequence[int], skip_special_tokens: bool) -> bytes:
        indices = np.asarray(ids, dtype=np.intp)
        ends, sizes = (column.take(indices, mode="clip") for column in (self._ends, self._sizes[skip_special_tokens]))
        shifts = (ends - sizes.cumsum()).repeat(sizes)  # for each byte, from its place in the result to the table's
        return self._bytes.take(shifts + np.arange(len(shifts))).tobytes()


def _decoding_steps(tokenizer: Any) -> list[dict[str, Any]]:
    """Empty unless the `tokenizers` library does all the decoding."""
    owners = [getattr(getattr(tokenizer, name, None), "__qualname__", "") for name in ("decode", "_decode")]
    if owners != ["PreTrainedTokenizerBase.decode", "TokenizersBackend._decode"]:
        return []
    if (decoder := tokenizer.backend_tokenizer.decoder) is None:
        return []
    described = json.loads(decoder.__getstate__())
    return described.get("decoders", [described])


def _byte_level(token: str) -> bytes:
    try:
        return bytes(map(_BYTE_OF.__getitem__, token))
    except KeyError:  # an added token may be plain text
        return token.encode()


def _sentence_piece(token: str) -> bytes:
    byte = _BYTE_TOKEN.fullmatch(token)
    return bytes.fromhex(byte[1]) if byte else token.replace("▁", " ").encode()
