"""Telling the notices of one trial from those of another."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from rich.console import Console

from pipeline.run_folder import warnings_file
from pipeline.text import printable

log = logging.getLogger("grpo")

trial_label: ContextVar[str] = ContextVar("trial_label", default="")  # a trial's tasks inherit it

_once: ContextVar[bool] = ContextVar("once", default=False)


@contextmanager
def labelled_notices() -> Iterator[None]:
    said: set[str] = set()

    def label(record: logging.LogRecord) -> bool:
        text = record.getMessage()
        if _once.get():
            is_new = text not in said
            said.add(text)
            return is_new
        if trial_label.get() and not warnings_file.current.get():  # an attempt labels its own
            record.msg, record.args = f"{trial_label.get()}: {text}", None
        return True

    log.addFilter(label)
    try:
        yield
    finally:
        log.removeFilter(label)


@contextmanager
def each_notice_once() -> Iterator[None]:
    """For reading many configs that are much alike."""
    token = _once.set(True)
    try:
        yield
    finally:
        _once.reset(token)


console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Messages quote rewards and data, which must not be able to steer the terminal.
        text = printable(record.getMessage())
        if (attempt := warnings_file.current.get()) and attempt.label:
            text = f"{printable(attempt.label)}: {text}"
        warning = record.levelno >= logging.WARNING
        console.print(f"warning: {text}" if warning else text, style="yellow" if warning else None)


@contextmanager
def notices() -> Iterator[None]:
    handler, level, propagate = _Notices(), log.level, log.propagate
    log.addHandler(handler)
    log.setLevel(level or logging.INFO)
    log.propagate = False
    try:
        with warnings_file.holding_early_warnings():
            yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagate
