"""Completions that the limit on their length ended."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rewards import adaptive, code, correctness, integer, json_format

REASONS = ["length", "stop", None]


def scores(reward, text, **keywords):
    return reward(completions=[text] * 3, finish_reasons=REASONS, **keywords)


@pytest.mark.parametrize(
    ("text", "gold"),
    [
        ("First 16, then 17, then 18", "18"),
        ("The answer is 18", "18"),
        ("Answer: 18\nTo see why, we", "18"),
        ("#### 18", "18"),
        ('{"answer": 18', "18"),
        ("<answer>18", "18"),
        ("<think>Is it <answer>18</answer>? Let me", "18"),
        ("\\boxed{18}. That is wrong. We have 16, then 17, and she has 18 ", "18"),
        ("B", "B"),
        ("The capital is Paris", "Paris"),
        ("So it is $x^2$", "x^2"),
    ],
)
def test_where_a_cut_off_text_ends_is_no_answer(text, gold):
    assert scores(correctness, text, answer=[gold] * 3) == [0, 1, 1]
    assert correctness([text], answer=[gold]) == [1]


@pytest.mark.parametrize(
    ("text", "gold", "other"),
    [
        ("<answer>18</answer> Next, 19 and 20", "18", "20"),
        ("<think>17?</think>So \\boxed{18}. To repeat, the answer is 1", "18", "1"),
        ("<answer>The answer is 18</answer>", "18", "17"),
        ("\\boxed{B} It beats the option A", "B", "A"),
        ("<answer>Paris</answer> is far from Lyon", "Paris", "Lyon"),
    ],
)
def test_a_cut_off_text_scores_by_its_closed_tag_or_box(text, gold, other):
    assert correctness([text] * 2, finish_reasons=["length"] * 2, answer=[gold, other]) == [1, 0]


@given(st.integers(0, 10**6), st.sampled_from(["So \\boxed{%s}", "<answer>%s</answer>"]), st.data())
def test_no_beginning_of_an_answer_scores_for_any_gold(number, form, data):
    text = form % number
    beginning = text[: data.draw(st.integers(0, len(text) - 1))]
    golds = [str(number)[:size] for size in range(1, 8)]
    assert correctness([beginning] * 7, finish_reasons=["length"] * 7, answer=golds) == [0] * 7


def test_a_wrapped_reward_learns_of_the_cut_too():
    assert scores(adaptive("correctness"), "17, and then 18", answer=["18"] * 3) == [0, 1, 1]


def test_an_integer_in_reasoning_that_was_cut_off_is_a_draft():
    assert scores(integer, "<reasoning>Say <answer>4</answer>, or") == [0, 1, 1]
    assert scores(integer, "<reasoning>2 + 2</reasoning><answer>4</answer> and") == [1, 1, 1]


def test_json_that_was_cut_off_must_show_its_end():
    assert scores(json_format, "1234") == [0, 1, 1]
    assert scores(json_format, '{"a": 1234}\n\n') == [1, 1, 1]
    assert scores(json_format, "<out>1234</out> and", tag="out") == [1, 1, 1]
    assert scores(json_format, "```json\n1234\n```\nand", fenced=True) == [1, 1, 1]


@pytest.mark.parametrize(
    ("text", "if_cut"),
    [
        ("def double(n):\n    return 2 * n", 0),
        ("```python\ndef double(n):\n    return 2 * n", 0),
        ("    return 2 * n", 0),
        ("```python\ndef double(n):\n    return 2 * n\n```\nFor example:\n```python\nprint(dou", 1),
        ("<answer>def double(n):\n    return 2 * n</answer> It", 1),
        ("    return 2 * n\n\n\ndef triple(n", 1),
    ],
)
def test_code_that_was_cut_off_counts_only_where_it_was_closed(text, if_cut):
    row = {"prompts": 'def double(n):\n    """Twice n."""\n', "tests": "assert double(4) == 8", "entry_point": "double"}
    assert scores(code, text, **{name: [value] * 3 for name, value in row.items()}) == [if_cut, 1, 1]
