"""transformers' callbacks for trackers such as TensorBoard, MLflow and Trackio, for configs and scripts alike.

A script's trainer calls them itself, and `tracking` calls them for a config. The subclasses here add what transformers
lacks: a resumed run continues its curves, and a sweep's trials can log from threads of one process.
"""

import hashlib
import logging
import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from transformers import TrainingArguments
from transformers.integrations import (
    MLflowCallback,
    TensorBoardCallback,
    TrackioCallback,
    get_reporting_integration_callbacks,
    rewrite_logs,
)

from actors.errors import InputError, summary
from actors.masking import leaves
from actors.runtime.storage import StoragePath
from pipeline.config.ray_job import located
from pipeline.config.schema import Config

log = logging.getLogger("grpo")

_FOLDER_TAG = "ray-grpo.output_dir"
_open_mlflow_runs: set[str] = set()  # those that the callback has started, and not the script
_starting = threading.Lock()  # MLflow creates its database on first use, and Trackio keeps a run's config in a global.


def integration_callbacks(names: Sequence[str], logging_dir: str | os.PathLike[str] | None) -> list[Any]:
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    callbacks = []
    for name in names:
        try:
            kinds = [_RESUMING[name]] if name in _RESUMING else get_reporting_integration_callbacks(name)
            callbacks += [kind() for kind in kinds]
        except (ValueError, RuntimeError, ImportError) as error:
            raise InputError(f"report_to {name!r}: {summary(error)} Install it, or remove it.") from None
    boards = [callback for callback in callbacks if isinstance(callback, TensorBoardCallback)]
    if logging_dir and not boards:
        log.warning("trl.logging_dir is not needed: report_to does not name tensorboard.")
    elif logging_dir:
        boards[0].logging_dir = os.path.expanduser(logging_dir)
    return callbacks


def _log_outside_training(callback: Any, args: Any, state: Any, control: Any, logs: Any, **kwargs: Any) -> None:
    """A script's `evaluate` adds to the run that it has trained, and leaves nothing open for the next one."""
    callback.on_train_begin(args, state, control, **kwargs)
    callback.on_log(args, state, control, logs, **kwargs)
    callback.on_train_end(args, state, control, **kwargs)


class ResumingTensorBoard(TensorBoardCallback):
    """Writes on in the folder of the run that it resumes, and has TensorBoard hide the steps that are done again."""

    logging_dir: str | None
    tb_writer: Any
    _given_dir: str | None = None
    _step = 0  # the last that was logged

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._given_dir = self.logging_dir
        if self.logging_dir and state.trial_name:
            self.logging_dir = os.path.join(self.logging_dir, state.trial_name)
        self.logging_dir = self.logging_dir or str(_events_folder(located(args.output_dir), state.global_step > 0))
        self._open(state.global_step + 1 if state.global_step else None)
        super().on_train_begin(args, state, control, **kwargs)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        if not self.tb_writer:
            return _log_outside_training(self, args, state, control, logs, **kwargs)
        if state.global_step < self._step:  # The run has lost a worker and gone back to a checkpoint.
            self._open(state.global_step)
        self._step = state.global_step
        super().on_log(args, state, control, logs, **kwargs)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        super().on_train_end(args, state, control, **kwargs)
        self.logging_dir = self._given_dir  # The trainer's next run may start afresh.

    def _open(self, first_stale_step: int | None) -> None:
        if self.tb_writer:
            self.tb_writer.close()
        self.tb_writer = self._SummaryWriter(log_dir=self.logging_dir, purge_step=first_stale_step)
        self._step = 0


def _place(output_dir: StoragePath) -> str:
    """Names a run folder without a URI's options, which may change between starts or hold a secret."""
    return str(output_dir) if isinstance(output_dir, Path) else str(output_dir).partition("?")[0]


