"""The `grpo-tune` command."""

from typing import Annotated

import typer

from pipeline.commands.exit_codes import exit_codes, stdout_to_stderr

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.command(no_args_is_help=True)
def tune(
    config: Annotated[str, typer.Argument(help="A YAML file, as for grpo train.", metavar="CONFIG")],
    overrides: Annotated[
        list[str] | None, typer.Argument(help="Replace keys.", metavar="[SECTION.KEY=VALUE]...")
    ] = None,
) -> None:
    """Sweep the keys in tune.space, and print the leaderboard and the sweep folder. The same command again resumes."""
    with exit_codes("Interrupted. The same command resumes the sweep."), stdout_to_stderr() as write:
        from pipeline.monitor.notices import notices
        from tune.sweep import sweep

        with notices():
            sweep(config, overrides or (), write)


def main() -> None:
    app(prog_name="grpo-tune")
