"""The arguments of the `grpo` command. Each command imports its work itself, so that --help is quick."""

import atexit
import gc
import json
import os
import re
from pathlib import Path
from typing import Annotated, Literal

import typer

import pipeline
from pipeline.commands.exit_codes import command, exit_codes, exit_with, stdout_to_stderr

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

ConfigFile = Annotated[str, typer.Argument(help="A YAML file, or a run folder.", metavar="CONFIG")]
Run = Annotated[str, typer.Argument(help="A run folder, a checkpoint or a sweep folder, or its URI.", metavar="RUN")]
Overrides = Annotated[list[str] | None, typer.Argument(help="Keys to replace.", metavar="[SECTION.KEY=VALUE]...")]
Gold = Annotated[str | None, typer.Option(help="The audit's column of gold answers.", metavar="COLUMN")]


@app.callback()
def grpo() -> None:
    """GRPO fine-tuning for language models, split over Ray."""


@app.command()
def init(folder: Annotated[str, typer.Argument(help="It is created if it is missing.", metavar="DIR")]) -> None:
    """Write a config, data and rewards that train as they are."""
    with command() as write:
        from pipeline.commands.init import init

        write(init(Path(os.path.expanduser(folder))))


@app.command()
def check(
    config: ConfigFile,
    overrides: Overrides = None,
    gold: Gold = None,
    rows: Annotated[int | None, typer.Option(help="How many rows to audit; 0 for none.", min=0, metavar="N")] = None,
    gpus: Annotated[
        str | None, typer.Option(help="Plan for nodes with these GPUs. 8x80 is 8 GPUs of 80 GB.", metavar="COUNTxGB")
    ] = None,
    nodes: Annotated[int | None, typer.Option(help="How many such nodes. Default: 1.", min=1, metavar="N")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="End with the plan as a line of JSON.")] = False,
) -> None:
    """Check a config, and estimate its run, without training."""
    if nodes and gpus is None:
        exit_with(2, "error: --nodes counts the nodes that --gpus describes. Add that, as in --gpus 8x80.")
    with command() as write:
        from pipeline.commands.planning import described_hardware
        from pipeline.config.load import load_config

        described = None if gpus is None else described_hardware(gpus, nodes or 1)
        loaded = load_config(config, overrides or ())
        from pipeline.commands.check import check

        check(loaded, write, gold, rows, described, as_json)


@app.command()
def train(config: ConfigFile, overrides: Overrides = None) -> None:
    """Train a model and print its run folder. The same command again resumes."""
    interrupted = "Interrupted. The same command resumes from the last checkpoint, if one was saved."
    with exit_codes(interrupted), stdout_to_stderr() as write:
        write(str(pipeline.train(config, overrides or ())))


@app.command()
def score(
    config: ConfigFile,
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            help="Data with a column 'completion', and keys to replace.", metavar="[FILE] [SECTION.KEY=VALUE]..."
        ),
    ] = None,
    labels: Annotated[
        str | None, typer.Option(help="Compare each reward with your labels in this column of FILE.", metavar="COLUMN")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="End with that comparison as a line of JSON.")] = False,
    reasons: Annotated[bool, typer.Option("--reasons", help="Add the judges' reasons to each row's line.")] = False,
    audit: Annotated[bool, typer.Option("--audit", help="Score gold answers and cheap tricks, not FILE.")] = False,
    gold: Gold = None,
    rows: Annotated[int | None, typer.Option(help="How many training rows to audit.", min=1, metavar="N")] = None,
) -> None:
    """Try the rewards, without loading the policy. Prints a JSON line for each row, or for each trick."""
    files = [Path(word) for word in arguments or () if "=" not in word or os.path.exists(word)]
    overrides = [word for word in arguments or () if Path(word) not in files]
    if len(files) != (0 if audit else 1):
        exit_with(2, "error: give either one FILE to score, or --audit.")
    if not audit and (gold or rows):
        exit_with(2, "error: --gold and --rows belong to --audit. Remove them.")
    if audit and (labels is not None or reasons):
        exit_with(2, "error: --labels and --reasons need a FILE. Give one in place of --audit.")
    if as_json and labels is None:
        exit_with(2, "error: --json prints the comparison with --labels. Add that, or remove it.")
    with command() as write:
        from pipeline.commands import audit as auditing
        from pipeline.commands.score import score_file
        from pipeline.config.load import load_config

        loaded = load_config(config, overrides)
        if audit:
            lines = auditing.audit(loaded, gold, rows)
            write("\n".join(map(json.dumps, lines)))
            auditing.warn_about_findings(lines, loaded.rewards)
        else:
            score_file(loaded, files[0], write, labels, as_json, reasons)


