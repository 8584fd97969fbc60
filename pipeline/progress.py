"""What a person sees, on stderr: notices, and a progress bar or, without a terminal, a line a step."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Self

import rich.progress
from rich.console import Console

from actors.types import Metrics

log = logging.getLogger("grpo")

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Messages quote rewards and data, which must not be able to steer the terminal.
        text = "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in record.getMessage())
        warning = record.levelno >= logging.WARNING
        console.print(f"warning: {text}" if warning else text, style="yellow" if warning else None)


@contextmanager
def notices() -> Iterator[None]:
    handler, level, propagate = _Notices(), log.level, log.propagate
    log.addHandler(handler)
    log.setLevel(level or logging.INFO)
    log.propagate = False
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagate


class Progress:
    def __init__(self, first_step: int, max_steps: int, bar: bool) -> None:
        self._first_step, self._max_steps = first_step, max_steps
        self._began: float | None = None
        self._skipped = 0
        self._bar = rich.progress.Progress(
            rich.progress.SpinnerColumn(),
            rich.progress.BarColumn(bar_width=24),
            rich.progress.TextColumn("{task.description}", markup=False),
            console=console,
            disable=not (bar and console.is_terminal),
        )
        self._task = self._bar.add_task("starting", total=max_steps, completed=first_step)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def step(self, step: int, metrics: Metrics, print_line: bool) -> None:
        self._began = self._began or time.monotonic() - (metrics["step_time"] or 0)
        pace = (time.monotonic() - self._began) / (step - self._first_step)
        left = timedelta(seconds=round(pace * (self._max_steps - step)))
        reward, kl = _shown(metrics["reward"]), _shown(metrics["kl"], digits=4)
        status = f"step {step}/{self._max_steps}  reward {reward}  KL {kl}  {left} left"
        self._bar.update(self._task, completed=step, description=status)
        if self._bar.disable and print_line:
            log.info("%s", status)
        if metrics.get("skipped"):
            self._skipped += 1
            log.warning("Step %d was skipped: its gradient was not finite. That makes %d.", step, self._skipped)

    def evaluation(self, step: int, metrics: Metrics) -> None:
        prefix = "eval/rewards/"
        scores = [f"{name.removeprefix(prefix)} {_shown(v)}" for name, v in metrics.items() if name.startswith(prefix)]
        log.info("held out at step %d: %s", step, "  ".join(scores))


def _shown(value: float | None, digits: int = 3) -> str:
    return "n/a" if value is None else f"{value:.{digits}f}"
