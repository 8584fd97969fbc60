"""The recipes pass the checks before a run, with a tiny model in place of each real one."""

import logging
from pathlib import Path

import pytest

from pipeline.config.load import load_config
from pipeline.inputs.prepare import prepare
from tests.tiny import CHAT_TEMPLATE, make_tokenizer, save_model

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder, tokenizer = save_model(tmp_path_factory.mktemp("model"), max_position_embeddings=2048), make_tokenizer()
    tokenizer.chat_template = CHAT_TEMPLATE + "{% if enable_thinking is false %}<think></think>{% endif %}"
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("name", ["stages", "thinking", "code", "judge", "qlora"])
def test_a_recipe_passes_the_checks_without_a_notice(name, model, tmp_path, caplog):
    overrides = [f"model={model}", f"output_dir={tmp_path}", *[f"rewards.1.args.model={model}"] * (name == "judge")]
    with caplog.at_level(logging.WARNING, "grpo"):
        job = prepare(load_config(EXAMPLES / f"{name}.yaml", overrides))
    assert job.held_out
    assert not caplog.messages
