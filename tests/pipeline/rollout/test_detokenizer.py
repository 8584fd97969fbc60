from array import array
from unittest.mock import patch

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers
from transformers import PreTrainedTokenizerFast

from pipeline.rollout.detokenizer import Detokenizer
from tests.tiny import VOCABULARY, make_tokenizer

WORDS = ["<s>", "▁", "▁▁", "a", "▁a", "▁.", ".", "é", "▁n't", "<0x", "<0xZZ>", "##a"]
PIECES = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]


def pieces(decoder, kind=PreTrainedTokenizerFast, **options):
    tokens = [*(f"<0x{byte:02X}>" for byte in range(256)), *WORDS]
    backend = Tokenizer(models.Unigram([(token, -1.0) for token in tokens], 256, byte_fallback=True))
    backend.decoder = decoder
    return kind(tokenizer_object=backend, bos_token="<s>", **options)


def with_additions(tokenizer):
    tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.add_tokens(["<Think>", "two words", "é!", "→Ġ", AddedToken("<Odd>", special=True, normalized=True)])
    return tokenizer


class Shouting(PreTrainedTokenizerFast):
    def _decode(self, token_ids, **options):
        return super()._decode(token_ids, **options).replace("é", "É")


KNOWN = {
    "byte level": with_additions(make_tokenizer()),
    "as Gemma": with_additions(pieces(decoders.Sequence(PIECES))),
    "as Llama 2": with_additions(pieces(decoders.Sequence([*PIECES, decoders.Strip(" ", 1, 0)]))),
}
OTHERS = {
    "word piece": pieces(decoders.WordPiece()),
    "no decoder": pieces(None),
    "tidying": pieces(decoders.Sequence(PIECES), clean_up_tokenization_spaces=True),
    "own code": pieces(decoders.Sequence(PIECES), Shouting),
}


@pytest.mark.parametrize("name", KNOWN | OTHERS)
@given(ids=st.lists(st.integers(0, VOCABULARY + 10) | st.integers(256, 272)), skip=st.booleans())
@example(ids=[256, 258, 263, 261, 0xC3, 0xA9], skip=True)
def test_any_ids_give_the_tokenizers_own_text(name, ids, skip):
    tokenizer = (KNOWN | OTHERS)[name]
    assert Detokenizer(tokenizer).decode(array("i", ids), skip) == tokenizer.decode(ids, skip_special_tokens=skip)


@pytest.mark.parametrize("name", KNOWN)
def test_every_token_is_spelled_as_the_tokenizer_spells_it(name):
    tokenizer, detokenizer = KNOWN[name], Detokenizer(KNOWN[name])
    for index in range(len(tokenizer)):
        assert detokenizer.decode([index, index]) == tokenizer.decode([index, index])


@pytest.mark.parametrize("name", KNOWN)
def test_the_common_kinds_decode_without_the_tokenizer(name):
    tokenizer, detokenizer = KNOWN[name], Detokenizer(KNOWN[name])
    ids = tokenizer.encode("a é.", add_special_tokens=False)
    with patch.object(tokenizer, "decode", side_effect=AssertionError):
        assert detokenizer.decode(ids) == "a é."
