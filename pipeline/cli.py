"""The `grpo` command."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, NoReturn

import typer

import pipeline
from pipeline.names import NameClashError, refuse_name_clash

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.callback()
def grpo() -> None:
    """GRPO fine-tuning for language models, split over Ray."""


@app.command()
def train(
    config: Annotated[Path, typer.Argument(help="A YAML file.", metavar="CONFIG")],
    overrides: Annotated[
        list[str] | None, typer.Argument(help="Replace keys.", metavar="[SECTION.KEY=VALUE]...")
    ] = None,
) -> None:
    """Train a model and print its run folder. The same command again resumes."""
    with _exit_codes(), _stdout_to_stderr():
        folder = pipeline.train(config, overrides or ())
    print(folder)


def main() -> None:
    app(prog_name="grpo")


@contextmanager
def _exit_codes() -> Iterator[None]:
    try:
        refuse_name_clash()
    except NameClashError as error:
        _exit(2, f"error: {error}")
    from actors.errors import InputError, RunError

    try:
        yield
    except (InputError, NameClashError) as error:
        _exit(2, f"error: {error}")
    except RunError as error:
        _exit(1, f"error: {error}")
    except KeyboardInterrupt:
        _exit(130, "Interrupted. The same command resumes from the last checkpoint, if one was saved.")


def _exit(code: int, message: str) -> NoReturn:
    print(message, file=sys.stderr)
    raise typer.Exit(code)


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Only results belong on stdout, and Ray and reward functions print there."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
