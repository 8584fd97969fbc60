"""Weights & Biases."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from actors.errors import InputError, summary
from actors.types import Metrics
from pipeline.config import Config

log = logging.getLogger("grpo")

Tracker = Callable[[int, Metrics], None]


@contextmanager
def tracking(config: Config, run_id: str, group: str | None = None) -> Iterator[Tracker]:
    """A resumed run has the same id, and so goes on in the same wandb run."""
    if config.trl.report_to != "wandb":
        yield lambda step, metrics: None
        return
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
        raise InputError(
            f"wandb cannot start ({summary(error)}). Run `wandb login`, or set WANDB_MODE=offline."
        ) from None
    is_lost, reached = False, run.step

    @contextmanager
    def at_no_cost_to_the_run() -> Iterator[None]:
        """wandb works through a process of its own, which `ray job stop` ends before the checkpoint is saved."""
        nonlocal is_lost
        try:
            yield
        except Exception as error:
            if not is_lost:
                log.warning("wandb has stopped recording (%s). metrics.jsonl has every step.", summary(error))
            is_lost = True

    def track(step: int, metrics: Metrics) -> None:
        nonlocal reached
        with at_no_cost_to_the_run():
            if not is_lost and step >= reached:  # wandb cannot rewind, so a step that is made again keeps its values
                run.log({name: value for name, value in metrics.items() if value is not None}, step=step)
                reached = step

    exit_code = 1
    try:
        run.config.update(config.plain(), allow_val_change=True)
        yield track
        exit_code = 0
    finally:
        with at_no_cost_to_the_run():
            run.finish(exit_code=exit_code)
        if is_lost:
            with at_no_cost_to_the_run():
                wandb.teardown()  # or it would try again at exit, with a traceback
