"""Telling the notices of one trial from those of another."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from pipeline.run_folder import warnings_file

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
