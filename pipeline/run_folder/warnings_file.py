"""`warnings.jsonl`: what a run warned of, and the error that ended it."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import asdict, dataclass

from actors.masking import masked
from actors.runtime.storage import StoragePath, atomic_write
from pipeline.text import shortened

log = logging.getLogger("grpo")

_NAME = "warnings.jsonl"
_MOST, _MOST_CHARACTERS = 500, 2000


@dataclass(frozen=True)
class Entry:
    step: int  # that was under way
    level: str  # "warning" or "error"
    text: str


def read_warnings(folder: StoragePath) -> list[Entry]:
    entries = []
    with suppress(FileNotFoundError):
        for line in (folder / _NAME).read_bytes().splitlines():
            with suppress(ValueError, KeyError, TypeError):  # a damaged warning is no reason to refuse a run
                values = json.loads(line)
                entries.append(Entry(int(values["step"]), str(values["level"]), masked(str(values["text"]))))
    return entries


class WarningsFile:
    """One attempt's. Any thread adds to it, and the driver saves it."""

    def __init__(self, folder: StoragePath, first_step: int, label: str = "") -> None:
        self.label = label  # tells it from others on the same terminal
        self.step = first_step + 1
        self._folder = folder
        kept = [e for e in read_warnings(folder) if first_step and e.step <= first_step and e.level == "warning"]
        self._entries = kept
        self._saved: list[Entry] | None = None
        self._early = _early.get() or []  # they wait for the next attempt if this saves none
        new = dict.fromkeys(text for text in self._early if all(entry.text != text for entry in kept))
        self._entries += [Entry(first_step, "warning", text) for text in new]

    def add(self, level: str, text: str, step: int) -> None:
        self._entries.append(Entry(step, level, shortened(masked(text), _MOST_CHARACTERS)))
        del self._entries[_MOST // 2 : -_MOST // 2]  # the first and the last tell most

    def save(self) -> None:
        if (entries := list(self._entries)) != self._saved:
            atomic_write(self._folder / _NAME, "".join(json.dumps(asdict(e)) + "\n" for e in entries).encode())
            self._saved = entries
            self._early.clear()

    @contextmanager
    def listening(self) -> Iterator[None]:
        """To this thread and the coordinator that it starts, but not to a sweep's other trials."""
        token = current.set(self)
        try:
            yield
        finally:
            current.reset(token)


current: ContextVar[WarningsFile | None] = ContextVar("warnings", default=None)
_early: ContextVar[list[str] | None] = ContextVar("early_warnings", default=None)


@contextmanager
def holding_early_warnings() -> Iterator[None]:
    """Those about the config and the data come before there is a run folder to keep them in."""
    token = _early.set([])
    try:
        yield
    finally:
        _early.reset(token)


def _keep(record: logging.LogRecord) -> bool:
    """A filter that lets everything pass, masked. As a handler, it would silence a logger that has no other."""
    if (text := masked(record.getMessage())) != record.getMessage():
        record.msg, record.args = text, None
    if record.levelno >= logging.WARNING:
        if file := current.get():
            file.add("warning", record.getMessage(), getattr(record, "step", file.step))
        elif (early := _early.get()) is not None and len(early) < _MOST:
            early.append(shortened(record.getMessage(), _MOST_CHARACTERS))
    return True


log.addFilter(_keep)
