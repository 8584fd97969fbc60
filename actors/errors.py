"""The errors that reach a user as a message rather than a traceback."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from actors.masking import masked

# Libraries have no exception types for these faults, so they are recognised by their messages.
_OUT_OF_DISK = (
    *("no space left", "quota exceeded", "outofdiskerror"),
    *("file write failed", "unexpected pos", "iostream error"),  # from torch.save
)
_OUT_OF_MEMORY = ("memoryerror", "out of memory", "low on memory", "t allocate memory", "available kv cache memory")
_MACHINE_FAULTS = (
    *_OUT_OF_DISK,
    *("input/output error", "stale file handle", "read-only file", "ecc error", "nccl", "cuda driver"),
)


class _Message(Exception):
    """An error whose message never shows a secret."""

    def __str__(self) -> str:
        return masked(super().__str__())


class InputError(_Message, ValueError):
    """The config, data, rewards or hardware cannot work. Raised before any model loads; the command exits 2."""


class PromptLimitError(InputError):
    """Every prompt is longer than `data.max_prompt_tokens`."""


class RunError(_Message, RuntimeError):
    """A run that had started cannot go on. The command exits 1."""


class LostError(RunError):
    """A part of the run is gone through no fault of its own, so a restart from the last checkpoint may succeed."""


class UnavailableError(RunError):
    """A reward can score nothing more, as when a judge's budget is spent."""


class TrainingError(RunError):
    """The run's own settings caused it, so another trial of a sweep may do well on the same machines and storage."""


class DivergedError(TrainingError):
    """The model's output or its gradient is no longer finite."""


class FailingRewardError(TrainingError):
    """A reward has failed on nearly every completion of several batches in a row."""


class StoppedError(RunError):
    """The run was asked to stop. The command exits 143."""


@contextmanager
def errors_under(label: str, kind: type[ValueError] = InputError) -> Iterator[None]:
    """Raise an error of this kind again as an InputError that starts with `label`, such as the key at fault."""
    try:
        yield
    except kind as error:
        raise InputError(f"{label}: {error}") from None


def kind_of(error: BaseException) -> type[RunError]:
    """The error to raise for an exception from the model's code, by whether the machine or the run is at fault."""
    if isinstance(error, FloatingPointError):
        return DivergedError
    is_outside = isinstance(error, OSError) or any(sign in summary(error).lower() for sign in _MACHINE_FAULTS)
    return RunError if is_outside else TrainingError


def advice(error: BaseException, memory_fix: str) -> str:
    """Sentences to append to a message if the error means that memory or a disk is full. Otherwise empty."""
    text = f"{type(error).__name__} {error}".lower()
    if any(sign in text for sign in _OUT_OF_DISK):
        fix = "Free some space in output_dir and the temporary folder, or lower trl.save_total_limit"
        return f" A disk is full. {fix}. The last checkpoint is intact, and the same command resumes from it."
    if any(sign in text for sign in _OUT_OF_MEMORY):
        return f" Memory ran out. {memory_fix}. The last checkpoint is intact, and the same command resumes from it."
    return ""


def suggest(name: str, valid: Iterable[str]) -> str:
    """A sentence that offers the nearest valid name, or lists them all if none is near."""
    names = sorted(valid)
    if nearest := difflib.get_close_matches(name, names, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(names)}." if names else "It takes none."


def summary(error: BaseException) -> str:
    """An exception on one line, without secrets."""
    text = " ".join(masked(str(error)).split())
    return f"{type(error).__name__}: {text[:400]}" if text else type(error).__name__


def sentence(error: BaseException) -> str:
    """An exception's message, ending in a full stop or a question mark."""
    return str(error) if str(error).endswith((".", "?")) else f"{error}."
