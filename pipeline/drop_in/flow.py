"""Turning a run's events into the calls that transformers' `Trainer` makes, and its callbacks' wishes into orders."""

import math
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from transformers import TrainerControl

from pipeline.checkpoint_files import copy_model
from pipeline.drop_in.logs import Logs, averaged, prefixed, trl_logs
from pipeline.drop_in.options import Pace
from pipeline.drop_in.output_dir import BEST, STATE, link_checkpoints
from pipeline.events import Evaluated, Event, Orders, Saved, Trained


@dataclass
class Flow:
    """One call of `train`. transformers' own `DefaultFlowCallback` decides when to log, evaluate and save."""

    trainer: Any
    pace: Pace
    output_dir: Path
    refresh: Any  # gets each checkpoint before the callbacks hear of it
    losses: dict[int, float] = field(default_factory=dict)  # by step
    _unlogged: list[Logs] = field(default_factory=list)
    _in_epoch: bool = False
    _saved: int = 0

    def __call__(self, event: Event) -> Orders | None:
        match event:
            case Trained(turn, steps, records):
                orders = Orders()
                for step, metrics in enumerate(steps, turn.start.step + 1):
                    orders |= self._step(step, trl_logs(metrics, records))
                return orders
            case Evaluated(step, metrics, records):
                logs = prefixed("eval", trl_logs(metrics, records))
                self.trainer.log(logs)
                self.call("on_evaluate", metrics=logs)
                is_best = step > 0 and self._judge(step, logs)
                return self._orders() | Orders(save=is_best and self.trainer.args.save_strategy == "best")
            case Saved(cursor):
                self._saved = cursor.step
                link_checkpoints(self.output_dir)
                self._keep_if_best()
                self.trainer.state.save_to_json(self.output_dir / STATE)
                self.refresh(self._checkpoint)
                self.call("on_save")
                return self._orders()
        return None

    def call(self, hook: str, **values: Any) -> None:
        trainer = self.trainer
        trainer.control = getattr(trainer.callback_handler, hook)(
            trainer.args, trainer.state, trainer.control, **values
        )

    def end_epoch(self) -> None:
        if self._in_epoch:
            self._in_epoch = False
            self.call("on_epoch_end")
            self._log_if_asked()

    @property
    def _checkpoint(self) -> Path:
        return self.output_dir / "checkpoints" / f"checkpoint-{self._saved}"

    def _step(self, step: int, logs: Logs) -> Orders:
        state = self.trainer.state
        if step <= state.global_step:  # the run has lost a worker, and gone back to a checkpoint
            self._unlogged.clear()
            self.trainer.control = TrainerControl()
            state.log_history[:] = [entry for entry in state.log_history if entry["step"] < step]
        if not self._in_epoch:
            self._in_epoch = True
            self.call("on_epoch_begin")
        self.call("on_step_begin")
        state.global_step, state.epoch = step, step / self.pace.steps_per_epoch
        self.losses[step] = logs.get("loss", 0.0)
        self._unlogged.append(logs)
        self.call("on_step_end")
        self._log_if_asked()
        if step % self.pace.steps_per_epoch == 0 or step == state.max_steps:
            self.end_epoch()
        return self._orders()

    def _log_if_asked(self) -> None:
        if self.trainer.control.should_log and self._unlogged:
            logs, self._unlogged = averaged(self._unlogged), []
            self.trainer.log(logs)

    def _orders(self) -> Orders:
        control, state = self.trainer.control, self.trainer.state
        keeps_best = self.trainer.args.load_best_model_at_end and state.best_global_step == state.global_step
        stops = (control.should_training_stop or control.should_epoch_stop) and state.global_step < state.max_steps
        return Orders(evaluate=control.should_evaluate, save=control.should_save or keeps_best, finish=stops)

    def _judge(self, step: int, logs: Logs) -> bool:
        """Whether this evaluation is the best so far."""
        args, state = self.trainer.args, self.trainer.state
        if not args.metric_for_best_model:
            return False
        value = logs.get(f"eval_{args.metric_for_best_model.removeprefix('eval_')}", math.nan)
        sign = 1 if args.greater_is_better else -1
        if math.isnan(value) or (state.best_metric is not None and sign * value <= sign * state.best_metric):
            return False
        state.best_metric, state.best_global_step = value, step
        self._keep_if_best()
        return True

    def _keep_if_best(self) -> None:
        """As a copy, which `save_total_limit` does not reach."""
        state, best = self.trainer.state, self.output_dir / BEST
        if state.best_global_step == self._saved:
            shutil.rmtree(best, ignore_errors=True)
            copy_model(self._checkpoint, best)
            state.best_model_checkpoint = str(best)
