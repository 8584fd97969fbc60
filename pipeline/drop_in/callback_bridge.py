"""Turns a run's events into calls of transformers' callbacks, and the callbacks' requests into `Control`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from transformers import TrainerControl

from pipeline.drop_in.best import BestModel
from pipeline.drop_in.callbacks import Logs, averaged, prefixed, trl_logs
from pipeline.drop_in.options import RunLength
from pipeline.drop_in.output_dir import link_checkpoints, save_state
from pipeline.events import Control, Evaluated, Event, Saved, Trained


@dataclass
class CallbackBridge:
    """Lasts for one call of `train`. transformers' `DefaultFlowCallback` decides when to log, evaluate and save."""

    trainer: Any
    length: RunLength
    output_dir: Path
    best: BestModel
    on_checkpoint: Any  # called with each checkpoint before the callbacks hear of it
    losses: dict[int, float] = field(default_factory=dict)  # by step
    seconds: float = 0.0  # the total time of the steps
    _unlogged: list[Logs] = field(default_factory=list)
    _in_epoch: bool = False
    _in_step: bool = False

    def __call__(self, event: Event) -> Control | None:
        match event:
            case Trained(plan, steps, records):
                control = Control()
                for step, metrics in enumerate(steps, plan.start.step + 1):
                    control |= self._step(step, trl_logs(metrics, records))
                return control
            case Evaluated(step, metrics, records):
                return self._evaluated(step, prefixed("eval", trl_logs(metrics, records)))
            case Saved(cursor):
                link_checkpoints(self.output_dir)
                self._keep_best_and_state()
                self.on_checkpoint(self.output_dir / "checkpoints" / f"checkpoint-{cursor.step}")
                self.call("on_save")
                return self._control()
        return None

    def call(self, hook: str, **values: Any) -> None:
        trainer = self.trainer
        trainer.control = getattr(trainer.callback_handler, hook)(
            trainer.args, trainer.state, trainer.control, **values
        )

    def begin_step(self) -> None:
        """Begins a step once. The script's rewards call this early, because a callback may prepare them for it."""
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

    def _step(self, step: int, logs: Logs) -> Control:
        state = self.trainer.state
        if step <= state.global_step:  # The run has lost a worker and gone back to a checkpoint.
            self._unlogged.clear()
            self.trainer.control = TrainerControl()
            state.log_history[:] = [entry for entry in state.log_history if entry["step"] < step]
            self.best.rewind(step - 1)
            self.best.update_state(state)
        self.begin_step()
        self._in_step = False
        state.global_step, state.epoch = step, step / self.length.steps_per_epoch
        self.losses[step] = logs.get("loss", 0.0)
        self.seconds += logs.get("step_time", 0.0)
        self._unlogged.append(logs)
        self.call("on_step_end")
        self._log_if_asked()
        if step % self.length.steps_per_epoch == 0 or step == state.max_steps:
            self.end_epoch()
        return self._control()

    def _evaluated(self, step: int, logs: Logs) -> Control:
        """Callbacks still see the earlier best, which is what `EarlyStoppingCallback` compares with."""
        args = self.trainer.args
        self.best.evaluated(step, logs)
        self.trainer.log(logs)
        self.call("on_evaluate", metrics=logs)
        self.best.evaluated(step, logs)  # As in TRL, a callback may have changed the logs.
        self._keep_best_and_state()
        saves_best = args.save_strategy == "best" or args.load_best_model_at_end
        return self._control() | Control(save=saves_best and self.trainer.state.best_global_step == step)

    def _keep_best_and_state(self) -> None:
        self.best.copy_best()
        self.best.update_state(self.trainer.state)
        save_state(self.output_dir, self.trainer.state)

    def _log_if_asked(self) -> None:
        if self.trainer.control.should_log and self._unlogged:
            self.trainer.log(averaged(self._unlogged))
            self._unlogged.clear()

    def _control(self) -> Control:
        control, state = self.trainer.control, self.trainer.state
        stops = (control.should_training_stop or control.should_epoch_stop) and state.global_step < state.max_steps
        return Control(evaluate=control.should_evaluate, save=control.should_save, finish=stops)
