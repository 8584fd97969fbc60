"""The report of one run."""

from collections.abc import Sequence
from typing import Any

from actors.errors import InputError
from actors.runtime.storage import StoragePath, atomic_write
from pipeline.config import yaml_text
from pipeline.report.axes import is_number, number
from pipeline.report.bottleneck import seconds
from pipeline.report.completions import completions
from pipeline.report.curves import curves
from pipeline.report.page import Block, Section, figures, folded, preformatted, render, table
from pipeline.report.timing import duration, timing
from pipeline.run_folder.evaluated_prompts import NOTHING_HELD_OUT, ON_TRAINING_PROMPTS, evaluation_label
from pipeline.run_folder.readers import Line, evaluations_by_prompts, read_completions, read_config, read_metrics
from pipeline.run_folder.warnings_file import Entry, read_warnings

_EDGE = 10  # a training figure is the mean of the first or last tenth of the steps


def write_report(folder: StoragePath, metrics_file: StoragePath | None = None) -> StoragePath:
    """Returns the file. `metrics_file` is for a run whose own copy is newer than the folder's."""
    try:
        config, lines = read_config(folder), read_metrics(metrics_file or folder / "metrics.jsonl")
        warnings, evaluations = read_warnings(folder), evaluations_by_prompts(folder, lines)
        sections = [
            Section("Summary", _summary(config, lines, evaluations, warnings)),
            Section("Curves", curves(lines, evaluations)),
            Section("Time", timing(lines)),
            Section("Warnings", _warnings(warnings)),
            Section("Completions", completions(read_completions(folder), lines)),
            Section("Config", [folded("config.yaml", [preformatted(yaml_text.dump(config))])]),
        ]
        method = "LoRA" if config.get("lora") else "every weight"
        page = render(folder.name, sections, f"GRPO on {config.get('model')}, training {method}")
        atomic_write(folder / "report.html", page.encode())
    except OSError as error:
        raise InputError(
            f"cannot write the report of {folder}: {error}. Check the path and the rights to it."
        ) from None
    return folder / "report.html"


def _summary(
    config: dict[str, Any], lines: Sequence[Line], evaluations: Sequence[Sequence[Line]], warnings: Sequence[Entry]
) -> list[Block]:
    step, planned = lines[-1]["step"] if lines else 0, (config.get("trl") or {}).get("max_steps")
    headline = {"Steps": f"{step} of {planned}" if isinstance(planned, int) and step <= planned else step}

    # Only evaluations on the same prompts are set side by side.
    latest = evaluations[-1] if evaluations else []
    compared = [*latest[:1], *latest[1:][-1:]]
    is_trained_on = bool(compared and compared[-1].get(ON_TRAINING_PROMPTS))
    if ends := _ends(lines, "reward"):
        headline["Training reward"] = _change(ends)
    if values := [line["eval/reward"] for line in compared if is_number(line.get("eval/reward"))]:
        headline["Evaluated on training prompts" if is_trained_on else "Held-out reward"] = _change(values)
    headline["Time in steps"] = duration(seconds(lines, "step_time"))
    headline["Warnings"] = sum(entry.level == "warning" for entry in warnings)

    blocks: list[Block] = [figures(headline)]
    blocks += [f"The run ended early: {entry.text}" for entry in warnings if entry.level == "error"]
    if is_trained_on:
        blocks.append(NOTHING_HELD_OUT)
    if len(evaluations) > 1:
        blocks.append(
            f"The held-out prompts changed before step {latest[0]['step']}, so earlier evaluations are left out here. "
            "grpo eval compares the model with its base on the present prompts."
        )
    return [*blocks, *_by_reward(lines, compared)]


def _by_reward(lines: Sequence[Line], evaluations: Sequence[Line]) -> list[Block]:
    keys = dict.fromkeys(key.removeprefix("eval/") for line in lines for key in line)
    has_trained = _ends(lines, "reward") is not None
    header = ["Reward, unweighted", *["Training, first tenth", "Training, last tenth"] * has_trained]
    header += [f"{evaluation_label(line).capitalize()}, step {line['step']}" for line in evaluations]
    rows = []
    for key in (key for key in keys if key.startswith("rewards/")):
        training = (_ends(lines, key) or (None, None)) if has_trained else ()
        rows.append([key.removeprefix("rewards/"), *training, *(line.get(f"eval/{key}") for line in evaluations)])
    return [table(header, rows)] if rows else []


def _ends(lines: Sequence[Line], key: str) -> tuple[float, float] | None:
    values = [line[key] for line in lines if is_number(line.get(key))]
    count = -(-len(values) // _EDGE)
    return (sum(values[:count]) / count, sum(values[-count:]) / count) if values else None


def _change(values: Sequence[float]) -> str:
    return " → ".join(f"{value:.3g}" if abs(value) < 1000 else number(value) for value in values)


def _warnings(entries: Sequence[Entry]) -> list[Block]:
    rows = [[entry.step, entry.text] for entry in entries if entry.level == "warning"]
    return [table(["Step", "Warning"], rows) if rows else "None were recorded."]
