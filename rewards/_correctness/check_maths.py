"""Whether two pieces of LaTeX are equal, by math-verify. Only a `Checker` runs this file."""

import logging
from functools import lru_cache
from typing import Any

import sympy  # type: ignore[import-untyped, unused-ignore]
from math_verify import (  # type: ignore[import-untyped, unused-ignore]
    LatexExtractionConfig,
    LatexNormalizationConfig,
    parse,
    verify,
)

# Its list of units has single letters, and would make `2t` equal to 2.
_LATEX = LatexExtractionConfig(
    normalization_config=LatexNormalizationConfig(
        basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="all", equations=False
    )
)
_HUGE = 10_000


def check(gold: str, answer: str) -> bool:
    expected, given = _parse(gold), _parse(answer)
    if expected is None or given is None or (_is_huge(given) and not _is_huge(expected)):
        return False
    if not verify(expected, given, timeout_seconds=None, allow_set_relation_comp=True):
        return False
    if all(isinstance(side, sympy.Expr) and side.is_number and side.is_finite for side in (expected, given)):
        # It rounds decimals to six places, at which all small numbers are equal.
        return bool(abs((expected - given).evalf()) <= 1e-5 * abs(expected.evalf()) + 1e-100)
    return True


def warm_up() -> None:
    """The parser and sympy load much on first use, which must not count as a check's time."""
    logging.disable()
    check(r"\frac{\sqrt{2}}{2} + (x+1)^2", r"\sin(\pi/4) + x^2 + 2x + 1")
    check(r"y = 2x + 1", r"2x - y = 3")
    check(r"(1, 2] \cup \{3.5\}", r"1 < x \le 2")


@lru_cache(maxsize=64)
def _parse(latex: str) -> Any:
    parsed = parse(rf"$\boxed{{{latex}}}$", [_LATEX], "no_fallback", "first_match", parsing_timeout=None)
    return parsed[0] if parsed else None


def _is_huge(expression: Any) -> bool:
    """Spots towers of powers and large factorials, innermost first, without waiting for them to time out."""
    for node in sympy.postorder_traversal(expression):
        if isinstance(node, sympy.Pow | sympy.factorial) and node.args[-1].is_number:
            size = abs(node.args[-1].evalf())
            if size.is_finite and size > _HUGE:
                return True
    return False
