import re
from importlib.resources import files
from typing import Literal

import pytest
from trl.chat_template_utils import add_response_schema, qwen3_training_chat_template, supports_tool_calling

from actors.errors import InputError
from pipeline.config.load import load_config
from pipeline.inputs.model_source import set_templates
from pipeline.inputs.toolset import inspect_tools, try_sample_call
from tests.agents import TEMPLATE, make_agent_tokenizer

TEMPLATES = files("trl") / "chat_templates"


def config_for(**sections):
    return load_config({"model": "tiny", "data": {"train": "train.jsonl"}, "rewards": ["correctness"]} | sections)


def now() -> str:
    """Tell the time."""


def find(name: str, count: int, kind: Literal["a", "b"], tags: list[str], share: float | None = None) -> str:
    """Find guests.

    Args:
        name: Their name.
        count: How many.
        kind: Of which kind.
        tags: Their tags.
        share: Of the bill.
    """


def test_a_call_comes_back_through_every_template_that_trl_can_parse():
    config, tried = config_for(tools=[now, find]), []
    for file in TEMPLATES.iterdir():
        if not file.name.endswith(".jinja") or "_training" in file.name:  # those stand in for the others
            continue
        tokenizer = make_agent_tokenizer(template := file.read_text("utf-8"))
        tokenizer.bos_token = "<|im_start|>"
        try:
            add_response_schema(tokenizer)
        except ValueError:
            continue
        if supports_tool_calling(tokenizer):
            tokenizer.add_tokens(sorted(set(re.findall(r"<\W?\|[^<>\s'\"]+>|<\w+\|>", template))), special_tokens=True)
            sample = try_sample_call(inspect_tools(config, tokenizer), config, tokenizer)
            assert sample.parsed["arguments"] == {"name": "text", "count": 1, "kind": "a", "tags": [], "share": 1.5}
            assert "RESULT" in sample.result, file.name
            tried.append(file.name)
    assert {"qwen3.jinja", "gptoss.jinja", "llama3_1.jinja", "gemma4.jinja", "glm4moe.jinja"} <= set(tried)


@pytest.mark.parametrize(
    ("template", "parser"),
    [
        (TEMPLATE, "glm4moe"),
        (TEMPLATE.replace("tool_call>", "call>"), "qwen3"),
        (
            TEMPLATE.replace("c.function | tojson", "{'name': c.function.name, 'args': c.function.arguments} | tojson"),
            None,
        ),
    ],
    ids=["another format", "other tags", "lost arguments"],
)
def test_a_parser_that_does_not_read_the_templates_calls_is_refused(template, parser):
    config, tokenizer = (
        config_for(tools=[find], tokenizer={"response_template": parser}),
        make_agent_tokenizer(template),
    )
    set_templates(tokenizer, config.tokenizer)
    with pytest.raises(InputError, match=r"no tool would ever be called.*tokenizer\.response_template"):
        inspect_tools(config, tokenizer)


def test_the_tokenizer_keeps_the_template_that_is_trained_on():
    tokenizer = make_agent_tokenizer((TEMPLATES / "qwen3.jinja").read_text("utf-8"))
    inspect_tools(config_for(tools=[find]), tokenizer)
    assert tokenizer.chat_template == qwen3_training_chat_template
