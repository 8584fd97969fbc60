import math

import pytest

from rewards import environment_reward

REPORTED = [{"Wordle": 0.5}, {"Maze": -1.0}, {}, {"Wordle": None}, {"Wordle": 0.0}]


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        (None, [0.5, -1.0, None, None, 0.0]),
        ("Wordle", [0.5, None, None, None, 0.0]),
        ("Maze", [None, -1.0, None, None, None]),
    ],
)
def test_it_reports_the_value_of_the_named_class_or_of_any(environment, expected):
    assert environment_reward([[]] * 5, REPORTED, environment=environment, answer=[1] * 5) == expected


def test_an_error_in_get_reward_fails_only_that_classs_reward():
    reported = [{"Wordle": "KeyError: 'word'"}, {"Wordle": 1.0}]
    failed, scored = environment_reward([[], []], reported, environment="Wordle")
    assert math.isnan(failed) and (failed.cause, failed.by_text, scored) == ("KeyError: 'word'", False, 1.0)
    assert environment_reward([[], []], reported, environment="Maze") == [None, None]


def test_without_episodes_it_does_not_apply():
    assert environment_reward(["a", "b"], environment=["wordle", "maze"]) == [None, None]


def test_a_column_in_the_options_place_is_refused():
    with pytest.raises(ValueError, match="column `environment`"):
        environment_reward([[]], [{"Wordle": 1.0}], environment=["wordle"])
