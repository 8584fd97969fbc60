"""What all commands share: their exit codes, and a stdout that holds only results."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import NoReturn

import typer

from pipeline.name_clash import NameClashError, validate_package_names


@contextmanager
def command(interrupted: str = "Interrupted.") -> Iterator[Callable[[str], None]]:
    """Set up exit codes and notices, and give the function that prints a result."""
    with exit_codes(interrupted), stdout_to_stderr() as write:
        from pipeline.monitor.notices import notices

        with notices():
            yield write


@contextmanager
def exit_codes(interrupted: str) -> Iterator[None]:
    """Turn our errors into a message and an exit code. `interrupted` is the message for Ctrl-C."""
    try:
        validate_package_names()
    except NameClashError as error:
        exit_with(2, f"error: {error}")
    from actors.errors import InputError, RunError, StoppedError  # only now is `actors` known to be ours

    try:
        yield
    except (InputError, NameClashError) as error:
        exit_with(2, f"error: {error}")
    except StoppedError as error:
        exit_with(143, str(error))
    except RunError as error:
        exit_with(1, f"error: {error}")
    except KeyboardInterrupt as error:
        exit_with(130, str(error) or interrupted)


def exit_with(code: int, message: str) -> NoReturn:
    print(message, file=sys.stderr)
    raise typer.Exit(code)


@contextmanager
def stdout_to_stderr() -> Iterator[Callable[[str], None]]:
    """Send whatever Ray and reward functions print to stderr, and give a function that prints to the real stdout."""
    sys.stdout.flush()
    with open(os.dup(1), "w", errors="surrogateescape") as saved:
        results = saved if sys.stdout is sys.__stdout__ else sys.stdout
        os.dup2(2, 1)
        try:
            with redirect_stdout(sys.stderr):
                yield lambda line: print(line, file=results, flush=True)
        finally:
            sys.stdout.flush()
            os.dup2(saved.fileno(), 1)
