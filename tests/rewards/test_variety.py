import pytest

from rewards import diversity, repetition

PROSE = "She buys 3 bags of apples. Each bag of apples holds 6, so she has 3 * 6 = 18 apples in all."


@pytest.mark.parametrize(
    "text",
    [
        "18",
        PROSE,
        "小明有三袋苹果，每袋有六个，所以他一共有十八个苹果。",
        f"| a | b |\n|{'-' * 30}|{'-' * 30}|\n| 1 | 2 |",
    ],
)
def test_ordinary_text_is_not_a_loop(text):
    assert repetition([text]) == [1]


@pytest.mark.parametrize("loop", ["no ", "Let me check again. ", "ab", "9", "!", "\n", "我不知道", "ฉันไม่รู้"])
def test_a_loop_scores_less_the_longer_it_runs(loop):
    short, long = repetition([PROSE + loop * 5, PROSE + loop * 1000])
    assert short > long == 0


def test_repetition_falls_from_the_tolerance_to_the_limit():
    assert repetition(["a b c d", "a b c a", "a b a b", "a a a a"], ngram=1, tolerance=0.25, limit=0.75) == [
        1,
        1,
        0.5,
        0,
    ]


def test_a_loop_in_parsed_reasoning_counts():
    assert repetition([[{"role": "assistant", "reasoning_content": "wait " * 99, "content": "4"}]]) == [0]


def test_copies_score_less_than_the_odd_one_out():
    assert diversity(["one two", "One, two!", "three"]) == [0.5, 0.5, 1]
    assert diversity(["one two", "two one"]) == pytest.approx([1 / 3] * 2)
    assert diversity(["我有苹果", "我有苹果"]) == [0, 0]


def test_only_completions_of_one_prompt_are_compared():
    first, second = ([{"role": "user", "content": question}] for question in "12")
    assert diversity(["a", "a", "a", "b"], prompts=[first, second, first, second]) == [0, 1, 0, 1]


def test_saying_nothing_is_no_way_to_a_good_score():
    assert repetition(["", " \n"]) == [0, 0]
    assert diversity(["", "...", "same", "same"]) == [0, 0, 0, 0]


@pytest.mark.parametrize(
    ("reward", "options"), [(repetition, {"ngram": 0}), (diversity, {"ngram": 0}), (repetition, {"tolerance": 0.9})]
)
def test_bad_options_are_named(reward, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        reward([""], **options)
