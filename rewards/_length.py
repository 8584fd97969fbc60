"""A reward for the length of a completion."""

from collections.abc import Callable, Sequence
from typing import Any


def length(
    completion_ids: Sequence[Sequence[int]],
    *,
    min_tokens: int = 0,
    max_tokens: int | None = None,
    margin: int | None = None,
    **_: Any,
) -> list[float]:
    """1 from `min_tokens` to `max_tokens`, falling in a line to 0 at `margin` tokens outside that band.

    The margin defaults to the bound that was passed, so an empty completion and one of twice `max_tokens` score 0.
    """
    if max_tokens is None and min_tokens == 0:
        raise ValueError("give max_tokens, min_tokens or both")
    score = band(min_tokens, max_tokens, margin)
    return [score(len(ids)) for ids in completion_ids]


def band(min_tokens: int, max_tokens: int | None, margin: int | None) -> Callable[[int], float]:
    """Return a function that scores a number of tokens, as `length` describes."""
    if min_tokens < 0 or (margin or 0) < 0 or (max_tokens is not None and max_tokens < min_tokens):
        raise ValueError("min_tokens and margin must be 0 or more, and max_tokens at least min_tokens")

    def score(tokens: int) -> float:
        nearest = max(tokens, min_tokens) if max_tokens is None else min(max(tokens, min_tokens), max_tokens)
        if tokens == nearest:
            return 1.0
        width = nearest if margin is None else margin
        return max(0.0, 1 - abs(tokens - nearest) / width) if width else 0.0

    return score