@app.command("eval")
def evaluate(
    run: Run,
    arguments: Annotated[
        list[str] | None,
        typer.Argument(help="More runs to compare, and keys to replace.", metavar="[RUN]... [SECTION.KEY=VALUE]..."),
    ] = None,
    samples: Annotated[
        int | None, typer.Option(help="Completions to sample per prompt. Default: as in the run.", min=1, metavar="N")
    ] = None,
    k: Annotated[
        list[int] | None, typer.Option("--k", "-k", help="A k of pass@k. Repeatable.", min=1, metavar="K")
    ] = None,
    pass_reward: Annotated[str | None, typer.Option(help="The reward that decides a pass.", metavar="NAME")] = None,
    pass_score: Annotated[float | None, typer.Option(help="Its lowest passing score. Default: 1.", metavar="X")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
) -> None:
    """Compare a run with the model that it started from, or several runs with the first, on held-out prompts."""
    overrides = [word for word in arguments or () if re.match(r"[^/]*=", word) and not os.path.exists(word)]
    runs = [run, *(word for word in arguments or () if word not in overrides)]
    sampling = [f"trl.num_generations_eval={samples}"] if samples else []
    with command() as write:
        from pipeline.commands.eval import Options, evaluate

        evaluate(runs, [*overrides, *sampling], Options(k or (), pass_reward, pass_score, as_json), write)


@app.command()
def export(
    run: Run,
    folder: Annotated[str, typer.Argument(help="A new or empty folder, or a URI.", metavar="DIR")],
    overrides: Overrides = None,
    dtype: Annotated[
        Literal["float32", "bfloat16", "float16"] | None, typer.Option(help="Default: whichever loses nothing.")
    ] = None,
) -> None:
    """Write a merged model with its tokenizer and a model card, and print where."""
    with command() as write:
        from pipeline.commands.trained_run import empty_folder, open_run

        if re.match(r"[\w.]+=", folder):
            exit_with(2, f"error: {folder!r} looks like a key, not a folder. Give DIR before any keys.")
        target = empty_folder(folder)
        with open_run(run, overrides or (), trust_folder=False) as opened:
            from pipeline.commands.export import export

            export(opened, target, dtype)
        write(str(target))


@app.command()
def chat(
    run: Run,
    overrides: Overrides = None,
    temperature: Annotated[float, typer.Option(help="0 is greedy.", min=0, max=100, metavar="X")] = 0.0,
    max_tokens: Annotated[int | None, typer.Option(help="Default: as in the run.", min=1, metavar="N")] = None,
    history: Annotated[bool | None, typer.Option(help="Remember earlier turns. Default: at a terminal.")] = None,
    tools: Annotated[
        bool | None, typer.Option(help="Run the code of the run's tools and environment. Default: ask first.")
    ] = None,
    row: Annotated[
        str | None, typer.Option(help="The arguments of the environment's reset. Default: data rows.", metavar="JSON")
    ] = None,
) -> None:
    """Talk to a run's model. Each line of stdin is a question."""
    with exit_codes("Interrupted."):
        from pipeline.commands.trained_run import open_run
        from pipeline.monitor.notices import notices

        with notices(), open_run(run, overrides or (), trust_folder=False) as opened:
            from pipeline.commands.chat import chat

            chat(opened, temperature, max_tokens, history, tools, row)


@app.command()
def report(run: Run) -> None:
    """Write the report.html of a run or a sweep again, and print where."""
    with command() as write:
        from pipeline.commands.report import report

        write(str(report(run)))


def main() -> None:
    atexit.register(gc.freeze)  # Otherwise Python spends seconds collecting the objects of torch as it exits.
    app(prog_name="grpo")
