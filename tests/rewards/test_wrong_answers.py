"""Wrong answers that hold the gold one or look like it. A policy would find any that scores."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rewards import correctness, json_format, regex


def scores(answers, gold, form="So it is $\\boxed{{{}}}$."):
    return dict(zip(answers, correctness([form.format(a) for a in answers], answer=[gold] * len(answers)), strict=True))


@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        ("2", ["2", "2 kg", "x = 2", "\\frac{4}{2}"], ["2ab", "2xyz", "2\\alpha", "2-k", "k-2", "f(2)", "x_2", "2i"]),
        ("3", ["3.0", "1 + 2 = 3"], ["(-\\infty, 3]", "[3, \\infty)", "(3, y)", "(a, b, 3)", "\\sin 3", "1 + 1 = 3"]),
        ("1 3 5", ["1 3 5"], ["2 2 5", "13 5", "5 3 1", "9"]),
        ("x^2 + y^2 = 1", ["y^2 + x^2 = 1", "x^2 + y^2 - 1 = 0"], ["x^2 + y^2 = 2", "1 = 1", "x^2 - y^2 = 1"]),
        ("2^6 = 64", ["2^6 = 64"], ["1 = 1", "2^5 = 32", "2^6 = 65"]),
        ("\\frac{\\sqrt{2}}{2}", ["\\frac{1}{\\sqrt{2}}"], ["1 + 1 = \\frac{\\sqrt{2}}{2}"]),
        ("R - r", ["-r + R"], ["r - R", "0"]),
        ("y' = 2y", ["y' = 2y"], ["y = 2y", "y'' = 2y"]),
        ("x = 3, y = 5", ["y = 5, x = 3"], ["x = 5, y = 3"]),
        ("The roots are $\\boxed{2}$ and $\\boxed{-7}$.", ["2, -7", "-7, 2"], ["2", "-7", "2, 7"]),
        ("It is $\\boxed{1,000}$, and a check gives $\\boxed{1000}$.", ["1000"], ["1, 0"]),
    ],
)
def test_only_the_whole_of_the_gold_answer_scores(gold, right, wrong):
    assert scores(right + wrong, gold) == dict.fromkeys(right, 1) | dict.fromkeys(wrong, 0)


@given(
    number=st.integers(2, 999),
    formula=st.sampled_from(["{}ab", "{}pq", "{} - k", "n + {}", "(-\\infty, {}]", "({}, z)", "\\sqrt{{{}}}", "{}^n"]),
    form=st.sampled_from(["$\\boxed{{{}}}$", "<answer>{}</answer>", "#### {}", "The answer is ${}$."]),
)
def test_a_number_inside_a_formula_is_not_that_number(number, formula, form):
    assert list(scores([str(number), formula.format(number)], str(number), form).values()) == [1, 0]


def test_a_score_does_not_depend_on_the_other_completions():
    gold, answer = "y=e^{-2t}(3\\cos t-5\\sin t)", "\\boxed{{y=\\frac{{{}\\cos t-5\\sin t}}{{e^{{2t}}}}}}"
    right, wrong = answer.format(3), [answer.format(digit) for digit in (1, 2, 4, 6, 7, 8, 9)]
    assert correctness([right, *wrong], answer=[gold] * 8) == [1] + [0] * 7
    assert correctness([*wrong, right], answer=[gold] * 8) == [0] * 7 + [1]


@pytest.mark.parametrize(
    "reward",
    [
        lambda texts: regex(texts, wanted='^"(a|aa)+"$'),
        lambda texts: json_format(texts, schema={"pattern": "^(a|aa)+$"}),
    ],
    ids=["regex", "json_format"],
)
def test_a_check_that_does_not_end_takes_no_time_from_the_next(reward, monkeypatch):
    monkeypatch.setattr("rewards._checker.SECONDS", 0.1)
    endless = f'"{"a" * 80}b"'
    assert reward([endless, endless, endless, '"aaaa"']) == [0, 0, 0, 1]
