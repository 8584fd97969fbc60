"""Whether two pieces of LaTeX are equal. Only a `Checker` runs this file.

math-verify has to find them equal, and the rules here must find no difference. On its own it takes any two equations
that it cannot solve for the same, skips the middle of a chain, and rounds all small numbers to zero.
"""

import logging
import re
from functools import lru_cache
from itertools import combinations
from typing import Any

import sympy  # type: ignore[import-untyped, unused-ignore]
from math_verify import (  # type: ignore[import-untyped, unused-ignore]
    LatexExtractionConfig,
    LatexNormalizationConfig,
    parse,
    verify,
)
from math_verify.grader import (  # type: ignore[import-untyped, unused-ignore]
    is_assignment_relation,
    is_equation,
    is_relation,
)
from sympy.core.function import AppliedUndef  # type: ignore[import-untyped, unused-ignore]

# Its list of units has single letters, and would make `2t` equal to 2.
_LATEX = LatexExtractionConfig(
    normalization_config=LatexNormalizationConfig(
        basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="all", equations=False
    )
)
_HUGE = 10_000
_MIRRORED = {"<": ">", ">": "<", "<=": ">=", ">=": "<="}
_TOLERANCE = 1e-5
_NOT_EVALUATED = (AppliedUndef, sympy.Derivative, sympy.Integral, sympy.Sum, sympy.Product, sympy.Limit)
_BASE = re.compile(r"(?<![\w^])\d+_\{?(\d+)")
_OTHER_SCALE = re.compile(rf"\\circ|\\(?:arc)?(?:sin|cos|tan|cot|sec|csc)|\\log(?!_)|mod|{_BASE.pattern}")
_NAME = re.compile(
    r"\\frac ?\{ ?d(?:\^\{?\d\}?)? ?[a-zA-Z] ?\} ?\{ ?d ?[a-z](?:\^\{?\d\}?)? ?\}"
    r"|\\(?:begin|end|operatorname|mathbb)\{\w+\}|\\[a-zA-Z]+|[a-zA-Z]'*"
)


def check(question: str, *latex: str) -> bool:
    return _are_equal(*latex) if question == "equal" else _is_false(*latex)


def warm_up() -> None:
    """The parser and sympy load much on first use, which must not count as a check's time."""
    logging.disable()
    _are_equal(r"\frac{\sqrt{2}}{2} + (x+1)^2", r"\sin(\pi/4) + x^2 + 2x + 1")
    _are_equal(r"y = 2x + 1", r"2x - y = 3")
    _are_equal(r"(1, 2] \cup \{3.5\}", r"1 < x \le 2")


def _are_equal(gold: str, answer: str) -> bool:
    bases = [_BASE.findall(side) for side in (gold, answer)]
    if all(bases) and set(bases[0]) != set(bases[1]):  # the parser drops them
        return False
    gold, answer = _with_distinct_names(gold, answer)
    expected, given = _parse(gold), _parse(answer)
    if expected is None or given is None or (_is_huge(given) and not _is_huge(expected)):
        return False
    if is_equation(given) and not _OTHER_SCALE.search(answer):
        # The answer's working must hold. Its first term is the name of the result, or a side of the gold equation.
        is_named = is_equation(expected) or isinstance(_terms(given)[0], sympy.Symbol)
        if _has_false_step(_terms(given)[is_named:]):
            return False
    return _same(expected, given)


def _is_false(equation: str) -> bool:
    parsed = None if _OTHER_SCALE.search(equation) else _parse(equation)
    return is_equation(parsed) and not _is_huge(parsed) and _has_false_step(_terms(parsed))


def _with_distinct_names(*sides: str) -> list[str]:
    """The parser reads `R` as `r`, `y'` as `y` and `dy/dx` as 0. Each of those gets a letter that neither side uses."""
    names = [{"".join(name.split()) for name in _NAME.findall(side)} for side in sides]
    confused = {name for own in names for name in own if "'" in name or name.startswith(r"\frac{")}
    confused |= {name for own in names for name in own if len(name) == 1 and name.isupper() and name.lower() in own}
    used = {name[0].lower() for own in names for name in own}
    letters = dict(zip(sorted(confused), (letter for letter in "qwjkuvzpsothbcmn" if letter not in used), strict=False))

    def renamed(name: re.Match[str]) -> str:
        letter = letters.get("".join(name[0].split()))
        return f" {letter}" if letter else name[0]

    return [_NAME.sub(renamed, side) for side in sides]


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


def _same(expected: Any, given: Any) -> bool:
    """Our rules come first, because they refute most wrong answers far sooner than simplifying does."""
    return _agree(expected, given) and verify(expected, given, timeout_seconds=None, allow_set_relation_comp=True)


def _agree(expected: Any, given: Any) -> bool:
    if is_relation(expected) and is_relation(given):
        return _relations_agree(expected, given)
    if is_equation(expected) or is_equation(given):
        return _agree(*(_terms(side)[-1] if is_equation(side) else side for side in (expected, given)))
    if is_relation(given):  # an inequality stands for a set only once it is solved: `3x + 1 > 7` may be the question
        return all(_is_unknown(link.lhs) or _is_unknown(link.rhs) for link in _links(given))
    if _members(expected) and _members(given):
        return _members_agree(expected, given)
    # math-verify has rules of its own for a lone name, such as `e`.
    return isinstance(expected, sympy.Symbol) or isinstance(given, sympy.Symbol) or not _differ(expected, given)


