"""Writes a sweep's results beside its trials: `trials.csv`, `best.yaml` and `report.html`."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

from actors.masking import masked_values
from actors.runtime.storage import StoragePath, atomic_write
from actors.scoring.config import RewardConfig
from actors.scoring.loading import is_built_in
from pipeline.config import yaml_text
from pipeline.config.schema import with_defaults
from pipeline.report.charts import Point, Scale, Series, line_chart, scatter_chart
from pipeline.report.cost import cost_blocks, of_run
from pipeline.report.page import Link, Section, figures, macro, render, table
from tune.definition.metric import Metric
from tune.definition.space import Choice, Dimension, Space
from tune.definition.spec import SweepSpec
from tune.results.effects import edges, key_effects, summary_of
from tune.results.leaderboard import Leaderboard, LeaderboardRow, as_text, leaderboard_cells, trials_csv
from tune.results.outcome import read_outcome
from tune.results.state import SweepState
from tune.results.sweep_file import SweepSummary, TrialRecord, read_sweep_file, value_in

log = logging.getLogger("grpo")

_HEADING = "# The settings of "
_CHECKSUM = b"# Checksum, by which the sweep tells an edit: "
_MOST_CURVES = 12


def write_results(spec: SweepSpec, state: SweepState, board: Leaderboard) -> None:
    folder = spec.folder
    atomic_write(folder / "trials.csv", trials_csv(board, list(spec.keys)).encode(errors="backslashreplace"))
    _write_report(state.summary, board, state.outdated, state.seconds, state.gpu_seconds)
    _set_aside_if_edited(folder)
    if board.best:
        text = _best_config(spec, board.best).encode(errors="backslashreplace")
        atomic_write(folder / "best.yaml", text + _CHECKSUM + _digest(text).encode() + b"\n")
    else:
        (folder / "best.yaml").unlink(missing_ok=True)


def rewrite_report(folder: StoragePath) -> StoragePath:
    """Writes a sweep's `report.html` from its folder alone, and returns that file."""
    saved = read_sweep_file(folder)
    config, space = with_defaults(saved["config"]), Space.of_plain(saved["space"])
    rewards = [RewardConfig.model_construct(**reward) for reward in config["rewards"]]
    metric = Metric(saved["metric"], saved["mode"], rewards)
    sweep = SweepSummary(folder, config["model"], space, metric, rewards, 0, saved["on_training_prompts"])
    trials = []
    for record in saved["trials"]:
        record.values = {key: value_in(space, key, value) for key, value in record.values.items()}
        trials.append((record, read_outcome(sweep, record)))
    sweep = replace(sweep, total=saved["completions"] or max((outcome.used for _, outcome in trials), default=0))
    board = Leaderboard.of_sweep(sweep, trials)
    _write_report(sweep, board, saved["outdated_trials"], saved["seconds"], saved["gpu_seconds"])
    return folder / "report.html"


def _best_config(spec: SweepSpec, best: LeaderboardRow) -> str:
    """Returns the text of `best.yaml`, a config that `grpo train` runs to repeat the winner."""
    draft = spec.trial_draft(best.record.values).with_keys({"output_dir": str(spec.folder / "best")})
    standing = "leads this sweep" if best.beats_base else "comes first, but did not beat the base model"
    heading = f"{_HEADING}{best.record.name}, which {standing}. Run it with: grpo train best.yaml\n"
    for reward in draft.values["rewards"]:
        heading += _make_reward_findable(reward, draft.folder)
    values = {key: value for key, value in draft.values.items() if value or key == "lora"}
    masked = masked_values(values)
    if masked != values:
        heading += "# Secrets are masked. Set the variable that a mask names, or give its key after the command.\n"
    return heading + yaml_text.dump(masked)


def _set_aside_if_edited(folder: StoragePath) -> None:
    """Keeps a copy of a `best.yaml` that the user has edited, before the sweep replaces or removes it."""
    try:
        found = (folder / "best.yaml").read_bytes()
    except FileNotFoundError:
        return
    text, has_checksum, digest = found.partition(_CHECKSUM)
    is_ours = digest.strip() == _digest(text).encode() if has_checksum else found.startswith(_HEADING.encode())
    if not is_ours:
        kept = folder / f"best-edited-{_digest(found)}.yaml"
        atomic_write(kept, found)
        log.warning("The sweep replaces best.yaml, which was edited. The edited file is kept as %s.", kept)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:8]


def _make_reward_findable(reward: dict[str, Any], folder: Path) -> str:
    """Points a reward at its file beside the sweep's config. For a package, returns a comment for the user."""
    fn = reward["fn"]
    module, _, function = fn.rpartition(":" if ":" in fn else ".")
    if is_built_in(fn) or module.endswith(".py"):
        return ""
    file = folder / f"{module}.py"
    if file.is_file():
        reward["fn"] = f"{file}:{function}"
    elif (folder / module.partition(".")[0]).is_dir():
        return f"# For the package of {fn}, run it in {str(folder)!r}, or put that on PYTHONPATH.\n"
    return ""


