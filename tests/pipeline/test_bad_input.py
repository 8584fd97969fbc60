"""Bad input exits 2 with the cause and the fix, before any model loads, and leaves the run folder alone."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

import pipeline.run
from pipeline.cli import app
from pipeline.config.load import load_config
from pipeline.inputs.prepare import prepare
from pipeline.inputs.schedule import TrainingPosition
from pipeline.run_folder.folder import RunFolder
from pipeline.run_folder.resume import find_start
from tests.projects import snapshot


@pytest.fixture(autouse=True)
def _no_actor_may_start(monkeypatch, local_ray):
    monkeypatch.setattr(pipeline.run, "_train", lambda *_: pytest.fail("training began"))


@pytest.fixture
def existing_run(project):
    """A run that has reached a checkpoint at step 2."""
    prepared, folder = prepare(load_config("config.yaml")), RunFolder(project / "run")
    with (
        folder.locked(),
        folder.attempt(prepared.config.plain() | {"run": find_start(folder, prepared).record()}, TrainingPosition()),
    ):
        for step in (1, 2, 3):
            folder.metrics.add(step, {})
        (folder.scratch / "checkpoint-2").mkdir()
        for name in ("model.safetensors", "optimizer.pt", "scheduler.pt", "trainer_state.json"):
            (folder.scratch / "checkpoint-2" / name).write_text("never read")
        folder.commit_checkpoint(TrainingPosition(2, 2, 8), keep=None)
    return folder


def refusal(*arguments):
    result = CliRunner().invoke(app, ["train", *arguments], catch_exceptions=False)
    assert (result.exit_code, result.stdout) == (2, "")
    assert "Traceback" not in result.stderr
    return " ".join(result.stderr.split())


@pytest.mark.parametrize(
    ("override", "cause", "fix"),
    [
        ("trl.num_generation=4", "trl.num_generation: unknown key", "'num_generations'"),
        ("lora.lora_alfa=4", "lora.lora_alfa: unknown key", "'lora_alpha'"),
        ("learners.count=two", "learners.count", "valid integer"),
        ("lora.use_rslora=maybe", "lora.use_rslora", "true or false"),
        ("data.train=gone.jsonl", "gone.jsonl does not exist", "relative to"),
        ("data.prompt_column=questions", "no column 'questions'", "Did you mean 'question'"),
        ("model=./gone", "gone does not exist", "relative to"),
        ("model=.", "cannot load", "Check the folder"),
        ("rewards.0.fn=broken.py:f", "No module named 'not_installed'", "Install"),
        ("rewards.0.fn=mine.py:letter", "has no callable 'letter'", "Did you mean 'letters'"),
        ("rewards.1.args.column=gold", "no column 'gold'", "args.column"),
        ("generators.tensor_parallel=4", "needs vLLM", "set this to 1"),
        ("lora.target_modules=[q_proj, v_prj]", "no 'v_prj'", "Did you mean 'v_proj'"),
        ("lora.target_modules=[lm_head]", "output head", "Remove lm_head"),
        ("lora.target_modules=[embed_tokens]", "also its output head", "Remove them"),
        ("output_dir=", "output_dir: is empty", "give a folder"),
        ("model=~nobody-here/x", "does not exist", "relative to"),
        ("lora.init_lora_weights=pissa", "changes the base model", "Use true"),
        ("lora.bias=all", "lora.bias is not supported", "Remove"),
        ("trl.optim=adamm", "adamm", "adamw_torch"),
        ("trl.lr_scheduler_type=cosine_with_min_lr", "cosine_with_min_lr", "min_lr"),
        ("trl.max_completion_length=300", "no prompt fits", "Make more room"),
        ("trl.seed=7", "trl.seed (was 42, now 7)", "another output_dir"),
        ("data.train=eval.jsonl", "the training prompts", "another output_dir"),
        ("trl.max_steps=1", "is at step 2", "Raise trl.max_steps"),
        ("output_dir=.", "config.yaml would be lost", "Choose another"),
        ("output_dir=mine.py/run", "cannot be used", "Choose another"),
    ],
)
def test_bad_input_is_refused(project, existing_run, override, cause, fix):
    (project / "broken.py").write_text("import not_installed")
    before = snapshot(existing_run.path)
    message = refusal("config.yaml", override)
    assert cause in message
    assert fix in message
    assert snapshot(existing_run.path) == before


def test_an_eval_only_reward_may_be_added_on_resume_and_a_clip_may_not(existing_run):
    added = "rewards=[{fn: integer, eval_only: true}, mine.py:letters, {fn: correctness, weight: 2}]"
    assert find_start(existing_run, prepare(load_config("config.yaml", [added]))).cursor.step == 2
    assert "rewards.1.clip" in refusal("config.yaml", "rewards.1.clip=[0, 1]")


def test_a_refused_run_creates_no_folder(project):
    assert "vLLM" in refusal("config.yaml", "output_dir=new/run", "generators.tensor_parallel=2")
    assert not (project / "new").exists()


def test_an_output_dir_in_a_jobs_temporary_copy_is_refused(project):
    inside = "output_dir=runtime_resources/working_dir_files/_ray_pkg_1/run"
    assert "set GRPO_OUTPUT_ROOT" in refusal("config.yaml", inside)


def test_a_model_inside_the_jobs_folder_is_the_same_in_the_next_job(project, existing_run, tiny_model):
    saved = project / "run/config.yaml"
    earlier = f"/ray/runtime_resources/working_dir_files/_ray_pkg_1/{tiny_model.name}"
    saved.write_text(saved.read_text().replace(str(tiny_model), earlier).replace("model_identity:", "unknown:"))
    assert find_start(existing_run, prepare(load_config("config.yaml"))).cursor.step == 2
    saved.write_text(saved.read_text().replace(earlier, earlier + "-other"))
    assert "differs in: model" in refusal("config.yaml")


def test_a_checkpoint_that_the_learner_did_not_write_replaces_none(existing_run):
    with pytest.raises(RuntimeError, match="is not in"):
        existing_run.commit_checkpoint(TrainingPosition(3, 3, 12), keep=1)
    assert [checkpoint.name for checkpoint in existing_run.checkpoints()] == ["checkpoint-2"]


def test_a_missing_config_is_named(project):
    assert "gone.yaml: No such file" in refusal("gone.yaml")


def test_a_folder_in_use_is_refused(existing_run):
    with existing_run.locked():
        assert "another run is using" in refusal("config.yaml")


@pytest.mark.parametrize("file", ["config.yaml", "checkpoints/checkpoint-2/cursor.json"])
def test_a_newer_format_is_refused(existing_run, file):
    path = existing_run.path / file
    path.write_text(
        path.read_text().replace("format_version: 1", "format_version: 2").replace('_version": 1', '_version": 2')
    )
    assert "format version 2" in refusal("config.yaml")


@pytest.mark.parametrize("name", ["model.safetensors", "optimizer.pt", "scheduler.pt", "cursor.json"])
def test_a_checkpoint_that_lacks_a_file_is_refused(existing_run, name):
    (existing_run.checkpoints()[0] / name).unlink()
    assert "checkpoint-2 is damaged" in refusal("config.yaml")


def test_damaged_metrics_are_refused_but_a_torn_last_line_is_not(existing_run):
    existing_run.metrics.path.write_text('{"step": 1}\n\n{"step": 2}\n{"st')
    assert existing_run.metrics.read(5) == [{"step": 1}, {"step": 2}]
    existing_run.metrics.path.write_text('{"step": 1}\n{"st\n')
    assert "line 2 is damaged" in refusal("config.yaml")


@pytest.mark.vllm
def test_a_misspelt_vllm_argument_is_refused(project):
    message = refusal("config.yaml", "generators={engine: vllm, vllm_args: {enforce_egaer: true}}")
    assert "Did you mean 'enforce_eager'" in message


def test_a_file_that_hides_a_package_is_named(project):
    (project / "actors.py").touch()
    result = subprocess.run([sys.executable, "-m", "pipeline", "train", "config.yaml"], capture_output=True, text=True)
    assert result.returncode == 2
    assert result.stderr == f"error: {project / 'actors.py'} hides ray-grpo's own package 'actors'. Rename it.\n"


def test_another_checkout_is_no_clash(project):
    shutil.copytree(Path(__file__).parents[2] / "actors", project / "actors")
    assert load_config("config.yaml").rewards[0].name == "letters"
