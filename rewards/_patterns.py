"""A reward for wanted and unwanted patterns."""

import time
from collections.abc import Sequence
from typing import Any

from ._checker import CpuBudget, seconds_needed
from ._reasoning import as_written
from ._text import Completion, FinishReasons, final_turns


def regex(
    completions: Sequence[Completion],
    finish_reasons: FinishReasons = None,
    *,
    wanted: str | list[str] | None = None,
    unwanted: str | list[str] | None = None,
    ignore_case: bool = False,
    **_: Any,
) -> list[float]:
    """The share of the `wanted` patterns that are found. 0 if an `unwanted` one is, or the completion is empty."""
    required, forbidden = _compile("wanted", wanted, ignore_case), _compile("unwanted", unwanted, ignore_case)
    if not (required or forbidden):
        raise ValueError("give wanted, unwanted or both: a regular expression, or a list of them")

    def score(text: str) -> float:
        deadline = time.process_time() + CpuBudget().seconds

        def found(pattern: Any) -> bool:
            remaining = max(0.001, deadline - time.process_time())
            return pattern.search(text, timeout=remaining, concurrent=False) is not None

        try:
            if not text.strip() or any(map(found, forbidden)):
                return 0.0
            return sum(map(found, required)) / len(required) if required else 1.0
        except (TimeoutError, MemoryError):
            return 0.0

    return [score(as_written(completion)) for completion in final_turns(completions, finish_reasons)]


regex.seconds_needed = seconds_needed  # type: ignore[attr-defined]


def _compile(option: str, patterns: str | list[str] | None, ignore_case: bool) -> list[Any]:
    import regex as engine  # type: ignore[import-untyped, unused-ignore]  # Unlike re, it has timeouts.

    compiled = []
    if isinstance(patterns, str):
        patterns = [patterns]
    for pattern in patterns or []:
        if not pattern:
            raise ValueError(f"{option} has an empty pattern, which any text matches; remove it")
        try:
            compiled.append(engine.compile(pattern, engine.IGNORECASE if ignore_case else 0))
        except engine.error as error:
            raise ValueError(f"{option}: {pattern!r} is not a regular expression ({error}); fix or escape it") from None
    return compiled
