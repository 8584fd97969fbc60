"""What rewards read of a completion whose markup is made of special tokens."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from actors.generation.completion_reader import CompletionReader
from actors.types import Prompt
from rewards import correctness, integer, json_format, strict_format
from tests.agents import make_agent_tokenizer
from tests.tiny import make_tokenizer

CHAT = [{"role": "user", "content": "What is two plus two?"}]
FINAL = "<|start|>assistant<|channel|>final<|message|>"
# What opens the reasoning, what leads from it to the answer, and what ends the answer.
STYLES = {
    "gpt-oss": ("<|channel|>analysis<|message|>", f"<|end|>{FINAL}", "<|return|>"),
    "gemma": ("<|channel>thought\n", "<channel|>", "<turn|>"),
    "mistral": ("[THINK]", "[/THINK]", "</s>"),
    "cohere": ("<|START_THINKING|>", "<|END_THINKING|><|START_RESPONSE|>", "<|END_RESPONSE|>"),
    "seed": ("<seed:think>", "</seed:think>", "</s>"),
    "inkling": ("<|content_thinking|>", "<|end_message|><|message_model|><|content_text|>", "<|end_message|>"),
    "muse": (" to=self<|message|>", "<|eom|><|start|>assistant to=user<|message|>", "<|eot|>"),
}


def reading(markup):
    """A function from a completion as it was written to its content, for a tokenizer with this special markup."""
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(sorted({*re.findall(r"<[^<>]+>|\[/?THINK\]", markup)}), special_tokens=True)
    reader = CompletionReader(tokenizer)

    def read(text, prompt=CHAT, ending="assistant:"):
        prompt_ids, ids = (tokenizer.encode(part, add_special_tokens=False) for part in (ending, text))
        return reader.content(Prompt(tuple(prompt_ids), is_chat=prompt == CHAT), ids)

    return read


@pytest.mark.parametrize("style", STYLES)
def test_reasoning_that_special_tokens_mark_is_set_apart(style):
    opening, middle, end = STYLES[style]
    read, draft = reading(opening + middle + end), "Is it \\boxed{5}? No."
    text = f"{opening}{draft}{middle}\\boxed{{4}}{end}"
    expected = [{"role": "assistant", "content": "\\boxed{4}", "reasoning_content": draft}]
    assert read(text) == read(text.removeprefix(opening), ending=f"assistant:{opening}") == expected
    assert read(text, prompt="plain") == f"<think>{draft}</think>\\boxed{{4}}"
    assert correctness([read(text), read(text, prompt="plain")], answer=[4, 4]) == [1, 1]
    assert json_format([read(f"{opening}{draft}{middle}[4]{end}")]) == [1]
    unfinished = [read(opening + draft), read(draft, ending=opening), read(opening + draft, prompt="plain")]
    assert correctness(unfinished, answer=[5] * 3) == [0] * 3
    assert read(" four </s>") == [{"role": "assistant", "content": " four "}]


def test_only_final_channels_are_the_answer_and_two_do_not_run_together():
    read = reading("".join(STYLES["gpt-oss"]) + "<|constrain|>")
    (message,) = read(f"<|channel|>commentary<|message|>7<|end|>{FINAL}1<|end|>{FINAL}8<|return|>")
    assert (message["reasoning_content"], message["content"]) == ("7", "1\n8")
    assert read("<|channel|>final <|constrain|>json<|message|>[4]<|return|>")[0]["content"] == "[4]"


@pytest.mark.parametrize("prompt", [CHAT, "plain"], ids=["chat", "text"])
def test_tags_that_are_special_tokens_are_kept(prompt):
    read = reading("<think></think><final></final><pad><assistant></assistant>")
    completion = read("<think>five</think><pad><final>4</final></assistant></s>", prompt)
    assert (completion[0]["content"] if prompt is CHAT else completion) == "<think>five</think><final>4</final>"
    assert strict_format([completion], reasoning_tag="think", answer_tag="final") == [1]
    assert integer([completion], answer_tag="final") == [1]


def test_markup_that_is_not_understood_draws_one_warning(caplog):
    read = reading("<|answer|>")
    read("four</s>")
    assert not caplog.text
    assert [read("five<|answer|>four", "plain") for _ in range(2)] == ["fivefour"] * 2
    assert caplog.text.count("special token <|answer|>") == 1


TOKENIZER = make_tokenizer()
READER = CompletionReader(TOKENIZER)


@given(st.lists(st.integers(0, len(TOKENIZER) - 1)))
def test_without_such_markup_the_text_is_the_one_that_trl_gives(ids):
    assert READER.content(Prompt((0,)), ids) == TOKENIZER.decode(ids, skip_special_tokens=True)


def test_an_empty_completion_is_an_empty_message_under_a_parser():
    tokenizer = make_agent_tokenizer()
    prompt = Prompt(tuple(tokenizer.encode("<|im_start|>assistant\n")), is_chat=True)
    assert CompletionReader(tokenizer).content(prompt, []) == [{"role": "assistant", "content": ""}]
