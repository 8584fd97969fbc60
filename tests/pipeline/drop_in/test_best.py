"""The best model of a run, through crashes and resumes, and the script's own files beside it."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model_state_dict
from safetensors.torch import load_file
from transformers import EarlyStoppingCallback, TrainerCallback, TrainerState

from pipeline import GRPOConfig, GRPOTrainer
from pipeline.drop_in.output_dir import BestModel, link_checkpoints, prepare_output_dir, wanted_checkpoint
from tests.projects import weights

ARGS = GRPOConfig(load_best_model_at_end=False, metric_for_best_model="reward", greater_is_better=True)
ARGS.load_best_model_at_end = True


def save(run, step):
    """As with save_total_limit=1."""
    for old in run.glob("checkpoints/checkpoint-*"):
        shutil.rmtree(old)
    (folder := run / f"checkpoints/checkpoint-{step}").mkdir(parents=True)
    (folder / "model.safetensors").write_text(str(step))


def actions(run, best, scores, saves_first):
    """Each thing that a run does on its way, in turn. It yields whether a crash there leaves the step saved."""
    for step, score in enumerate(scores, 1):
        if saves_first:
            save(run, step)
        best.evaluated(step, {"eval_reward": score})
        yield step, saves_first
        best.copy_best()
        yield step, saves_first
        if not saves_first:
            save(run, step)
            yield step, True
            best.copy_best()
            yield step, True


def resumed(run, step, source=None):
    best, state = BestModel(run, ARGS), TrainerState()
    best.resume(source or run, step)
    best.update_state(state)
    return state.best_global_step, state.best_metric, best.folder and (best.folder / "model.safetensors").read_text()


@pytest.mark.parametrize("saves_first", [True, False])
def test_the_best_saved_model_survives_a_crash_at_any_point(tmp_path, saves_first):
    scores, run = [0.2, 0.7, 0.5, 0.9, 0.9], tmp_path / "run"
    for number, (step, is_saved) in enumerate(actions(run, BestModel(run, ARGS), scores, saves_first)):
        crashed, last = shutil.copytree(run, tmp_path / str(number)), step if is_saved else step - 1
        expected = scores.index(max(scores[:last])) + 1 if last else None
        assert resumed(crashed, last) == (expected, expected and scores[expected - 1], expected and str(expected))
    assert {path.name for path in (run / "checkpoints").iterdir()} == {"best.json", "best-4", "checkpoint-5"}


def test_the_best_comes_along_from_another_run_folder(tmp_path):
    list(actions(tmp_path / "old", BestModel(tmp_path / "old", ARGS), [0.7, 0.5], saves_first=True))
    assert resumed(tmp_path / "new", 2, tmp_path / "old") == (1, 0.7, "1")


def test_a_best_in_the_root_of_a_run_that_names_it_is_still_the_best(tmp_path):
    (tmp_path / "best").mkdir()
    (tmp_path / "best/model.safetensors").write_text("kept")
    assert resumed(tmp_path, 5) == (None, None, None)
    state = {"best_model_checkpoint": "/moved/since/best", "best_global_step": 3, "best_metric": 0.5}
    (tmp_path / "trainer_state.json").write_text(json.dumps(state))
    assert resumed(tmp_path, 5) == (3, 0.5, "kept")


def test_a_better_model_replaces_only_the_files_that_the_run_wrote(tmp_path):
    for step, _ in actions(tmp_path, BestModel(tmp_path, ARGS), [0.1, 0.2], saves_first=True):
        if step == 1 and (tmp_path / "checkpoints/best-1").exists():
            (tmp_path / "checkpoints/best-1/notes.txt").touch()
    assert [path.name for path in (tmp_path / "checkpoints/best-1").iterdir()] == ["notes.txt"]


def test_a_fresh_start_leaves_the_scripts_folders_and_links_in_place(tmp_path):
    (tmp_path / "trainer_state.json").write_text("from TRL")
    prepare_output_dir(tmp_path, None)
    assert (tmp_path / "earlier/1/trainer_state.json").read_text() == "from TRL"

    (tmp_path / "config.yaml").write_text("run: {format_version: 1}")
    (tmp_path / "best").mkdir()
    (tmp_path / "checkpoint-notes.txt").touch()
    (tmp_path / "checkpoint-best").symlink_to("/not/mounted/now")
    prepare_output_dir(tmp_path, None)
    link_checkpoints(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {"earlier", "best", "checkpoint-notes.txt", "checkpoint-best"}


def test_only_the_configs_true_may_find_no_checkpoint(tmp_path):
    for asked, in_config in [(None, True), (None, "True"), (False, "checkpoint-3"), (None, "false")]:
        assert wanted_checkpoint(tmp_path, asked, in_config) is None
    for asked, in_config in [(True, None), (None, str(tmp_path / "checkpoint-3"))]:
        with pytest.raises(ValueError, match="holds no checkpoint"):
            wanted_checkpoint(tmp_path, asked, in_config)


@pytest.mark.slow
def test_a_crashed_script_resumes_stops_early_on_the_best_model_and_repeats_from_an_older_checkpoint(
    tmp_path, tiny_model, in_process
):
    steps, run = [], tmp_path / "run"

    def fading(completion_ids, trainer_state):
        return [ids[0] % 2 - 10.0 * trainer_state.global_step for ids in completion_ids]

    class CrashOnce(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            steps.append(state.global_step)

        def on_evaluate(self, args, state, control, **kwargs):
            if state.global_step == 1:
                shutil.copytree(run / "checkpoint-1", tmp_path / "first")
                raise MemoryError

    def trainer():
        options = {"max_completion_length": 4, "learning_rate": 0.01, "eval_strategy": "steps", "eval_steps": 1}
        options |= {"save_steps": 1, "save_total_limit": 2, "load_best_model_at_end": True}
        args = GRPOConfig(run, max_steps=9, resume_from_checkpoint=True, **options)
        train, held_out = [{"prompt": "one"}, {"prompt": "two"}], [{"prompt": "three"}]
        callbacks = [CrashOnce(), EarlyStoppingCallback(2)]
        return GRPOTrainer(tiny_model, fading, args, train, held_out, callbacks=callbacks, peft_config=LoraConfig(r=2))

    with pytest.raises(MemoryError):
        trainer().train()
    again = trainer()
    assert again.train().global_step == 3
    assert (steps, again.state.best_global_step) == ([1, 2, 3], 1)
    assert not (run / "checkpoint-1").exists(), "only its copy outlives save_total_limit"
    best = load_file(tmp_path / "first/adapter_model.safetensors")
    torch.testing.assert_close(get_peft_model_state_dict(again.model), best, rtol=0, atol=0)

    again.remove_callback(EarlyStoppingCallback)
    again.add_callback(EarlyStoppingCallback(1))
    assert again.train(run / "checkpoint-2").global_step == 3
    torch.testing.assert_close(weights(run), weights(run / "earlier/1"), rtol=0, atol=0)
