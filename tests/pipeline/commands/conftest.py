import shutil

import pytest
from typer.testing import CliRunner

from pipeline.cli import app


@pytest.fixture
def grpo():
    def run(*arguments, stdin=None, code=0):
        result = CliRunner().invoke(app, list(map(str, arguments)), input=stdin, catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result

    return run


@pytest.fixture
def make_run(project, tiny_model):
    """A run folder as training leaves it, with weights that were nudged instead. Also gives the model in memory."""
    from peft import LoraConfig, get_peft_model

    from actors.model.loading import load_base
    from actors.types import PolicyVersion
    from pipeline.config import yaml_text
    from pipeline.config.load import load_config
    from pipeline.inputs.schedule import TrainingPosition
    from pipeline.inputs.tokenizer import find_source
    from pipeline.run_folder.checkpoint_files import copy_model, write_cursor
    from pipeline.run_folder.resume import ResumePoint
    from tests.tiny import make_tokenizer, nudge

    def make(*overrides, finished=True, **lora):
        config = load_config("config.yaml", overrides)
        model, run = load_base(find_source(config), "float32"), config.output_dir
        if config.lora:
            model = get_peft_model(model, LoraConfig(**{"r": 4, "target_modules": "all-linear"} | lora))
        shutil.rmtree(run, ignore_errors=True)
        checkpoint = run / "checkpoints/checkpoint-4"
        nudge(model, 0.05).eval().save_pretrained(checkpoint)
        make_tokenizer().save_pretrained(checkpoint)
        for name in ("optimizer.pt", "scheduler.pt", "trainer_state.json"):
            (checkpoint / name).write_text("{}")
        write_cursor(checkpoint, TrainingPosition(4, 4, 16), {})
        record = ResumePoint(TrainingPosition(), None, PolicyVersion("run", 1, 0), "").record()
        (run / "config.yaml").write_text(yaml_text.dump(config.plain() | {"run": record}))
        if finished:
            copy_model(checkpoint, run / "model")
        return run, model

    return make
