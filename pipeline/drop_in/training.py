"""One call of `GRPOTrainer.train`, in which the run's events become calls of transformers' callbacks."""

import json
import logging
import math
import statistics
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from transformers import TrainerControl, TrainerState
from transformers.trainer_utils import TrainOutput, speed_metrics

from actors.errors import InputError
from actors.runtime.storage import StoragePath
from pipeline.config.ray_job import validate_output_dir
from pipeline.drop_in import output_dir
from pipeline.drop_in.arguments import RunLength
from pipeline.drop_in.best import STATE, BestModel
from pipeline.drop_in.callbacks import Logs, averaged, evaluation_logs, trl_logs, user_callbacks
from pipeline.drop_in.local_copies import local_folder, restored, upload_starting_models
from pipeline.drop_in.output_dir import link_checkpoints, save_state
from pipeline.drop_in.to_config import ScriptInputs, warn_slow_rewards, with_fitting_prompts
from pipeline.drop_in.user_model import UserModel
from pipeline.events import Control, Evaluated, Event, Saved, Trained
from pipeline.inputs.prepare import PreparedRun, prepare
from pipeline.run import run_prepared, storage_errors
from pipeline.run_folder.checkpoint_files import step_of
from pipeline.run_folder.readers import require_config
from pipeline.run_folder.remote import open_run_folder

log = logging.getLogger("grpo")


@dataclass
class CallbackBridge:
    """Lasts for one call of `train`. transformers' `DefaultFlowCallback` decides when to log, evaluate and save."""

    trainer: Any
    length: RunLength
    output_dir: StoragePath
    best: BestModel
    on_checkpoint: Any  # called with each checkpoint before the callbacks hear of it
    losses: dict[int, float] = field(default_factory=dict)  # by step
    seconds: float = 0.0  # the total time of the steps
    _unlogged: list[Logs] = field(default_factory=list)
    _tokens_seen: dict[int, int] = field(default_factory=dict)  # by step, because the run may go back
    _in_epoch: bool = False
    _in_step: bool = False

    def __call__(self, event: Event) -> Control | None:
        match event:
            case Trained(plan, steps, records, tokens):
                control, seen = Control(), self._count(plan.start.step, plan.end.step, tokens)
                for step, metrics in enumerate(steps, plan.start.step + 1):
                    control |= self._step(step, trl_logs(metrics, records) | {"num_tokens": seen})
                return control
            case Evaluated(step, metrics, records):
                return self._evaluated(step, evaluation_logs("eval", metrics, records))
            case Saved(cursor):
                link_checkpoints(self.output_dir)
                self._save_state()
                if event.is_interim:  # TRL would have written none
                    return None
                self.on_checkpoint(self.output_dir / "checkpoints" / f"checkpoint-{cursor.step}")
                self.call("on_save")
                return self._control()
        return None

    def call(self, hook: str, **values: Any) -> None:
        trainer = self.trainer
        method = getattr(trainer.callback_handler, hook)
        trainer.control = method(trainer.args, trainer.state, trainer.control, **values)

    def begin_step(self) -> None:
        """Begins a step once. The script's rewards and tools call this early, because a callback may prepare them."""
        if not self._in_epoch:
            self._in_epoch = True
            self.call("on_epoch_begin")
        if not self._in_step:
            self._in_step = True
            self.call("on_step_begin")

    def end_epoch(self) -> None:
        if self._in_epoch:
            self._in_epoch = False
            self.call("on_epoch_end")
            self._log_if_asked()

    def _count(self, start: int, end: int, tokens: int) -> int:
        state = self.trainer.state
        before = self._tokens_seen.setdefault(start, state.num_input_tokens_seen)
        self._tokens_seen[end] = state.num_input_tokens_seen = before + tokens
        return before + tokens

    def _step(self, step: int, logs: Logs) -> Control:
        state = self.trainer.state
        if step <= state.global_step:  # The run has lost a worker and gone back to a checkpoint.
            self._unlogged.clear()
            self.trainer.control = TrainerControl()
            state.log_history[:] = [entry for entry in state.log_history if entry["step"] < step]
            self.best.update_state(state, step - 1)
        self.begin_step()
        self._in_step = False
        state.global_step, state.epoch = step, step / self.length.steps_per_epoch
        self.losses[step] = logs.get("loss", 0.0)
        self.seconds += logs.get("step_time", 0.0)
        self._unlogged.append(logs)
        self.call("on_step_end")
        self.trainer._warn_of_changed_settings()
        self._log_if_asked()
        if step % self.length.steps_per_epoch == 0 or step == state.max_steps:
            self.end_epoch()
        return self._control()

    def _evaluated(self, step: int, logs: Logs) -> Control:
        """Callbacks still see the earlier best, which is what `EarlyStoppingCallback` compares with."""
        measured = self.best.value_in(logs)
        self.trainer.log(logs)
        self.call("on_evaluate", metrics=logs)
        self.best.record(step, logs, measured)
        self._save_state()
        return self._control()

    def _save_state(self) -> None:
        self.best.update_state(self.trainer.state, self.trainer.state.global_step)
        save_state(self.output_dir, self.trainer.state)

    def _log_if_asked(self) -> None:
        if self.trainer.control.should_log and self._unlogged:
            self.trainer.log(averaged(self._unlogged))
            self._unlogged.clear()

    def _control(self) -> Control:
        control, state = self.trainer.control, self.trainer.state
        stops = (control.should_training_stop or control.should_epoch_stop) and state.global_step < state.max_steps
        return Control(evaluate=control.should_evaluate, save=control.should_save, finish=stops)


