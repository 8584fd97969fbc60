"""The best model of a run, through crashes and resumes, and the script's own files beside it."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model_state_dict
from safetensors.torch import load_file
from transformers import EarlyStoppingCallback, TrainerCallback, TrainerState

from pipeline import GRPOConfig, GRPOTrainer
from pipeline.drop_in.best import BestModel, best_options
from pipeline.drop_in.output_dir import link_checkpoints, prepare_output_dir, wanted_checkpoint
from pipeline.run_folder.checkpoint_files import copy_model
from pipeline.run_folder.folder import RunFolder
from tests.projects import weights
from tests.recordings import config_for
from tests.stored_runs import record_steps, step_in


def inherited(source, step):
    """The state that a script starts with in a new folder, when it resumes from this step of `source`."""
    run, checkpoint = source.parent / "new", source / f"checkpoints/checkpoint-{step}"
    run.mkdir()
    args, state = GRPOConfig(metric_for_best_model="reward"), TrainerState()
    best = BestModel(RunFolder(run), config_for(trl=best_options(args)), args)
    best.inherit(prepare_output_dir(run, checkpoint))
    best.update_state(state, step)
    return state.best_global_step, state.best_metric, step_in(Path(state.best_model_checkpoint))


def test_the_best_up_to_the_resumed_step_comes_along_from_another_run_folder(project):
    folder = record_steps([1, 2, 3, 4], scores={1: 0.2, 2: 0.7, 3: 0.5, 4: 0.9})
    assert inherited(folder.path, 3) == (2, 0.7, {2})


def test_the_best_that_the_first_release_kept_in_the_root_is_still_the_best(project):
    run = record_steps([1, 2], scores={1: 0.7, 2: 0.5}).path
    copy_model(run / "checkpoints/checkpoint-1", run / "best")
    shutil.rmtree(run / "checkpoints/checkpoint-1")
    state = {"best_model_checkpoint": "/moved/since/best", "best_global_step": 1, "best_metric": 0.7}
    (run / "trainer_state.json").write_text(json.dumps(state))
    assert inherited(run, 2) == (1, 0.7, {1})


@pytest.mark.slow
@pytest.mark.parametrize("metric", ["reward", "eval_completions/max_length"])
def test_the_best_follows_the_metric_as_a_callback_leaves_it(tmp_path, tiny_model, in_process, metric):
    saved = []

    class Rescore(TrainerCallback):
        def on_evaluate(self, args, state, control, metrics, **kwargs):
            metrics[f"eval_{metric.removeprefix('eval_')}"] = [None, 5, 3, 4, 6][state.global_step]

        def on_save(self, args, state, control, **kwargs):
            saved.append(state.global_step)

    options = {"max_completion_length": 4, "eval_strategy": "steps", "eval_steps": 1, "save_strategy": "best"}
    args = GRPOConfig(tmp_path, max_steps=4, metric_for_best_model=metric, greater_is_better=False, **options)
    data = [{"prompt": "one"}, {"prompt": "two"}], [{"prompt": "three"}]

    def odd(completion_ids):
        return [ids[0] % 2 for ids in completion_ids]

    trainer = GRPOTrainer(tiny_model, odd, args, *data, callbacks=[Rescore()], peft_config=LoraConfig(r=2))
    trainer.train()
    assert (saved, trainer.state.best_metric) == ([1, 2, 4], 3)
    assert trainer.state.best_model_checkpoint == str(tmp_path / "checkpoints/checkpoint-2")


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
    assert sorted(path.name for path in run.glob("checkpoint-*")) == ["checkpoint-1", "checkpoint-3"]
    best = load_file(tmp_path / "first/adapter_model.safetensors")
    torch.testing.assert_close(get_peft_model_state_dict(again.model), best, rtol=0, atol=0)

    again.remove_callback(EarlyStoppingCallback)
    again.add_callback(EarlyStoppingCallback(2))
    assert again.train(run / "checkpoint-1").global_step == 3
    ours, before = (each / "checkpoints/checkpoint-3/adapter_model.safetensors" for each in (run, run / "earlier/1"))
    torch.testing.assert_close(load_file(ours), load_file(before), rtol=0, atol=0)
    torch.testing.assert_close(weights(run), best, rtol=0, atol=0)
