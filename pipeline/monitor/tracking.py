"""Sending a run's metrics to the trackers that `trl.report_to` names, and its completions to Weights & Biases."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from actors.errors import InputError, StoppedError, summary
from actors.types import Metrics
from pipeline.config.schema import Config
from pipeline.run_folder.readers import CompletionRecord, reasons_of
from pipeline.run_folder.transcripts import transcript_of
from pipeline.text import shortened

log = logging.getLogger("grpo")

_MAX_ROWS = 256
_MAX_CHARACTERS = 8000  # per cell


class Tracker(Protocol):
    def __call__(self, step: int, metrics: Metrics, records: Sequence[CompletionRecord] = ()) -> None: ...


@contextmanager
def tracking(config: Config, run_id: str, group: str | None = None, first_step: int = 0) -> Iterator[Tracker]:
    """Give the function that records a step. A resumed run has the same id. `group` is the name of its sweep."""
    with ExitStack() as stack:
        trackers = []
        if "wandb" in config.trl.trackers:
            trackers.append(stack.enter_context(_wandb(config, run_id, group)))
        for callback in tracker_callbacks(config):
            trackers.append(stack.enter_context(_integration(callback, config, run_id, group, first_step)))

        def track(step: int, metrics: Metrics, records: Sequence[CompletionRecord] = ()) -> None:
            for tracker in trackers:
                tracker(step, metrics, records)

        yield track


def tracker_callbacks(config: Config) -> list[Any]:
    """Return transformers' callbacks for the trackers other than wandb, or refuse one that is not installed."""
    names = [name for name in config.trl.trackers if name != "wandb"]
    if not names and not config.trl.logging_dir:
        return []
    from pipeline.monitor.integrations import integration_callbacks  # This imports torch.

    return integration_callbacks(names, config.trl.logging_dir)


@dataclass
class _Guard:
    """Lets the run go on if a tracker fails. `ray job stop` ends wandb's process before the checkpoint is saved."""

    name: str
    is_lost: bool = False

    @contextmanager
    def ignoring_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self.is_lost:
                log.warning("%s has stopped recording (%s). metrics.jsonl has every step.", self.name, summary(error))
            self.is_lost = True


@contextmanager
def _integration(callback: Any, config: Config, run_id: str, group: str | None, first_step: int) -> Iterator[Tracker]:
    """Call one of transformers' callbacks as a trainer would."""
    from transformers import TrainerControl, TrainerState

    from pipeline.monitor.integrations import ConfigArguments

    # Trackio continues any run of the same name, so the default has a part of the id.
    name = config.trl.run_name or "-".join(filter(None, (group, config.output_dir.name, run_id[:6])))
    state = TrainerState(global_step=first_step, trial_name=config.output_dir.name if group else None)
    arguments = (ConfigArguments.of(config, name), state, TrainerControl())
    guard = _Guard(type(callback).__name__.removeprefix("Resuming").removesuffix("Callback"))
    try:
        callback.on_init_end(*arguments, model=None)
        callback.on_train_begin(*arguments, model=None)
    except Exception as error:
        raise InputError(
            f"{guard.name} cannot start ({summary(error)}). Check its settings, or trl.report_to."
        ) from None

    def track(step: int, metrics: Metrics, records: Sequence[CompletionRecord] = ()) -> None:
        logs = {re.sub("^eval/", "eval_", name): value for name, value in metrics.items() if value is not None}
        with guard.ignoring_errors():
            if logs and not guard.is_lost:
                state.global_step = step
                callback.on_log(*arguments, model=None, logs=logs)

    has_failed = False
    try:
        yield track
    except Exception as error:
        has_failed = not isinstance(error, StoppedError)
        raise
    finally:
        with guard.ignoring_errors():
            callback.on_train_end(*arguments, model=None, has_failed=has_failed)


@contextmanager
def _wandb(config: Config, run_id: str, group: str | None) -> Iterator[Tracker]:
    """transformers' callback knows only one wandb run in a process, and a sweep has one for each trial."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    try:
        run = wandb.init(
            project=config.trl.project or os.environ.get("WANDB_PROJECT", "ray-grpo"),
            name=config.trl.run_name or os.environ.get("WANDB_NAME", config.output_dir.name),
            group=group,
            id=run_id,
            resume="allow",
            reinit="create_new",
            dir=os.environ.get("WANDB_DIR", config.output_dir if isinstance(config.output_dir, Path) else Path.home()),
            settings=wandb.Settings(console="off", quiet=True),
        )
    except wandb.Error as error:
        fix = "Run `wandb login`, or set WANDB_MODE=offline."
        raise InputError(f"wandb cannot start ({summary(error)}). {fix}") from None
    guard, reached = _Guard("wandb"), run.step

    def track(step: int, metrics: Metrics, records: Sequence[CompletionRecord] = ()) -> None:
        nonlocal reached
        with guard.ignoring_errors():
            if not guard.is_lost and step >= reached:  # wandb cannot rewind, so a repeated step keeps its values
                values: dict[str, Any] = {name: value for name, value in metrics.items() if value is not None}
                rows = [_row(step, record) for record in records[:_MAX_ROWS]]
                if rows:
                    values["completions"] = wandb.Table(list(rows[0]), [list(row.values()) for row in rows])
                run.log(values, step=step)
                reached = step

    exit_code = 1
    try:
        run.config.update(config.plain(), allow_val_change=True)
        yield track
        exit_code = 0
    finally:
        with guard.ignoring_errors():
            run.finish(exit_code=exit_code)
        if guard.is_lost:
            with guard.ignoring_errors():
                wandb.teardown()  # or it would try again at exit, with a traceback


def _row(step: int, record: CompletionRecord) -> dict[str, Any]:
    texts = {"prompt": transcript_of(record["prompt"], roles=True), "completion": transcript_of(record["completion"])}
    texts["gold"] = record.get("gold") or ""
    texts["reasons"] = "\n".join(f"{name}: {reason}" for name, reason in reasons_of(record).items())
    return (
        {"step": step, "group": record["position"]}
        | {key: shortened(text, _MAX_CHARACTERS).encode(errors="replace").decode() for key, text in texts.items()}
        | {key: record[key] for key in ("reward", "advantage", "finish_reason")}
        | {f"rewards/{name}": score for name, score in record["rewards"].items()}
    )