def _relations_agree(expected: Any, given: Any) -> bool:
    if is_assignment_relation(expected) and is_assignment_relation(given):
        (name, *steps, value), (own_name, *own_steps, own_value) = _terms(expected), _terms(given)
        # A step with an unknown of its own is no working, but a further claim, as in `x = y = 1`.
        claims = [step for step in steps if step.free_symbols - value.free_symbols]
        own_claims = [step for step in own_steps if step.free_symbols - own_value.free_symbols]
        if claims and own_claims and not _all_same(claims, own_claims):
            return False
        return _equations_agree((name, value), (own_name, own_value))
    links, own_links = _links(expected), _links(given)
    if not expected.free_symbols:  # `2^6 = 64` says more than that its sides are equal, as those of `1 = 1` are
        return sorted(map(_wording, links)) == sorted(map(_wording, own_links))
    if is_equation(expected) and is_equation(given):
        if is_assignment_relation(expected) or is_assignment_relation(given):
            return _equations_agree(*((terms[0], terms[-1]) for terms in (_terms(expected), _terms(given))))
        pairs = zip(links, own_links, strict=False)
        return all(_equations_agree(link.args, own.args) for link, own in pairs)
    return True


def _equations_agree(expected: tuple[Any, Any], given: tuple[Any, Any]) -> bool:
    if _all_same(expected, given) or _all_same(expected, given[::-1]):
        return True
    if not all(isinstance(side, sympy.Expr) and not side.is_Matrix for side in (*expected, *given)):
        return False
    (name, value), (own_name, own_value) = expected, given
    if name == own_name and _is_unknown(name) and not (value.has(name) or own_value.has(name)):
        return False
    gap, own_gap = sympy.simplify(name - value), sympy.simplify(own_name - own_value)
    if gap.is_zero or own_gap.is_zero:  # an identity is told from another only by its sides
        return False
    return bool(sympy.simplify(gap / own_gap).is_number or sympy.solve(gap, gap.free_symbols))


def _members_agree(expected: Any, given: Any) -> bool:
    members, own = _members(expected), _members(given)
    # `x_1 = 3, x_2 = 5` are roots, in any order. Values for `x = 3, y = 5` that come without names have its order.
    names = {str(_terms(member)[0]).partition("_")[0] for member in members if is_assignment_relation(member)}
    if not isinstance(expected, sympy.FiniteSet) or (len(names) > 1 and not any(map(is_relation, own))):
        return len(members) == len(own) and all(map(_agree, members, own))
    if len(set(members)) == len(members):  # repeats count only where the gold answer has some
        own = list(dict.fromkeys(own))
    for member in members:
        if (index := next((i for i, other in enumerate(own) if _same(member, other)), None)) is None:
            return False
        del own[index]
    return not own


def _all_same(expected: Any, given: Any) -> bool:
    return len(expected) == len(given) and all(map(_same, expected, given))


def _has_false_step(terms: list[Any]) -> bool:
    """A term with unknowns that a later one lacks may be a formula whose values were put in, as in `mc^2 = 9`."""
    pairs = (pair for pair in combinations(terms, 2) if pair[0].free_symbols <= pair[1].free_symbols)
    return any(_differ(a, b, 0.0 if b.free_symbols else max(_rounding(a), _rounding(b))) for a, b in pairs)


def _rounding(term: Any) -> float:
    """How far a result may be from its working: just under a unit of its last digit."""
    if not isinstance(term, sympy.Integer | sympy.Float):
        return 0.0
    return 0.999 * 10.0 ** -len(f"{float(term):.12f}".rstrip("0").partition(".")[2])


def _differ(one: Any, other: Any, slack: float = 0.0) -> bool:
    """Whether their values are shown to differ, at one arbitrary point. False wherever that cannot be worked out."""
    for side in (one, other):
        if not isinstance(side, sympy.Expr) or side.is_Matrix or side.has(*_NOT_EVALUATED, sympy.UnevaluatedExpr):
            return False
    symbols = one.free_symbols | other.free_symbols
    values = {name: sympy.Rational(53 + 14 * n, 97) for n, name in enumerate(sorted(map(str, symbols)))}
    point = {symbol: (values | {"i": sympy.I})[str(symbol)] for symbol in symbols}
    try:
        first, second = (side.evalf(30, subs=point) for side in (one, other))
        # What cancels to nothing comes out as a tiny number without one sure digit.
        return bool(abs(first - second) > max(slack, _TOLERANCE * abs(first) + 1e-100)) and first.is_finite is True
    except (TypeError, ValueError, ArithmeticError, NotImplementedError):
        return False


def _links(relation: Any) -> list[Any]:
    return list(relation._unsorted_args) if isinstance(relation, sympy.And) else [relation]


def _terms(equation: Any) -> list[Any]:
    links = _links(equation)
    return [links[0].lhs, *(link.rhs for link in links)]


def _wording(link: Any) -> str:
    return min(str(link), str(sympy.Rel(link.rhs, link.lhs, _MIRRORED.get(link.rel_op, link.rel_op), evaluate=False)))


def _members(collection: Any) -> list[Any]:
    """In the order in which they were written. `(1, 2)` is parsed as an interval, though it may be a pair."""
    if isinstance(collection, sympy.Interval):
        return [collection.start, collection.end]
    if isinstance(collection, sympy.MatrixBase):
        return list(collection)
    if isinstance(collection, sympy.Tuple | sympy.FiniteSet):
        return list(getattr(collection, "_unsorted_args", collection.args))
    return []


def _is_unknown(side: Any) -> bool:
    return isinstance(side.args[0] if isinstance(side, sympy.Abs) else side, sympy.Symbol | AppliedUndef)
