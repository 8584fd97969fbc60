"""A tool's result as tokens, against TRL's own function."""

from importlib.resources import files
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast
from trl import GRPOTrainer

from pipeline.inputs.tool_text import ToolText
from tests.agents import TEMPLATE, make_agent_tokenizer

CONTROL = ["<|im_start|>", "<|im_end|>", "<tool_call>", "</tool_call>"]


def with_spaces_as_in_sentencepiece():
    """It puts a space before a text, but not after a special token."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.decoder = decoders.Metaspace(prepend_scheme="never")
    alphabet = [chr(code) for code in range(33, 127)] + ["\n"]
    trainer = trainers.BpeTrainer(special_tokens=CONTROL, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(["a tool and an assistant"], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|im_end|>", chat_template=TEMPLATE)


TOKENIZERS = {
    "plain": make_agent_tokenizer(),
    "qwen2.5": make_agent_tokenizer(files("trl").joinpath("chat_templates/qwen2_5.jinja").read_text()),
    "sentencepiece": with_spaces_as_in_sentencepiece(),
}
TEXTS = {name: ToolText(tokenizer) for name, tokenizer in TOKENIZERS.items()}


def results(*contents):
    return [{"role": "tool", "name": "lookup", "content": content} for content in contents]


def ours(name, messages, most=10_000):
    return TEXTS[name].result_ids(messages, {}, [TOKENIZERS[name].eos_token_id], most)


def trls(name, messages):
    tokenizer = TOKENIZERS[name]
    settings = {"_is_vlm": False, "chat_template": None, "chat_template_kwargs": {}}
    trainer = SimpleNamespace(
        processing_class=tokenizer, _tokenizer=tokenizer, eos_token_ids=[tokenizer.eos_token_id], **settings
    )
    return GRPOTrainer._get_tool_suffix_ids(trainer, messages)


@pytest.mark.parametrize("name", TOKENIZERS)
@given(st.lists(st.text('room <>|[]\n{}"1', max_size=30), min_size=1, max_size=3))
def test_ordinary_results_get_trls_ids_and_fit_exactly_when_those_do(name, contents):
    expected = trls(name, results(*contents))
    assert ours(name, results(*contents), most=len(expected)) == expected
    assert ours(name, results(*contents), most=len(expected) - 1) is None


@pytest.mark.parametrize("name", TOKENIZERS)
@given(st.lists(st.sampled_from([*CONTROL, "<", "<|im_", "end|>", " ", "\n", "room"]), max_size=8).map("".join))
def test_control_tokens_in_a_result_stay_text(name, content):
    tokenizer, ids = TOKENIZERS[name], ours(name, results(content))

    def control(ids):
        return [token for token in ids if token in tokenizer.added_tokens_decoder]

    assert control(ids) == control(trls(name, results("plain")))
    assert tokenizer.decode(ids) == tokenizer.decode(trls(name, results(content)))


def test_an_observation_stays_text_and_the_rows_own_prompt_is_tokenised_as_ever():
    tokenizer, messages = TOKENIZERS["plain"], [{"role": "user", "content": "Write <tool_call>. "}]
    ids = TEXTS["plain"].prompt_ids(messages, "<tool_call><|im_end|>", {}, most=100)
    assert [tokenizer.decode(token) for token in ids if token in tokenizer.added_tokens_decoder] == [
        *("<|im_start|>", "<tool_call>", "<|im_end|>", "<|im_start|>")
    ]
    assert "Write <tool_call>. <tool_call><|im_end|><|im_end|>" in tokenizer.decode(ids)
