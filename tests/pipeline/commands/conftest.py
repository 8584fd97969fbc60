import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from peft import LoraConfig, get_peft_model
from typer.testing import CliRunner

from actors.model.loading import load_base
from pipeline.cli import app
from pipeline.config.load import load_config
from pipeline.inputs.model_source import find_source
from tests.tiny import make_tokenizer, nudge

RELEASED = Path(__file__).parents[2] / "formats/v1/lora"


@pytest.fixture
def grpo():
    def run(*arguments, stdin=None, code=0):
        result = CliRunner().invoke(app, list(map(str, arguments)), input=stdin, catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result

    return run


def with_keys_of(released, values):
    """Put today's values under the keys that the release stored, so that a renamed or a new key is noticed."""
    if released and isinstance(released, dict) and isinstance(values, dict):
        return {key: with_keys_of(old, values.get(key, old)) for key, old in released.items()}
    if released and isinstance(released, list) and isinstance(values, list):
        return [with_keys_of(released[0], value) for value in values]
    return values


@pytest.fixture
def make_run(project, tiny_model):
    """Write a run folder in the format of release 0.1.0, with nudged weights. Also returns the model in memory.

    None of the product's writers is used, so a change that breaks stored runs breaks these tests.
    """

    def make(*overrides, finished=True, **lora):
        config = load_config("config.yaml", overrides)
        model = load_base(find_source(config), "float32")
        if config.lora:
            torch.manual_seed(0)  # otherwise the adapter would depend on which tests ran before
            model = get_peft_model(model, LoraConfig(**{"r": 4, "target_modules": "all-linear"} | lora))
        run = config.output_dir
        shutil.rmtree(run, ignore_errors=True)
        checkpoint = run / "checkpoints/checkpoint-4"
        nudge(model, 0.05).eval().save_pretrained(checkpoint)
        make_tokenizer().save_pretrained(checkpoint)
        if finished:
            shutil.copytree(checkpoint, run / "model")
        for name in ("optimizer.pt", "scheduler.pt", "trainer_state.json"):
            shutil.copy(RELEASED / "checkpoints/checkpoint-2" / name, checkpoint)
        (checkpoint / "cursor.json").write_text(
            json.dumps({"format_version": 1, "step": 4, "version": 4, "position": 16})
        )
        saved = with_keys_of(yaml.safe_load((RELEASED / "config.yaml").read_text()), config.plain())
        del saved["run"]["files"]
        (run / "config.yaml").write_text(yaml.safe_dump(saved))
        return run, model

    return make
