"""The `grpo` command."""

import os
from pathlib import Path
from typing import Annotated

import typer

import pipeline
from pipeline.command_line import exit_codes, leave, stdout_to_stderr

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.callback()
def grpo() -> None:
    """GRPO fine-tuning for language models, split over Ray."""


@app.command()
def train(
    config: Annotated[str, typer.Argument(help="A YAML file, or a run folder.", metavar="CONFIG")],
    overrides: Annotated[
        list[str] | None, typer.Argument(help="Replace keys.", metavar="[SECTION.KEY=VALUE]...")
    ] = None,
) -> None:
    """Train a model and print its run folder. The same command again resumes."""
    interrupted = "Interrupted. The same command resumes from the last checkpoint, if one was saved."
    with exit_codes(interrupted), stdout_to_stderr() as write:
        write(str(pipeline.train(config, overrides or ())))


@app.command()
def score(
    config: Annotated[str, typer.Argument(help="A YAML file, or a run folder.", metavar="CONFIG")],
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            help="Data with a column 'completion', and keys to replace.", metavar="[FILE] [SECTION.KEY=VALUE]..."
        ),
    ] = None,
    audit: Annotated[
        bool, typer.Option("--audit", help="Score gold answers and cheap tricks, instead of FILE.")
    ] = False,
    gold: Annotated[str | None, typer.Option(help="The audit's column of gold answers.", metavar="COLUMN")] = None,
    rows: Annotated[int | None, typer.Option(help="How many training rows to audit.", min=1, metavar="N")] = None,
) -> None:
    """Try the rewards, without loading the policy. Prints a JSON line for each row, or for each trick."""
    files = [Path(word) for word in arguments or () if "=" not in word or os.path.exists(word)]
    overrides = [word for word in arguments or () if Path(word) not in files]
    if len(files) != (0 if audit else 1):
        leave(2, "error: give either one FILE to score, or --audit.")
    if not audit and (gold or rows):
        leave(2, "error: --gold and --rows belong to --audit. Remove them.")
    with exit_codes("Interrupted."), stdout_to_stderr() as write:
        from pipeline.audit import audit as audit_rewards
        from pipeline.config_file import load_config
        from pipeline.progress import notices
        from pipeline.score import score_file

        with notices():
            if audit:
                audit_rewards(load_config(config, overrides), write, gold, rows)
            else:
                score_file(load_config(config, overrides), files[0], write)


def main() -> None:
    app(prog_name="grpo")