def _events_folder(output_dir: StoragePath, resumes: bool) -> Path:
    """Each run in `output_dir` gets a numbered folder under runs/. For a URI, that is in the home folder."""
    if isinstance(output_dir, Path):
        runs = output_dir / "runs"
    else:
        digest = hashlib.sha256(_place(output_dir).encode()).hexdigest()[:8]
        runs = Path.home() / "tensorboard" / f"{output_dir.name}-{digest}"
        log.info("TensorBoard's files go to %s, because output_dir is a URI. trl.logging_dir moves them.", runs)
    last = max((int(path.name) for path in runs.glob("*") if path.name.isdecimal()), default=0)
    return runs / str(last if resumes and last else last + 1)


class ResumingMLflow(MLflowCallback):
    """Finds the MLflow run to continue by a tag that names the run folder."""

    _run = ""

    def setup(self, args: Any, state: Any, model: Any) -> None:
        mlflow, tag = self._ml_flow, _place(located(args.output_dir))
        if (active := mlflow.active_run()) and active.info.run_id in _open_mlflow_runs:
            mlflow.end_run("KILLED")  # An earlier `train` of the script ended in an error.
        with _starting:
            is_users = mlflow.active_run() or os.environ.keys() & {"MLFLOW_RUN_ID", "MLFLOW_NESTED_RUN"}
            if state.global_step and not is_users and (earlier := self._last_run_of(tag)):
                mlflow.start_run(run_id=earlier)
                args, model = ConfigArguments(), None  # MLflow refuses to change a run's parameters.
            super().setup(args, state, model)
        if not is_users:
            self._auto_end_run = True
            self._run = mlflow.active_run().info.run_id
            _open_mlflow_runs.add(self._run)
            mlflow.set_tag(_FOLDER_TAG, tag)
        self._async_log = False  # All threads share one queue, which ending any of their runs shuts down.

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        if not self._initialized:
            return _log_outside_training(self, args, state, control, logs, **kwargs)
        super().on_log(args, state, control, logs, **kwargs)

    def on_train_end(self, args: Any, state: Any, control: Any, has_failed: bool = False, **kwargs: Any) -> None:
        if self._auto_end_run:
            _open_mlflow_runs.discard(self._run)
            self._ml_flow.end_run("FAILED" if has_failed else "FINISHED")
        self._initialized = self._auto_end_run = False

    def __del__(self) -> None:
        """transformers would end the run of whichever thread collects this object."""

    def _last_run_of(self, folder: str) -> str | None:
        quoted = f'"{folder}"' if "'" in folder else f"'{folder}'"
        search = {"filter_string": f"tags.`{_FOLDER_TAG}` = {quoted}", "max_results": 1, "output_format": "list"}
        runs = self._ml_flow.search_runs(**search)  # in the current experiment, newest first
        return runs[0].info.run_id if runs else None


class ResumingTrackio(TrackioCallback):
    """transformers gives Trackio no step, so it would count the calls instead."""

    def setup(self, args: Any, state: Any, model: Any, **kwargs: Any) -> None:
        with _starting:
            super().setup(args, state, model, **kwargs)

    def on_log(self, args: Any, state: Any, control: Any, model: Any = None, logs: Any = None, **kwargs: Any) -> None:
        if not self._initialized:
            self.setup(args, state, model)
        if "train_runtime" not in logs:  # transformers leaves out the summary of a run too.
            self._trackio.log(rewrite_logs(logs) | {"train/global_step": state.global_step}, step=state.global_step)


_RESUMING = {"tensorboard": ResumingTensorBoard, "mlflow": ResumingMLflow, "trackio": ResumingTrackio}


@dataclass
class ConfigArguments(TrainingArguments):
    """What the callbacks read of a run that has no script. They record the config, with its secrets masked."""

    recorded: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, config: Config, run_name: str) -> "ConfigArguments":
        trl = config.trl
        return cls(
            output_dir=str(config.output_dir),
            run_name=run_name,
            project=trl.project or "ray-grpo",
            trackio_space_id=trl.trackio_space_id,
            trackio_bucket_id=trl.trackio_bucket_id,
            trackio_static_space_id=False,
            hub_private_repo=True,
            recorded={".".join(keys): value for keys, value in leaves(config.plain())},
        )

    def __post_init__(self) -> None:
        """transformers would set up this process for training."""

    def to_dict(self) -> dict[str, Any]:
        return dict(self.recorded)
