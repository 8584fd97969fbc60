import subprocess
import sys

import pytest
from tokenizers import Tokenizer
from trl.chat_template_utils import parse_response, qwen3_template

from rewards import incremental_format, integer, soft_format, strict_format, thinking
from tests.tiny import make_tokenizer

CHAT = [{"role": "user", "content": "Reply after <think>"}]


def formats(completion, **keywords):
    return [reward([completion], **keywords)[0] for reward in (strict_format, soft_format, incremental_format)]


@pytest.fixture(scope="module", params=["text", "added token", "special token"])
def tokenizer(request):
    tokenizer = make_tokenizer()
    if request.param != "text":
        tokenizer.add_tokens(["<think>", "</think>"], special_tokens=request.param == "special token")
    return tokenizer


def think(text, tokenizer, **keywords):
    return thinking([tokenizer.encode(text, add_special_tokens=False)], tokenizer=tokenizer, **keywords)[0]


@pytest.mark.parametrize("tag", ["think", "reasoning"])
def test_formats_know_that_the_template_opened_the_section(tag):
    text = f"a</{tag}><answer>4</answer>"
    for told in (
        {"prompts": [CHAT], "prompt_texts": [f"assistant:<{tag}>\n"]},
        {"prompts": [f"Q <{tag}>"]},
        {"prompts": [[*CHAT, {"role": "assistant", "content": f"<{tag}>"}]]},
        {"prompts": [CHAT], "template_opens": True},
    ):
        assert formats(text, reasoning_tag=tag, **told) == [1, 1, 1]
        assert formats("", reasoning_tag=tag, **told) == [0, 0, 0]
        assert formats(text[1:], reasoning_tag=tag, **told) == [0, 0, 0.8]
    for told in ({"prompts": ["Q"]}, {"prompt_texts": [f"<{tag}>\n</{tag}>\n"]}, {"template_opens": False}):
        assert formats(text, reasoning_tag=tag, **told) == [0, 0, 0.6]
    assert strict_format([text], prompts=[CHAT], reasoning_tag=tag) == [tag == "think"]


@pytest.mark.parametrize(
    ("opening", "text", "expected"),
    [
        ("", "<think>a</think>\n<answer>4</answer>", [1, 1, 1]),
        ("<think>\n", "a</think>\n<answer>4</answer>", [1, 1, 1]),
        ("", "<think>a</think><answer>4</answer> Bye", [0, 1, 0.8]),
        ("", "<think>cut off", [0, 0, 0.2]),
        ("", "<think> </think><answer>4</answer>", [0, 0, 0.4]),
    ],
)
def test_formats_of_a_message_that_trl_has_parsed(opening, text, expected):
    tokenizer = make_tokenizer()
    tokenizer.response_template = qwen3_template
    prompt = f"<|im_start|>assistant\n{opening}"
    prefix, ids = (tokenizer.encode(part, add_special_tokens=False) for part in (prompt, text))
    message = parse_response(tokenizer, ids, prefix=prefix)
    assert "think>" not in message["content"]
    assert formats([message], reasoning_tag="think", prompt_texts=[prompt]) == expected


def test_parsed_thinking_does_not_spoil_a_reasoning_section_in_the_content():
    message = {"role": "assistant", "thinking": "hm", "content": "<reasoning>a</reasoning><answer>4</answer>"}
    assert formats([message]) == [1, 1, 1]


def test_integer_wants_one_integer_in_ascii_digits():
    right, wrong = ["0", " -12\n", "9" * 5000], ["", "-", "1.0", "1,000", "1_0", "١٢", "1 2", "1</answer><answer>2"]
    assert integer([f"<answer>{answer}</answer>" for answer in right + wrong]) == [1] * 3 + [0] * 8
    assert integer(["4", "<think><final>x</final></think><final>4</final>"], answer_tag="final") == [0, 1]


def test_thinking_must_be_closed_and_filled(tokenizer):
    assert think("<think>one two</think>three", tokenizer) == 1
    for text in ("", "one", "<think>one", "<think>\n </think>one", "</think>one<think>", "<think><think></s></think>"):
        assert think(text, tokenizer) == 0, text


def test_only_the_tokens_between_the_markers_are_counted(tokenizer):
    scores = [think(f"<think>{' one' * n}</think> two two", tokenizer, min_tokens=4, max_tokens=4) for n in (2, 4, 5)]
    assert scores == [0.5, 1, 0.75]


def test_thinking_that_the_template_opened(tokenizer):
    text = " one two</think> three"
    assert think(text, tokenizer, prompt_texts=["assistant:<think>\n"], min_tokens=4) == 0.5
    assert think(text, tokenizer, prompts=[CHAT]) == 1
    assert think(text, tokenizer, prompts=[CHAT], prompt_texts=["assistant:"]) == 0
    assert think(text, tokenizer, template_opens=False) == 0
    assert think("</think> one", tokenizer, template_opens=True) == 0


def test_other_markers_are_found_though_they_merge_with_their_neighbours():
    tokenizer, markers = make_tokenizer(), {"start_marker": "[go]", "end_marker": "answer"}
    assert tokenizer.tokenize(" answer") == ["Ġanswer"] != tokenizer.tokenize("answer")
    assert think("[go] one two answer", tokenizer, min_tokens=2, max_tokens=2, margin=0, **markers) == 1
    assert think(" one two answer", tokenizer, **markers) == 0


def test_spelling_out_the_tokenizers_own_end_marker_does_not_close_the_section():
    tokenizer = make_tokenizer()
    spelled = tokenizer.encode("<think> one</think>", add_special_tokens=False)
    assert thinking([spelled], tokenizer=Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())) == [1]
    tokenizer.add_tokens(["</think>"])
    assert thinking([spelled], tokenizer=tokenizer) == [0]


def test_a_tokenizer_in_a_folder_is_loaded_once_and_without_torch(tmp_path):
    tokenizer = make_tokenizer()
    tokenizer.save_pretrained(tmp_path)
    program = f"""
import os, sys
from rewards import thinking
thinking.warm_up(tokenizer=sys.argv[1], max_tokens=5)
os.remove(sys.argv[1] + "/tokenizer.json")
assert thinking([{tokenizer.encode("<think> one</think>")}], tokenizer=sys.argv[1]) == [1]
assert not {{"torch", "transformers"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program, str(tmp_path)], check=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "give the policy's Hub id"),
        ({"tokenizer": "/no/such/folder"}, "cannot be loaded"),
        ({"end_marker": ""}, "must not be empty"),
        ({"min_tokens": 5, "max_tokens": 4}, "at least min_tokens"),
    ],
)
def test_thinking_refuses_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        thinking([[]], **options)
