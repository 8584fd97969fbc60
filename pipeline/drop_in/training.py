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
from pipeline.drop_in.callbacks import scripts_own, settle_best_metric
from pipeline.drop_in.options import Pace
from pipeline.drop_in.output_dir import STATE, link_checkpoints, make_ready, save_state, wanted_checkpoint
from pipeline.drop_in.own_rewards import warn_slow_rewards
from pipeline.drop_in.to_config import Script, with_fitting_prompts
from pipeline.drop_in.user_model import UserModel
from pipeline.inputs.prepare import prepare
from pipeline.run import own_context, run_prepared
from pipeline.run_folder.checkpoint_files import step_of
from pipeline.run_folder.folder import RunFolder


def train(trainer: Any, script: Script, held: UserModel, resume: Any) -> TrainOutput:
    began, args, folder = time.time(), script.args, script.output_dir
    validate_output_dir(folder)
    checkpoint = wanted_checkpoint(folder, resume, args.resume_from_checkpoint)
    model = _starting_model(held, trainer.processing_class, folder, checkpoint)
    prepared = with_fitting_prompts(prepare, script.config(model))
    settle_best_metric(args, [str(reward.name) for reward in prepared.rewards])
    pace = script.pace()
    trainer.state, trainer.control = _state(args, pace, prepared.schedule.max_steps, checkpoint), TrainerControl()

    handler = trainer.callback_handler
    wants_model = bool(scripts_own(handler.callbacks))
    handler.model, handler.processing_class = held.get() if wants_model else held.loaded, trainer.processing_class
    best = BestModel(folder, args)
    if checkpoint := make_ready(folder, checkpoint):
        best.resume(checkpoint.parents[1], trainer.state.global_step)
    best.tell(trainer.state)
    trainer._flow = flow = CallbackBridge(
        trainer, pace, folder, best, held.take if wants_model else lambda checkpoint: None
    )
    flow.call("on_train_begin")
    with held.off_the_gpu():
        try:
            run_prepared(prepared, own_context, flow)
        finally:
            link_checkpoints(folder)
        warn_slow_rewards(prepared.config, flow.seconds)
        result = (args.load_best_model_at_end and best.folder) or folder / "model"
        if result.exists():
            held.take(result)
    flow.end_epoch()

    loss, steps = statistics.fmean(flow.losses.values() or [0.0]), len(flow.losses)
    metrics = speed_metrics("train", began, num_samples=steps * pace.prompts_per_step, num_steps=steps)
    metrics["train_loss"] = loss
    handler.model = held.loaded
    trainer.log(metrics)
    flow.call("on_train_end")
    save_state(folder, trainer.state)
    return TrainOutput(trainer.state.global_step, loss, metrics)


def _starting_model(held: UserModel, tokenizer: Any, output_dir: Path, checkpoint: Path | None) -> dict[str, Any]:
    """A resumed run keeps its own, which is the reference for KL. The one in memory has usually moved on."""
    if checkpoint is None or held.is_stored(tokenizer, output_dir):
        return held.for_workers(tokenizer, output_dir)
    held.take(checkpoint)
    saved = RunFolder(checkpoint.parents[1]).saved_config() or {}
    remote_code = {"trust_remote_code": saved["trl"]["trust_remote_code"]}
    return saved | {"model_init_kwargs": saved["trl"]["model_init_kwargs"] | remote_code}


def _state(args: Any, pace: Pace, max_steps: int, checkpoint: Path | None) -> TrainerState:
    state = TrainerState()
    if checkpoint:
        if (file := checkpoint.parents[1] / STATE).exists():
            state = TrainerState.load_from_json(str(file))
        state.global_step = step = step_of(checkpoint.name)
        state.log_history = [e for e in state.log_history if e["step"] <= step and "train_runtime" not in e]
    state.epoch = state.global_step / pace.steps_per_epoch
    state.max_steps, state.num_train_epochs = max_steps, math.ceil(max_steps / pace.steps_per_epoch)
    state.train_batch_size = pace.completions_per_step
    state.compute_steps(args, max_steps)
    if args.eval_strategy == "steps" and not args.eval_steps:
        state.eval_steps = state.logging_steps
    return state
