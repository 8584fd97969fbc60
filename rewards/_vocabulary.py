"""Loading as much of a tokenizer as is needed to decode ids, without torch where possible."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any


@dataclass(frozen=True)
class Vocabulary:
    decode: Callable[..., str]
    added_tokens: Mapping[str, int]


def vocabulary_of(tokenizer: Any) -> Vocabulary:
    """Accept a Hub id, a folder, a tokenizer of `transformers` or `tokenizers`, or a processor."""
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = _load(os.fspath(tokenizer))
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)
    if hasattr(tokenizer, "get_added_vocab"):
        return Vocabulary(tokenizer.decode, tokenizer.get_added_vocab())
    if hasattr(tokenizer, "get_added_tokens_decoder"):
        added = tokenizer.get_added_tokens_decoder()
        return Vocabulary(tokenizer.decode, {token.content: index for index, token in added.items()})
    raise ValueError(f"tokenizer is {tokenizer!r:.80}; give the policy's Hub id, folder or tokenizer object")


@cache
def _load(name: str) -> Any:
    try:
        if file := _tokenizer_file(name):
            from tokenizers import Tokenizer

            return Tokenizer.from_file(file)
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(name)
    except Exception as error:  # The tokenizers library raises plain Exception.
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(f"tokenizer {name!r} cannot be loaded ({cause}); give the policy's Hub id or folder") from None


def _tokenizer_file(name: str) -> str | None:
    if os.path.isfile(name):
        return name
    if os.path.isdir(name):
        file = os.path.join(name, "tokenizer.json")
        return file if os.path.isfile(file) else None
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    try:
        return hf_hub_download(name, "tokenizer.json")
    except EntryNotFoundError:
        return None
