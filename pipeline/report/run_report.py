"""The report of one run."""

from collections.abc import Sequence
from typing import Any

from actors.errors import InputError
from actors.storage import Place, write_whole
from pipeline import yaml_text
from pipeline.report.axes import is_number, number
from pipeline.report.bottleneck import seconds
from pipeline.report.completions import completions
from pipeline.report.curves import curves
from pipeline.report.page import Block, Section, figures, folded, preformatted, render, table
from pipeline.report.run_files import Line, read_completions, read_config, read_metrics
from pipeline.report.timing import duration, timing
from pipeline.warnings_file import Entry, read_warnings

_EDGE = 10  # a training figure is the mean of the first or last tenth of the steps


def write_report(folder: Place, metrics_file: Place | None = None) -> Place:
    """Returns the file. `metrics_file` is for a run whose own copy is newer than the folder's."""
    try:
        config, lines = read_config(folder), read_metrics(metrics_file or folder / "metrics.jsonl")
        warnings = read_warnings(folder)
        sections = [
            Section("Summary", _summary(config, lines, warnings)),
            Section("Curves", curves(lines)),
            Section("Time", timing(lines)),
            Section("Warnings", _warnings(warnings)),
            Section("Completions", completions(read_completions(folder))),
            Section("Config", [folded("config.yaml", [preformatted(yaml_text.dump(config))])]),
        ]
        method = "LoRA" if config.get("lora") else "every weight"
        page = render(folder.name, sections, f"GRPO on {config.get('model')}, training {method}")
        write_whole(folder / "report.html", page.encode())
    except OSError as error:
        raise InputError(
            f"cannot write the report of {folder}: {error}. Check the path and the rights to it."
        ) from None
    return folder / "report.html"


def _summary(config: dict[str, Any], lines: Sequence[Line], warnings: Sequence[Entry]) -> list[Block]:
    step, planned = lines[-1]["step"] if lines else 0, (config.get("trl") or {}).get("max_steps")
    headline = {"Steps": f"{step} of {planned}" if isinstance(planned, int) and step <= planned else step}
    for label, key in (("Training reward", "reward"), ("Held-out reward", "eval/reward")):
        if ends := _ends(lines, key):
            headline[label] = " → ".join(f"{value:.3g}" if abs(value) < 1000 else number(value) for value in ends)
    headline["Time in steps"] = duration(seconds(lines, "step_time"))
    headline["Warnings"] = sum(entry.level == "warning" for entry in warnings)

    blocks: list[Block] = [figures(headline)]
    blocks += [f"The run ended early: {entry.text}" for entry in warnings if entry.level == "error"]
    keys = dict.fromkeys(key.removeprefix("eval/") for line in lines for key in line)
    columns = [prefix for prefix in ("", "eval/") if _ends(lines, f"{prefix}reward")]
    rows = [
        [key.removeprefix("rewards/"), *(v for prefix in columns for v in _ends(lines, prefix + key) or (None, None))]
        for key in keys
        if key.startswith("rewards/")
    ]
    steps = [line["step"] for line in lines if is_number(line.get("eval/reward"))] or [0]
    headers = {
        "": ["Training, first tenth", "Training, last tenth"],
        "eval/": [f"Held out, step {steps[0]}", f"Held out, step {steps[-1]}"],
    }
    if rows:
        blocks.append(table(["Reward, unweighted", *(name for prefix in columns for name in headers[prefix])], rows))
    return blocks


def _ends(lines: Sequence[Line], key: str) -> tuple[float, float] | None:
    values = [line[key] for line in lines if is_number(line.get(key))]
    count = 1 if key.startswith("eval/") else -(-len(values) // _EDGE)
    return (sum(values[:count]) / count, sum(values[-count:]) / count) if values else None


def _warnings(entries: Sequence[Entry]) -> list[Block]:
    rows = [[entry.step, entry.text] for entry in entries if entry.level == "warning"]
    return [table(["Step", "Warning"], rows) if rows else "None were recorded."]