def train(trainer: Any, script: ScriptInputs, user_model: UserModel, resume: Any) -> TrainOutput:
    """Prepares the run and its folder, trains, and loads the resulting weights into the script's model."""
    began = time.time()
    args, folder = script.args, script.output_dir
    validate_output_dir(folder)
    with storage_errors(InputError):
        checkpoint = output_dir.wanted_checkpoint(folder, resume, args.resume_from_checkpoint)
        model = _starting_model(user_model, trainer.processing_class, local_folder(folder), checkpoint)
    prepared = with_fitting_prompts(prepare, script.config(model))
    _warn_of_max_seq_length(user_model.loaded, prepared)
    length = script.length()
    trainer.state, trainer.control = _state(args, length, prepared.schedule.max_steps, checkpoint), TrainerControl()

    handler = trainer.callback_handler
    wants_model = bool(user_callbacks(handler.callbacks))
    handler.model = user_model.get() if wants_model else user_model.loaded
    handler.processing_class = trainer.processing_class
    run_folder = open_run_folder(folder)
    best = BestModel(run_folder, prepared.config, args)
    with storage_errors(InputError):
        checkpoint = output_dir.prepare_output_dir(folder, checkpoint)
        upload_starting_models(folder)
        if checkpoint:
            best.inherit(checkpoint)
    best.update_state(trainer.state, trainer.state.global_step)
    on_checkpoint = user_model.load_checkpoint if wants_model else lambda checkpoint: None
    trainer._bridge = bridge = CallbackBridge(trainer, length, folder, best, on_checkpoint)
    bridge.call("on_train_begin")
    with user_model.offloaded_to_cpu():
        try:
            run_prepared(prepared, bridge, folder=run_folder)
        finally:
            link_checkpoints(folder)
        warn_slow_rewards(prepared.config, bridge.seconds)
        best.update_state(trainer.state, trainer.state.global_step)
        if (folder / "model").exists():
            user_model.load_checkpoint(folder / "model")
    bridge.end_epoch()

    loss, steps = statistics.fmean(bridge.losses.values() or [0.0]), len(bridge.losses)
    metrics = speed_metrics("train", began, num_samples=steps * length.prompts_per_step, num_steps=steps)
    metrics["train_loss"] = loss
    handler.model = user_model.loaded
    trainer.log(metrics)
    bridge.call("on_train_end")
    save_state(folder, trainer.state)
    return TrainOutput(trainer.state.global_step, loss, metrics)


def _warn_of_max_seq_length(model: Any, prepared: PreparedRun) -> None:
    """Unsloth cuts every sequence to the length that was given to `FastLanguageModel`."""
    limit = getattr(model, "max_seq_length", None)
    if limit and (longest := max(prepared.train.lengths) + prepared.config.trl.max_completion_length) > limit:
        log.warning(
            "max_seq_length (%d) cuts nothing in training, where a prompt and its completion can have %d tokens. To "
            "save memory, lower max_completion_length or max_prompt_length.",
            *(limit, longest),
        )


def _starting_model(
    user_model: UserModel, tokenizer: Any, folder: Path, checkpoint: StoragePath | None
) -> dict[str, Any]:
    """A resumed run keeps its original model as the KL reference, since the one in memory has trained on."""
    if checkpoint is None or user_model.is_stored(tokenizer, folder):
        return user_model.for_workers(tokenizer, folder)
    user_model.load_checkpoint(checkpoint)
    run = checkpoint.parent.parent
    saved = require_config(run)
    saved["model"] = restored(saved["model"], run)
    user_model.name_base_as(saved["model"])
    remote_code = {"trust_remote_code": saved["trl"]["trust_remote_code"]}
    return saved | {"model_init_kwargs": saved["trl"]["model_init_kwargs"] | remote_code}


def _state(args: Any, length: RunLength, max_steps: int, checkpoint: StoragePath | None) -> TrainerState:
    """Returns the `TrainerState` to start with, rewound to the checkpoint if there is one."""
    state = TrainerState()
    if checkpoint:
        if (file := checkpoint.parent.parent / STATE).exists():
            state = TrainerState(**json.loads(file.read_bytes()))
        state.global_step = step = step_of(checkpoint.name)
        state.log_history = [e for e in state.log_history if e["step"] <= step and "train_runtime" not in e]
        counts = [entry["num_tokens"] for entry in state.log_history if "num_tokens" in entry]
        state.num_input_tokens_seen = int(max(counts, default=0))
    state.epoch = state.global_step / length.steps_per_epoch
    state.max_steps, state.num_train_epochs = max_steps, math.ceil(max_steps / length.steps_per_epoch)
    state.train_batch_size = length.completions_per_step
    state.compute_steps(args, max_steps)
    if args.eval_strategy == "steps" and not args.eval_steps:
        state.eval_steps = state.logging_steps
    return state
