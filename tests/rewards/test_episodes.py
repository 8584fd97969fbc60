"""What each built-in reads of an episode with tools."""

import shutil
from functools import partial

import pytest

import rewards
from tests.rewards.messages import asks, calls, result, says
from tests.rewards.test_any_text import BYTES

FORMATTED = "<reasoning>so</reasoning><answer>42</answer>"
ADD = "```python\ndef add(a, b):\n    return a %s b\n```"
ANSWER_CHECKS = [  # each with a right and a wrong answer
    pytest.param(partial(rewards.correctness, answer=["42"]), "\\boxed{42}", "\\boxed{41}", id="correctness"),
    pytest.param(rewards.integer, "<answer>42</answer>", "<answer>many</answer>", id="integer"),
    pytest.param(rewards.json_format, '{"a": 1}', "{", id="json_format"),
    pytest.param(partial(rewards.regex, wanted="42", unwanted="41"), "42", "41", id="regex"),
    pytest.param(partial(rewards.regex, unwanted="41"), "42", "41", id="unwanted"),
    *(
        pytest.param(reward, FORMATTED, "42", id=reward.__name__)
        for reward in (rewards.strict_format, rewards.soft_format, rewards.incremental_format)
    ),
    pytest.param(
        partial(rewards.code, tests=[["assert add(1, 2) == 3"]], unsafe_no_sandbox=not shutil.which("bwrap")),
        ADD % "+",
        ADD % "-",
        id="code",
    ),
]


@pytest.mark.parametrize(("reward", "right", "wrong"), ANSWER_CHECKS)
def test_an_answer_check_reads_the_last_turn_only(reward, right, wrong):
    def episode(earlier, last):
        return [calls({"x": earlier}, earlier, reasoning_content=earlier), result(earlier), says(last)]

    assert [reward([episode(*texts)])[0] for texts in [(wrong, right), (right, wrong), (right, "")]] == [1, 0, 0]


@pytest.mark.parametrize(("reward", "right", "wrong"), ANSWER_CHECKS)
def test_an_episode_without_a_final_answer_earns_nothing(reward, right, wrong):
    call = calls({"x": right}, right)
    for episode in ([], [call], [call, result(right)], [call, result(right), call]):
        assert reward([episode]) == [0]
    reasons = ("stop", "tool_budget", "tool_limit", "failed")
    assert [reward([[says(right)]], finish_reasons=[reason])[0] for reason in reasons] == [1, 0, 0, 0]


def test_a_last_turn_that_was_cut_off_counts_only_what_it_closed():
    episodes = [[calls({}), result("42"), says(text)] for text in ("So 42", "\\boxed{42} and")]
    assert rewards.correctness(episodes, answer=[42, 42], finish_reasons=["length"] * 2) == [0, 1]


def test_a_section_that_the_prompt_opens_does_not_reach_into_later_turns():
    episode = [calls({}, "Hm.</reasoning>"), result("42"), says("It is 42.")]
    assert rewards.correctness([episode], [[asks("?"), says("<reasoning>")]], answer=[42]) == [1]


def test_repetition_counts_the_models_calls_and_not_the_results():
    loop = "and so it goes on " * 30
    searches = [
        each for name in ("Anna", "Bo", "Cy", "Di", "Ed", "Flo") for each in (calls({"name": name}), result(loop))
    ]
    stuck = [calls({"name": "Anna"}), result("214")] * 30
    looping = [calls({}, reasoning_content=loop), result("214"), says("Room 214.")]
    assert rewards.repetition([[*searches, says("None.")], stuck, looping, []]) == [1, 0, 0, 0]


def test_diversity_compares_calls_and_not_results():
    def episode(name, found):
        return [calls({"name": name}), result(found), says("Done")]

    assert rewards.diversity([episode("Anna", "one"), episode("Anna", "two")]) == [0, 0]
    assert min(rewards.diversity([episode("Anna", "one"), episode("Bo", "one")])) > 0


@pytest.mark.parametrize(
    ("first", "written", "expected"),
    [
        (calls({}, reasoning_content="short"), "<think>short</think>", 1),
        (calls({}, "<think>short</think>"), "<think>short</think>", 1),
        (calls({}), "", 0),
        (calls({}, "</think>"), "</think>", 0),
    ],
)
def test_a_tool_cannot_think_for_the_model(first, written, expected):
    printed = "<think>a tool</think>"
    ids = BYTES.encode(f"{written}call{printed}done").ids
    episode = [first, result(printed), says("done")]
    assert rewards.thinking([ids], completions=[episode], tokenizer=BYTES) == [expected]


@pytest.mark.parametrize("arguments", [None, "text", 3, [1, {"a": None}], {"\ud800": "\udfff"}])
def test_any_arguments_and_results_are_scored(arguments):
    episode = [calls(arguments, name="\ud800"), result([1, "two"]), says("42")]
    assert rewards.repetition([episode]) == rewards.diversity([episode]) == [1]
    assert rewards.correctness([episode], answer=[42]) == [1]
