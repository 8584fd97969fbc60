"""The recipes pass the checks before a run, with a tiny model in place of each real one."""

import logging
import shutil
from pathlib import Path

import pytest

from actors.scoring.loading import load
from pipeline.cluster.plan import make_plan
from pipeline.commands.planning import described_hardware
from pipeline.config.load import load_config
from pipeline.inputs.prepare import prepare
from tests.pipeline.sizing.published import save_config
from tests.projects import write_lines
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


@pytest.mark.parametrize("name", ["tool", "environment"])
def test_an_agents_recipe_passes_the_checks_and_its_worked_example_is_true(name, model, tmp_path):
    job = prepare(load_config(EXAMPLES / f"{name}.yaml", [f"model={model}", f"output_dir={tmp_path}"]))
    lookup = load(f"{EXAMPLES}/rooms/hotel.py:lookup")
    assert f"\n{lookup('Anna')}<|im_end|>" in job.model.tokenizer.decode(job.train[0].ids)
    assert all(row.columns["answer"] == lookup(row.columns["name"]) for row in (*job.train, *job.held_out))


@pytest.mark.parametrize(("name", "shape", "nodes"), [("8b", "8B", 1), ("32b", "32B", 4), ("32b", "30B-A3B", 4)])
def test_a_large_recipe_uses_all_the_gpus_that_it_is_for(name, shape, nodes, model, tmp_path, caplog):
    folder = save_config(shape, tmp_path / "model")
    shutil.copy(model / "chat_template.jinja", folder)
    rows = [{"prompt": f"{'x' * 7 * n}: what is {n} squared?", "solution": str(n * n)} for n in range(100)]
    overrides = [f"model={folder}", f"data.train={write_lines(tmp_path / 'train.jsonl', rows)}"]
    with caplog.at_level(logging.WARNING, "grpo"):
        prepared = prepare(load_config(EXAMPLES / f"{name}.yaml", overrides), runs_here=False)
        plan = make_plan(prepared, described_hardware("8x80", nodes))
    assert (plan.gpus_used, plan.slow_path, caplog.messages) == (8 * nodes, None, [])
