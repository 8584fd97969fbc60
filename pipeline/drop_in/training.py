"""One call of `GRPOTrainer.train`."""

import math
import statistics
import time
from pathlib import Path
from typing import Any

from transformers import TrainerControl, TrainerState
from transformers.trainer_utils import TrainOutput, speed_metrics

from pipeline.config.ray_job import validate_output_dir
from pipeline.drop_in.best import BestModel
from pipeline.drop_in.callback_bridge import CallbackBridge
from pipeline.drop_in.callbacks import resolve_best_metric, user_callbacks
from pipeline.drop_in.options import RunLength
from pipeline.drop_in.output_dir import STATE, link_checkpoints, prepare_output_dir, save_state, wanted_checkpoint
from pipeline.drop_in.own_rewards import warn_slow_rewards
from pipeline.drop_in.to_config import ScriptInputs, with_fitting_prompts
from pipeline.drop_in.user_model import UserModel
from pipeline.inputs.prepare import prepare
from pipeline.run import run_prepared
from pipeline.run_folder.checkpoint_files import step_of
from pipeline.run_folder.folder import RunFolder


def train(trainer: Any, script: ScriptInputs, user_model: UserModel, resume: Any) -> TrainOutput:
    """Prepares the run and its folder, trains, and loads the resulting weights into the script's model."""
    began = time.time()
    args, folder = script.args, script.output_dir
    validate_output_dir(folder)
    checkpoint = wanted_checkpoint(folder, resume, args.resume_from_checkpoint)
    model = _starting_model(user_model, trainer.processing_class, folder, checkpoint)
    prepared = with_fitting_prompts(prepare, script.config(model))
    resolve_best_metric(args, [str(reward.name) for reward in prepared.rewards])
    length = script.length()
    trainer.state, trainer.control = _state(args, length, prepared.schedule.max_steps, checkpoint), TrainerControl()

    handler = trainer.callback_handler
    wants_model = bool(user_callbacks(handler.callbacks))
    handler.model, handler.processing_class = (
        user_model.get() if wants_model else user_model.loaded,
        trainer.processing_class,
    )
    best = BestModel(folder, args)
    checkpoint = prepare_output_dir(folder, checkpoint)
    if checkpoint:
        best.resume(checkpoint.parents[1], trainer.state.global_step)
    best.update_state(trainer.state)
    on_checkpoint = user_model.load_checkpoint if wants_model else lambda checkpoint: None
    trainer._bridge = bridge = CallbackBridge(trainer, length, folder, best, on_checkpoint)
    bridge.call("on_train_begin")
    with user_model.offloaded_to_cpu():
        try:
            run_prepared(prepared, bridge)
        finally:
            link_checkpoints(folder)
        warn_slow_rewards(prepared.config, bridge.seconds)
        result = (args.load_best_model_at_end and best.folder) or folder / "model"
        if result.exists():
            user_model.load_checkpoint(result)
    bridge.end_epoch()

    loss, steps = statistics.fmean(bridge.losses.values() or [0.0]), len(bridge.losses)
    metrics = speed_metrics("train", began, num_samples=steps * length.prompts_per_step, num_steps=steps)
    metrics["train_loss"] = loss
    handler.model = user_model.loaded
    trainer.log(metrics)
    bridge.call("on_train_end")
    save_state(folder, trainer.state)
    return TrainOutput(trainer.state.global_step, loss, metrics)


def _starting_model(user_model: UserModel, tokenizer: Any, output_dir: Path, checkpoint: Path | None) -> dict[str, Any]:
    """A resumed run keeps its original model as the KL reference, since the one in memory has trained on."""
    if checkpoint is None or user_model.is_stored(tokenizer, output_dir):
        return user_model.for_workers(tokenizer, output_dir)
    user_model.load_checkpoint(checkpoint)
    saved = RunFolder(checkpoint.parents[1]).saved_config() or {}
    remote_code = {"trust_remote_code": saved["trl"]["trust_remote_code"]}
    return saved | {"model_init_kwargs": saved["trl"]["model_init_kwargs"] | remote_code}


def _state(args: Any, length: RunLength, max_steps: int, checkpoint: Path | None) -> TrainerState:
    """Returns the `TrainerState` to start with, rewound to the checkpoint if there is one."""
    state = TrainerState()
    if checkpoint:
        if (file := checkpoint.parents[1] / STATE).exists():
            state = TrainerState.load_from_json(str(file))
        state.global_step = step = step_of(checkpoint.name)
        state.log_history = [e for e in state.log_history if e["step"] <= step and "train_runtime" not in e]
    state.epoch = state.global_step / length.steps_per_epoch
    state.max_steps, state.num_train_epochs = max_steps, math.ceil(max_steps / length.steps_per_epoch)
    state.train_batch_size = length.completions_per_step
    state.compute_steps(args, max_steps)
    if args.eval_strategy == "steps" and not args.eval_steps:
        state.eval_steps = state.logging_steps
    return state
