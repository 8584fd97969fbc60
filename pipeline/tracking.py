"""Weights & Biases."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from actors.errors import InputError, summary
from actors.types import Metrics
from pipeline.config import Config

Tracker = Callable[[int, Metrics], None]


@contextmanager
def tracking(config: Config, run_id: str) -> Iterator[Tracker]:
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
    exit_code = 1
    try:
        run.config.update(config.plain(), allow_val_change=True)

        def track(step: int, metrics: Metrics) -> None:
            if step >= run.step:  # wandb cannot rewind, so steps that are made again keep their first values
                run.log({name: value for name, value in metrics.items() if value is not None}, step=step)

        yield track
        exit_code = 0
    finally:
        run.finish(exit_code=exit_code)
