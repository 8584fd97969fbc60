"""What every command does alike: its exit codes, and keeping stdout for results."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import NoReturn

import typer

from pipeline.name_clash import NameClashError, validate_package_names


@contextmanager
def exit_codes(interrupted: str) -> Iterator[None]:
    try:
        validate_package_names()
    except NameClashError as error:
        leave(2, f"error: {error}")
    from actors.errors import InputError, RunError, StoppedError

    try:
        yield
    except (InputError, NameClashError) as error:
        leave(2, f"error: {error}")
    except StoppedError as error:
        leave(143, str(error))
    except RunError as error:
        leave(1, f"error: {error}")
    except KeyboardInterrupt as error:
        leave(130, str(error) or interrupted)


def leave(code: int, message: str) -> NoReturn:
    print(message, file=sys.stderr)
    raise typer.Exit(code)


@contextmanager
def stdout_to_stderr() -> Iterator[Callable[[str], None]]:
    """Only results belong on stdout, and Ray and reward functions print there. Gives a way to print a result."""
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