def _write_report(
    sweep: SweepSummary, board: Leaderboard, outdated: Sequence[TrialRecord], seconds: float, gpu_seconds: float
) -> None:
    header, cells = leaderboard_cells(board, list(sweep.space.dimensions))
    linked: list[list[Any]] = [
        [line[0], Link(line[1], f"{row.record.name}/report.html") if row.outcome.used else line[1], *line[2:]]
        for row, line in zip(board.rows, cells, strict=True)
    ]
    ranking = table(header, linked, highlight=0 if board.best else None)
    errors = [(row.record.name, row.record.status, row.record.error) for row in board.rows if row.record.error]
    sections = [
        Section("Leaderboard", [_summary(board), board.verdict(), ranking]),
        Section("Which keys mattered", _effects(sweep, board)),
        Section("Learning curves", _curves(board)),
        Section(f"{board.metric} against each key", _by_key(sweep.space, board)),
        Section("Cost", [_cost(sweep, board, seconds, gpu_seconds), *cost_blocks(of_run(sweep.folder))]),
        Section("Faults", [table(["trial", "status", "cause"], errors)] if errors else []),
        Section("Trials that are no longer ranked", _outdated(outdated)),
    ]
    page = render(f"Sweep {sweep.folder.name}", sections, sweep.model)
    atomic_write(sweep.folder / "report.html", page.encode(errors="backslashreplace"))


def _summary(board: Leaderboard) -> Any:
    best = board.best
    values = {
        "Best": best.record.name if best else None,
        board.metric: best.result.estimate.mean if best else None,
        "Before training": board.first.outcome.held_out.get(0) if board.first else None,
        "Trials": len(board.rows),
    }
    return figures(values)


def _effects(sweep: SweepSummary, board: Leaderboard) -> list[Any]:
    at, effects = key_effects(sweep, board)
    if not effects:
        return [*edges(sweep.space, board)]
    rows = [[each.key, f"{each.share:.0%}", each.p_value, each.best] for each in effects]
    note = f"The trials are compared after {at} completions. A key may matter only later."
    header = ["key", "share of the variance", "p-value", "best on average"]
    return [summary_of(effects), *edges(sweep.space, board), table(header, rows), note]


def _cost(sweep: SweepSummary, board: Leaderboard, seconds: float, gpu_seconds: float) -> Any:
    outcomes = [row.outcome for row in board.rows]
    used = sum(each.used for each in outcomes)
    values: dict[str, Any] = {
        "Completions used": f"{used} of {sweep.total * len(outcomes)}",
        "In whole runs": f"{used / sweep.total:.1f}" if sweep.total else None,
    }
    if seconds:
        values["Time"] = str(timedelta(seconds=round(seconds)))
    if gpu_seconds:
        values["GPU hours"] = gpu_seconds / 3600
    evaluating = sum(each.evaluation_s for each in outcomes)
    if working := evaluating + sum(each.training_s for each in outcomes):
        values["Evaluation's share of the trials' time"] = f"{evaluating / working:.0%}"
    return figures(values)


def _outdated(records: Sequence[TrialRecord]) -> list[Any]:
    def why(record: TrialRecord) -> str:
        if record.replaced_by:
            return f"A checkpoint was missing, so {record.replaced_by} trains these values anew."
        return f"Its learning rate followed a schedule for {record.max_steps} steps."

    rows = [[Link(record.name, f"{record.name}/report.html"), why(record)] for record in records]
    return [table(["trial", "why"], rows)] if rows else []


def _curves(board: Leaderboard) -> list[Any]:
    rows = [row for row in board.rows if row.outcome.used]

    def series(curve: str) -> list[Series]:
        return [
            Series(row.record.name, list(getattr(row.outcome, curve).items()), dashed=row.record.status != "completed")
            for row in rows[:_MOST_CURVES]
        ]

    prompts = "On training prompts" if board.is_on_training_prompts else "Held out"
    charts = [
        line_chart(f"{prompts}: {board.metric}", series("held_out"), "completions sampled"),
        line_chart("Training reward, which ranks nothing", series("training"), "completions sampled"),
    ]
    some = f" These are the first {_MOST_CURVES} of the leaderboard." if len(rows) > _MOST_CURVES else ""
    return [macro("grid", charts), f"A dashed trial did not run to the end.{some}"] if rows else []


def _by_key(space: Space, board: Leaderboard) -> list[Any]:
    ranked = [row for row in board.rows if row.rank]

    def point(row: LeaderboardRow, key: str, is_category: bool) -> Point:
        found = row.result.estimate
        value, label = row.record.masked_values[key], f"{row.record.name}, at {row.outcome.evaluated_at} completions"
        x = as_text(value) if is_category and not isinstance(value, int | float) else value
        return Point(x, found.mean, label, (found.low, found.high), highlight=row is board.best)

    charts = [
        scatter_chart(key, [point(row, key, _scale(each) == "categorical") for row in ranked], key, _scale(each))
        for key, each in space.dimensions.items()
    ]
    note = "Each trial at its last evaluation, with its 95% interval. A stopped trial trained less."
    return [macro("grid", charts), note] if ranked else []


def _scale(dimension: Dimension) -> Scale:
    if isinstance(dimension, Choice):
        return "categorical"
    return "log" if dimension.kind == "loguniform" else "linear"
