import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from actors import masking
from actors.errors import InputError, RunError, summary
from actors.masking import MASK, could_be, masked, masked_values, remember_secrets, restored


@pytest.fixture(autouse=True)
def _nothing_remembered(monkeypatch):
    monkeypatch.setattr(masking, "_remembered", set())


@pytest.mark.parametrize(
    "args",
    [
        {"api_key": "plain"},
        {"apiKey": "plain"},
        {"OPENAI_API_KEY_2": "plain"},
        {"db_password": "cat"},
        {"client_secret": "cat"},
        {"hf_token": "abc"},
        {"token": "9f8e7d6c5b4a"},
        {"grader_key": "my-own-grader-key"},
        {"key": "QwErTyUiOpAsDfGhJkLzXc"},
    ],
)
def test_a_secret_is_known_by_its_name(args):
    assert masked_values({"rewards": [{"args": args}]}) == {"rewards": [{"args": dict.fromkeys(args, MASK)}]}


def test_all_below_a_secrets_name_is_secret():
    given = {"headers": {"Authorization": "Basic abc", "Accept": "json"}, "credentials": {"a": ["b"], "on": True}}
    expected = {"headers": {"Authorization": MASK, "Accept": "json"}, "credentials": {"a": [MASK], "on": True}}
    assert masked_values(given) == expected


def test_ordinary_options_and_text_are_no_secrets():
    values = {
        "max_tokens": 1_000_000,
        "tokenizer": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "eos_token": "<|endoftext|>",
        "stop_token": "END_OF_TURN",
        "key": "reward_model.ground_truth",
        "answer_key": "answerKey",
        "keys": ["question", "solution_2"],
        "keywords": ["step-by-step"],
        "api_key": "EMPTY",
        "api_key_env": "MY_KEY",
        "api_key_file": "/run/secrets/key",
        "author": "jane-doe-1990",
        "url": "http://localhost:8000/v1?api-version=2024-10-21",
        "text": "The task-specific-fine-tuning key: 42. password = input(); api_key = settings.get_key_v2()",
    }
    assert masked_values(values) == values


@pytest.mark.parametrize(
    ("before", "secret", "after"),
    [
        ("Incorrect API key provided: ", "sk-proj-" + "a1B2" * 6, "."),
        ("'", "hf_" + "aB" * 17, "'"),
        ("postgres://me:", "p%40ss", "@db/answers"),
        ("GET https://host/grade?q=1&key=", "abcdefgh", "&n=2"),
        ("{'Authorization': 'Bearer ", "0123456789abcdef", "'}"),
        ('{"api_key": "', "0123456789abcdef", '"}'),
    ],
)
def test_a_secret_is_known_by_its_shape(before, secret, after):
    assert masked(before + secret + after) == before + MASK + after


@given(st.text(), st.text(), st.integers(0, 500))
def test_a_known_secret_is_masked_in_any_text_and_before_it_is_shortened(before, after, padding):
    remember_secrets({"headers": {"Authorization": "Bearer corr/ect horse"}})
    text = masked(f"{before}corr/ect horse, corr%2Fect%20horse{after}")
    assert (text, masked(text)) == (f"{before}{MASK}, {MASK}{after}",) * 2
    assert "cor" not in summary(ValueError("x" * padding + "corr/ect horse"))


def test_an_error_shows_no_secret_of_the_environment(monkeypatch):
    monkeypatch.setenv("GRADER_TOKEN", "0123-4567-89")
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "whatever1")
    for kind in (InputError, RunError):
        assert str(kind("0123-4567-89 whatever1")) == "<masked secret: $GRADER_TOKEN> whatever1"


def test_a_secret_from_the_environment_comes_back_from_there(monkeypatch):
    monkeypatch.setenv("GRADER_TOKEN", "0123-4567-89")
    stored = masked_values({"url": "http://host/0123-4567-89/grade", "home": "<masked secret: $PATH>"})
    assert could_be(stored["url"], "http://host/other/grade")
    assert not could_be(stored["url"], "http://elsewhere/other/grade")
    monkeypatch.setenv("GRADER_TOKEN", "9876-5432-10")
    assert restored(stored) == {"url": "http://host/9876-5432-10/grade", "home": "<masked secret: $PATH>"}
    monkeypatch.delenv("GRADER_TOKEN")
    assert restored(stored) == stored


@given(st.data())
@pytest.mark.parametrize(("shape", "signs"), list(zip(masking._SHAPES, masking._SIGNS, strict=True)))
def test_the_quick_look_for_signs_passes_over_no_text_that_has_a_secrets_shape(shape, signs, data):
    without_lookaheads = re.sub(r"\(\?=[^)]*\)", "", shape.pattern)  # which only lets more texts match
    text = data.draw(st.from_regex(without_lookaheads))
    assert any(sign in text.casefold() for sign in signs)
