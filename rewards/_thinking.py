"""A reward for a closed thinking section and its length."""

import os
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

from ._length import band
from ._reasoning import Prompts, PromptTexts, opened_by_prompts, parsed_reasoning
from ._text import Completion, is_episode, text_of
from ._traits import Traits


class Vocabulary(NamedTuple):
    """As much of a tokenizer as is needed to read ids."""

    decode: Callable[..., str]
    added_tokens: Mapping[str, int]


@Traits(model="tokenizer", from_run=("tokenizer",), needs_thinking=True)
def thinking(
    completion_ids: Sequence[Sequence[int]],
    prompts: Prompts = None,
    prompt_texts: PromptTexts = None,
    completions: Sequence[Completion] | None = None,
    *,
    tokenizer: Any = None,
    start_marker: str = "<think>",
    end_marker: str = "</think>",
    min_tokens: int = 0,
    max_tokens: int | None = None,
    margin: int | None = None,
    template_opens: bool | None = None,
    **_: Any,
) -> list[float]:
    """0 without a closed, filled thinking section. Otherwise the score that `length` gives the section's tokens.

    `tokenizer` is the policy's: a Hub id, a folder or the object. Ids are read because decoding drops special tokens.
    In an episode with tools, the section is that of the first turn.
    """
    if not (start_marker.strip() and end_marker.strip()):
        raise ValueError("start_marker and end_marker must not be empty; give the text that the model writes")
    score = band(min_tokens, max_tokens, margin)
    vocabulary = _vocabulary_of(tokenizer)
    opened = opened_by_prompts(start_marker, len(completion_ids), prompts, prompt_texts, template_opens)
    scores = []
    for ids, completion, is_open in zip(completion_ids, completions or [""] * len(opened), opened, strict=True):
        own = _first_thought(list(ids), completion, end_marker, vocabulary)
        section = _section(own, start_marker, end_marker, is_open, vocabulary)
        filled = vocabulary.decode(section, skip_special_tokens=True).replace(start_marker, "").strip()
        scores.append(score(len(section)) if filled else 0.0)
    return scores


thinking.warm_up = partial(thinking, [])  # type: ignore[attr-defined]


def _first_thought(ids: list[int], completion: Completion, end: str, vocabulary: Vocabulary) -> list[int]:
    """Cut an episode's ids where its first turn stops thinking. Later ids may be a tool's, and nothing marks them."""
    if not is_episode(completion):
        return ids
    has_thought = parsed_reasoning(completion[:1]) or end in text_of(completion[:1])
    closing = _find(end, ids, vocabulary) if has_thought else None
    return ids[: closing.stop] if closing else []


def _section(ids: list[int], start: str, end: str, opened: bool | None, vocabulary: Vocabulary) -> list[int]:
    """Return the tokens between the markers. There are none if the section is missing or is not closed."""
    opening = _find(start, ids, vocabulary)
    if opening and opened and vocabulary.decode(ids[: opening.start], skip_special_tokens=True).strip():
        opening = None  # The prompt opened the section, so a later marker is only text inside it.
    if opening and (closing := _find(end, ids[opening.stop :], vocabulary)):
        return ids[opening.stop :][: closing.start]
    if opened is None:
        opened = start == "<think>"
    if opened and (closing := _find(end, ids, vocabulary)):
        return ids[: closing.start]
    return []


def _find(marker: str, ids: list[int], vocabulary: Vocabulary) -> range | None:
    """Return the positions of the tokens that make up the first `marker`."""
    token_id = vocabulary.added_tokens.get(marker)
    if token_id is not None:
        return range(ids.index(token_id), ids.index(token_id) + 1) if token_id in ids else None

    # Text has no fixed ids, since its ends merge with their neighbours. So narrow down the tokens that decode to it.
    def contains_marker(first: int, stop: int) -> bool:
        return marker in vocabulary.decode(ids[first:stop], skip_special_tokens=False)

    if not contains_marker(0, len(ids)):
        return None
    stop = bisect_left(range(len(ids)), True, key=lambda stop: contains_marker(0, stop))
    return range(bisect_left(range(stop), True, key=lambda first: not contains_marker(first, stop)) - 1, stop)


def _vocabulary_of(tokenizer: Any) -> Vocabulary:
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
    """Load a tokenizer, without importing torch if it has a tokenizer.json."""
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
