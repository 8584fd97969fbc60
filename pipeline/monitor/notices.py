"""Where the messages of the `grpo` logger go: to the terminal, and to the run's `warnings.jsonl`.

The state is held in context variables, because a sweep runs several trials in one process.
"""

import json
import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import asdict
from typing import Any

from rich.console import Console

from actors.masking import masked
from actors.runtime.storage import StoragePath, atomic_write
from pipeline.run_folder.readers import WarningEntry, read_warnings
from pipeline.text import printable, shortened

log = logging.getLogger("grpo")
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

_MAX_WARNINGS = 500
_MAX_CHARACTERS = 2000

trial_label: ContextVar[str] = ContextVar("trial_label", default="")  # is put before each notice
_skip_repeats: ContextVar[bool] = ContextVar("skip_repeats", default=False)
_warnings_file: ContextVar["WarningsFile | None"] = ContextVar("warnings_file", default=None)
# Warnings about the config and the data wait here until there is a run folder to keep them in.
_early_warnings: ContextVar[list[str] | None] = ContextVar("early_warnings", default=None)


@contextmanager
def notices(shown: set[str] | None = None) -> Iterator[None]:
    """Print notices on stderr. Pass the same `shown` again to make `each_notice_once` hold across several calls."""
    handler = _TerminalHandler(set() if shown is None else shown)
    level, propagate = log.level, log.propagate
    log.addHandler(handler)
    log.setLevel(level or logging.INFO)
    log.propagate = False
    try:
        with _set_to(_early_warnings, []):
            yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagate


def each_notice_once() -> AbstractContextManager[None]:
    """Print no notice twice, for code that reads many similar configs. A run's own notices are always printed."""
    return _set_to(_skip_repeats, True)


class WarningsFile:
    """Collects one attempt's warnings, and the error that ended it. Any thread adds to it, and the driver saves it."""

    def __init__(self, folder: StoragePath, first_step: int, label: str = "") -> None:
        self.step = first_step + 1  # the step under way
        self._path = folder / "warnings.jsonl"
        self._label = label
        earlier = read_warnings(folder) if first_step else []
        self._entries = [entry for entry in earlier if entry.step <= first_step and entry.level == "warning"]
        self._saved: list[WarningEntry] | None = None
        self._early = _early_warnings.get() or []  # cleared only once saved, so the next attempt can still get them
        known = {entry.text for entry in self._entries}
        new = [text for text in dict.fromkeys(self._early) if text not in known]
        self._entries += [WarningEntry(first_step, "warning", text) for text in new]

    def add(self, level: str, text: str, step: int) -> None:
        self._entries.append(WarningEntry(step, level, shortened(masked(text), _MAX_CHARACTERS)))
        del self._entries[_MAX_WARNINGS // 2 : -_MAX_WARNINGS // 2]  # the first and the last say the most

    def save(self) -> None:
        entries = list(self._entries)
        if entries != self._saved:
            atomic_write(self._path, "".join(json.dumps(asdict(entry)) + "\n" for entry in entries).encode())
            self._saved = entries
            self._early.clear()

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Collect the warnings of this thread and of the tasks that it starts, but not those of other trials."""
        with _set_to(_warnings_file, self), _set_to(trial_label, self._label), _set_to(_skip_repeats, False):
            yield


class _TerminalHandler(logging.Handler):
    """Prints notices, which may quote rewards and data and so must not be able to control the terminal."""

    def __init__(self, shown: set[str]) -> None:
        super().__init__()
        self._shown = shown

    def emit(self, record: logging.LogRecord) -> None:
        text = printable(record.getMessage())
        if _skip_repeats.get():
            if text in self._shown:
                return
            self._shown.add(text)
        if record.levelno >= logging.WARNING:
            console.print(f"warning: {text}", style="yellow")
        else:
            console.print(text)


@contextmanager
def _set_to(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def _mask_keep_and_label(record: logging.LogRecord) -> bool:
    """Process every notice. This is a filter because a handler would silence a logger that has no other handler."""
    text = masked(record.getMessage())
    file, early = _warnings_file.get(), _early_warnings.get()
    if record.levelno >= logging.WARNING:
        if file:
            file.add("warning", text, getattr(record, "step", file.step))
        elif early is not None and len(early) < _MAX_WARNINGS:
            early.append(shortened(text, _MAX_CHARACTERS))
    if trial_label.get() and not _skip_repeats.get():  # a notice that is printed once concerns every trial
        text = f"{trial_label.get()}: {text}"
    record.msg, record.args = text, None
    return True


log.addFilter(_mask_keep_and_label)
