"""The `grpo-tune` command."""

from typing import Annotated

import typer

from pipeline.cli import Overrides
from pipeline.commands.exit_codes import command

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

ConfigFile = Annotated[str, typer.Argument(help="A YAML file, as for grpo train.", metavar="CONFIG")]


@app.command(no_args_is_help=True)
def tune(config: ConfigFile, overrides: Overrides = None) -> None:
    """Sweep the keys in tune.space, and print the leaderboard and the sweep folder. The same command again resumes."""
    with command("Interrupted. The same command resumes the sweep.") as write:
        from tune.sweep import sweep

        sweep(config, overrides or (), write)


def main() -> None:
    app(prog_name="grpo-tune")
