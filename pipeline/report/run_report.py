"""The report of one run, which is built from its run folder alone."""

import functools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import timedelta
from functools import cache, partial
from typing import Any

from actors.errors import InputError
from actors.masking import masked, masked_values, remember_secrets
from actors.runtime.storage import StoragePath, atomic_write, listing
from actors.scoring.calls import REASON
from pipeline.config import yaml_text
from pipeline.report.bottleneck import OVERLAPPING, PHASES, Lines, busy_shares, seconds, verdict
from pipeline.report.charts import Pair, Series, line_chart
from pipeline.report.cost import cost_blocks, of_run
from pipeline.report.page import Block, Link, Section, figures, folded, is_number, macro, render, table
from pipeline.report.results import as_rows, caption, heading
from pipeline.report.selection import role, selections
from pipeline.run_folder import readers
from pipeline.run_folder.checkpoint_files import step_of
from pipeline.run_folder.evaluations import read_results
from pipeline.run_folder.readers import (
    ON_TRAINING_PROMPTS,
    PROMPTS_ID,
    SAMPLE_SIZE,
    CompletionRecord,
    MetricsLine,
    WarningEntry,
)
from pipeline.run_folder.transcripts import ending_of, turns_of, uses_tools
from pipeline.text import shortened

# Each chart's title, with a pattern for the metrics that it draws.
_MAIN_CHARTS = {
    "Spread of rewards within groups": r"reward_std|frac_reward_zero_std",
    "Completion length, in tokens": r"(eval/)?completions/mean_length",
    "Share of completions cut off": r"(eval/)?completions/clipped_ratio",
    "Tool calls per episode": r"(eval/)?tools/call_frequency",
    "Share of tool calls that failed": r"(eval/)?tools/failure_frequency",
    "Share of episodes over the budget": r"(eval/)?tools/over_budget_ratio",
    "Failed episodes": r"(eval/)?tools/failed_episodes",
    "KL from the reference": r"kl|sampled_kl",
    "Entropy": r"entropy",
    "Stage": r"stage",
}
_MORE_CHARTS = {
    "Loss": r"loss",
    "Gradient norm": r"grad_norm",
    "Learning rate": r"learning_rate",
    "Gap between sampler and learner": r"sampling/sampling_logp_difference/mean",
    "Share of tokens clipped": r"clip_ratio/.*|cispo_clip_ratio",
    "Reward failures": r"reward_failures/.*",
    "Staleness": r"staleness",
    "Resampling": r"resample/.*",
    "Judges' requests": r"judges/.*/(calls|cache_hits|rejections|splits|failures)",
    "Judges' tokens": r"judges/.*tokens",
    "Judges' cost": r"judges/.*/cost",
}
_TIME_CHARTS = {
    "Seconds per step": ["step_time", *(f"time/{name}" for name in PHASES | OVERLAPPING if name != "evaluation")],
    "Tokens per second": ["time/tokens_per_second", "time/throughput"],
}

# These limits on the completions keep the page small, however large the run is.
_MAX_FILES = {"train": 5, "eval": 2}
_MAX_RESULTS_WITH_COMPLETIONS = 4
_MAX_GROUPS = 8
_MAX_GROUP_ROWS = 16
_MAX_UNGROUPED_ROWS = 48
_MAX_CHARACTERS = 1500
_MAX_TRANSCRIPT_CHARACTERS = 6000


def write_report(folder: StoragePath, metrics_file: StoragePath | None = None) -> StoragePath:
    """Write `report.html` and return its path. A run passes `metrics_file` if its local copy is the newer one."""
    try:
        saved = readers.require_config(folder)
        remember_secrets(saved)  # a folder may hold secrets in the clear, both in its config and in its other files
        config = masked_values(saved)
        lines = readers.read_metrics(metrics_file or folder / "metrics.jsonl")
        warnings = readers.read_warnings(folder)
        warning_rows = [[entry.step, entry.text] for entry in warnings if entry.level == "warning"]
        evaluations = _evaluations_by_prompts(folder, lines)
        costs = of_run(folder, lines, (config.get("trl") or {}).get("num_iterations") or 1)
        sections = [
            Section("Summary", _summary(config, lines, evaluations, warnings)),
            Section("Model and tests", _tests(folder)),
            Section("Curves", _curves(lines, evaluations)),
            Section("Time", timing(lines)),
            Section("Cost", cost_blocks(costs)),
            Section("Warnings", [table(["Step", "Warning"], warning_rows) if warning_rows else "None were recorded."]),
            Section("Completions", _completions(folder, lines)),
            Section("Config", [folded("config.yaml", [macro("preformatted", yaml_text.dump(config))])]),
        ]
        method = "LoRA" if config.get("lora") else "every weight"
        html = render(folder.name, sections, f"GRPO on {config.get('model')}, training {method}")
        atomic_write(folder / "report.html", html.encode())
    except OSError as error:
        raise InputError(f"cannot write the report of {folder}: {error}. Check the path and its permissions.") from None
    return folder / "report.html"


def _evaluations_by_prompts(folder: StoragePath, lines: Lines) -> list[list[MetricsLine]]:
    """Return the evaluations in order, starting a new list wherever their prompts changed."""

    @functools.cache
    def prompts(step: int) -> list[Any]:
        return [group[0]["prompt"] for group in readers.groups_of(readers.read_completions(folder, "eval", step))]

    def differ(before: MetricsLine, after: MetricsLine) -> bool:
        if PROMPTS_ID in before and PROMPTS_ID in after:
            return before[PROMPTS_ID] != after[PROMPTS_ID]
        # Release 0.1.0 stored no id, so only the completions can tell, if they were kept.
        old, new = prompts(before["step"]), prompts(after["step"])
        return bool(old and new) and old != new

    found: list[list[MetricsLine]] = []
    for line in lines:
        if any(key.startswith("eval/") for key in line):
            if not found or differ(found[-1][-1], line):
                found.append([])
            found[-1].append(line)
    return found


def _summary(
    config: dict[str, Any], lines: Lines, evaluations: Sequence[Lines], warnings: Sequence[WarningEntry]
) -> list[Block]:
    step = lines[-1]["step"] if lines else 0
    planned = (config.get("trl") or {}).get("max_steps")
    headline = {"Steps": f"{step} of {planned}" if isinstance(planned, int) and step <= planned else step}

    # Only the first and the last evaluation on the present prompts are compared.
    latest = evaluations[-1] if evaluations else []
    compared = [latest[0], latest[-1]] if len(latest) > 1 else latest
    is_trained_on = bool(compared and compared[-1].get(ON_TRAINING_PROMPTS))
    training = _first_and_last_tenth(lines, "reward")
    if training:
        headline["Training reward"] = _change(training)
    evaluated = [line["eval/reward"] for line in compared if is_number(line.get("eval/reward"))]
    if evaluated:
        headline["Evaluated on training prompts" if is_trained_on else "Held-out reward"] = _change(evaluated)
    headline["Time in steps"] = _duration(seconds(lines, "step_time"))
    headline["Warnings"] = sum(entry.level == "warning" for entry in warnings)

    blocks: list[Block] = [figures(headline)]
    blocks += [f"The run ended early: {entry.text}" for entry in warnings if entry.level == "error"]
    if any(key.endswith("/splits") and key.startswith("judges/") for line in lines for key in line):  # only ranks split
        blocks.append("A judge ranks each group in training, so its mean stays near 0.5. Evaluations show its scores.")
    if is_trained_on:
        blocks.append(readers.NOTHING_HELD_OUT)
    if any(SAMPLE_SIZE in line for line in lines):
        blocks.append("The sweep made some of the evaluations on only a sample of the held-out prompts.")
    elif len(evaluations) > 1:
        blocks.append(
            f"The held-out prompts changed before step {latest[0]['step']}, so earlier evaluations are left out here. "
            "grpo eval compares the model with its base on the present prompts."
        )
    return [*blocks, *_rewards_table(lines, compared, has_trained=bool(training))]


def _tests(folder: StoragePath) -> list[Block]:
    """Return what chose the model, and each result of `grpo eval`, newest first."""
    selections_at = cache(partial(selections, folder))
    blocks: list[Block] = list(map(str, selections_at(None)))
    for number, (file, result) in enumerate(reversed(read_results(folder).items())):
        header, *rows = as_rows(result)
        body = [table(header, rows), caption(result)]
        beside = file.rpartition("/")[0]
        kept = {f"{beside}/{each.completions}": each for each in result.models if each.completions}
        body.append(table(["Files"], [[Link(path, path)] for path in (file, *kept)]))
        for path, model in list(kept.items())[-1:] if number < _MAX_RESULTS_WITH_COMPLETIONS else ():
            records = readers.read_lines(folder / path, position=int, rewards=dict, prompt=object, completion=object)
            body.append(_folded_completions(f"Completions of {model.name}", records, is_open=False))
        models = f"step {result.models[1].step}" if result.is_against_base else f"{len(result.models)} models"
        own = result.models[1:] if result.is_against_base else kept.values()
        chosen_by = [each for model in own for each in selections_at(model.step)] if own else selections_at(None)
        blocks.append(folded(f"{heading(result)}, {models}: {role(result, chosen_by)}", body, is_open=True))
    return blocks


def _rewards_table(lines: Lines, evaluations: Lines, has_trained: bool) -> list[Block]:
    header = ["Training, first tenth", "Training, last tenth"] if has_trained else []
    header += [f"{readers.evaluation_label(line).capitalize()}, step {line['step']}" for line in evaluations]
    rows = []
    for key in dict.fromkeys(key.removeprefix("eval/") for line in lines for key in line):
        if key.startswith("rewards/"):
            training = (_first_and_last_tenth(lines, key) or (None, None)) if has_trained else ()
            rows.append([key.removeprefix("rewards/"), *training, *(line.get(f"eval/{key}") for line in evaluations)])
    for name in _set_names(evaluations):
        prefix, untrained = f"eval/{name}/rewards/", [None, None] if has_trained else []
        for key in dict.fromkeys(key for line in evaluations for key in line if key.startswith(prefix)):
            rows.append(
                [f"{key.removeprefix(prefix)}, on {name}", *untrained, *(line.get(key) for line in evaluations)]
            )
    return [table(["Reward, unweighted", *header], rows)] if rows else []


def _set_names(lines: Lines) -> list[str]:
    found = (re.fullmatch("eval/(.+)/prompts_id", key) for line in lines if PROMPTS_ID in line for key in line)
    return list(dict.fromkeys(match[1] for match in found if match))


def _first_and_last_tenth(lines: Lines, key: str) -> tuple[float, float] | None:
    """Return a metric's mean at each end of the run, because a single step is too noisy to show."""
    values = [line[key] for line in lines if is_number(line.get(key))]
    count = math.ceil(len(values) / 10)
    return (sum(values[:count]) / count, sum(values[-count:]) / count) if values else None


def _curves(lines: Lines, evaluations: Sequence[Lines]) -> list[Block]:
    keys = list(dict.fromkeys(key for line in lines for key, value in line.items() if value is not None))
    names = [key.removeprefix("eval/") for key in keys]

    held_out = "|".join(["eval/", *(re.escape(f"eval/{name}/") for name in _set_names(lines))])

    def chart_for_each(prefix: str) -> dict[str, str]:
        return {name: f"({held_out})?{re.escape(name)}" for name in names if name.startswith(prefix)}

    def charts(patterns: dict[str, str]) -> list[Block]:
        found = {title: [key for key in keys if re.fullmatch(pattern, key)] for title, pattern in patterns.items()}
        drawn = [line_chart(title, _series(lines, evaluations, each), "step") for title, each in found.items() if each]
        return [macro("grid", drawn)] if drawn else []

    main = charts({"Total reward": f"({held_out})?reward"} | chart_for_each("rewards/") | _MAIN_CHARTS)
    more = charts(_MORE_CHARTS | chart_for_each("logged/"))
    return [*main, folded("More curves", more)] if more else main


def _series(lines: Lines, evaluations: Sequence[Lines], keys: list[str]) -> list[Series]:
    """Return one chart's curves. Evaluations on different prompts get separate curves."""
    is_one_metric = len({key.removeprefix("eval/") for key in keys}) == 1
    series = []
    for key in sorted(keys, key=lambda key: key.startswith("eval/")):
        if not key.startswith("eval/"):
            series.append(Series("training" if is_one_metric else key, _points(lines, key)))
            continue
        for same_prompts in evaluations:
            name = readers.evaluation_label(same_prompts[-1]) if is_one_metric else key
            since = f", from step {same_prompts[0]['step']}" if len(evaluations) > 1 else ""
            series.append(Series(name + since, _points(same_prompts, key), dashed=True))
    return series


def timing(lines: Lines) -> list[Block]:
    """Return the section that shows where the run's time went. It is empty before the first step."""
    bottleneck = verdict(lines)
    if not bottleneck:
        return []
    labels = PHASES | {name: f"{label} (overlaps the above)" for name, label in OVERLAPPING.items()}
    total = sum(seconds(lines, f"time/{name}") for name in PHASES)
    phases = []
    for name, label in labels.items():
        spent = seconds(lines, f"time/{name}")
        if spent:
            phases.append([label, _duration(spent), f"{spent / total:.0%}", macro("bar", min(spent / total, 1))])
    shares = busy_shares(lines).items()
    actors = [[name.capitalize(), f"{busy:.0%}", f"{1 - busy:.0%}", macro("bar", busy)] for name, busy in shares]
    charts = [
        line_chart(title, [Series(key.removeprefix("time/"), _points(lines, key)) for key in keys], "step")
        for title, keys in _TIME_CHARTS.items()
    ]
    tables = [table(["Part", "Time", "Share", ""], phases), table(["Actors", "Busy", "Waiting", ""], actors)]
    return [bottleneck, *tables, macro("grid", charts)]


def _points(lines: Lines, key: str) -> list[Pair]:
    return [(line["step"], line[key]) for line in lines if key in line]


def _change(values: Sequence[float]) -> str:
    return " → ".join(f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.3g}" for value in values)


def _duration(total: float) -> str:
    return f"{total:.1f} s" if total < 60 else str(timedelta(seconds=round(total)))


def _completions(folder: StoragePath, lines: Lines) -> list[Block]:
    blocks: list[Block] = []
    by_step = {line["step"]: line for line in lines}
    for kind, step in _files_to_show(folder):
        records = readers.read_completions(folder, kind, step)
        label = readers.evaluation_label(by_step.get(step, {})).capitalize() if kind == "eval" else "Training"
        blocks.append(_folded_completions(f"{label}, step {step}", records, is_open=not blocks))
    if not blocks:
        return ["There are none in the run folder. They are kept while trl.log_completions is true."]
    return ["A selection, with long texts shortened. completions/ has them all.", *blocks]


def _folded_completions(label: str, records: list[CompletionRecord], is_open: bool) -> Block:
    groups = readers.groups_of(records)
    if len(groups) == len(records):  # as in a greedy evaluation
        count = min(len(groups), _MAX_UNGROUPED_ROWS)
        body = [_table(records[:count], with_prompts=True, is_group=False)]
    else:
        count = min(len(groups), _MAX_GROUPS)
        body = [_group(group, is_open=number == 0) for number, group in enumerate(groups[:count])]
    return folded(f"{label}: {count} of {len(groups)} prompts", body, is_open)


def _files_to_show(folder: StoragePath) -> list[tuple[str, int]]:
    """Choose a few evenly spread steps of each kind, from the newest to the oldest."""
    names = listing(folder / "completions")
    chosen = []
    for kind, count in _MAX_FILES.items():
        steps = sorted((step_of(name) for name in names if re.fullmatch(rf"{kind}-\d+\.jsonl", name)), reverse=True)
        if steps:
            chosen += [(kind, steps[round(n * (len(steps) - 1) / (count - 1))]) for n in range(count)]
    return list(dict.fromkeys(chosen))


def _group(group: list[CompletionRecord], is_open: bool) -> Block:
    prompt = group[0]["prompt"]
    question = " ".join(readers.text_of(prompt[-1:] if isinstance(prompt, list) else prompt).split())
    totals = [record["reward"] for record in group if record.get("reward") is not None]
    span = f"reward {min(totals):.3g} to {max(totals):.3g}" if totals else "not scored"
    gold = [] if group[0].get("gold") is None else ["Gold answer:", _text(group[0]["gold"])]
    is_shared = all(record["prompt"] == prompt for record in group)  # an environment's reset() adds to each
    body = [_text(prompt, roles=True)] if is_shared else []
    body += [*gold, _table(group[:_MAX_GROUP_ROWS], with_prompts=not is_shared, is_group=True)]
    if len(group) > _MAX_GROUP_ROWS:
        body.append(f"And {len(group) - _MAX_GROUP_ROWS} more.")
    return folded(f"{shortened(masked(question), 110)} ({span})", body, is_open)


def _table(records: list[CompletionRecord], with_prompts: bool, is_group: bool) -> Block:
    names = list(dict.fromkeys(name for record in records for name in record["rewards"]))
    has_gold = not is_group and any(record.get("gold") is not None for record in records)
    explained = list(dict.fromkeys(name for record in records for name in readers.reasons_of(record)))

    def cells(record: CompletionRecord) -> Iterator[tuple[str, Any]]:
        if with_prompts:
            yield "Prompt", _text(record["prompt"], roles=True)
        yield "Completion", _text(record["completion"])
        if has_gold:
            yield "Gold answer", _short(record.get("gold") or "")
        yield "Reward", record.get("reward")
        if is_group:
            yield "Advantage", record.get("advantage")
        yield from ((name, readers.scores_of(record).get(name)) for name in names)
        yield from ((f"Reason of {name}", _short(readers.reasons_of(record).get(name, ""))) for name in explained)
        yield from [("Tokens", record.get("tokens")), ("Notes", _notes(record))]

    rows = [list(cells(record)) for record in records]
    return table([title for title, _ in rows[0]], [[value for _, value in row] for row in rows]) if rows else ""


def _text(value: Any, roles: bool = False) -> Block:
    if uses_tools(value):
        turns = turns_of(value)
        most = _MAX_CHARACTERS
        while sum(min(len(turn.text), most) for turn in turns) > _MAX_TRANSCRIPT_CHARACTERS:
            most = most * 3 // 4
        return macro("transcript", [replace(turn, text=shortened(turn.text, most)) for turn in turns])
    # Masking comes first, because shortening could cut a secret in two and so hide it from the mask.
    return macro("preformatted", shortened(masked(readers.text_of(value, roles)), _MAX_CHARACTERS))


def _short(text: Any) -> str:
    return shortened(masked(str(text)), _MAX_CHARACTERS // 3)


def _notes(record: CompletionRecord) -> str:
    reasons = {REASON.format(name) for name in record["rewards"]}
    logged = (record.get("failures") or {}) | (record.get("extra") or {})
    notes = [ending] if (ending := ending_of(record)) else []
    return _short("\n".join([*notes, *(f"{key}: {text}" for key, text in logged.items() if key not in reasons)]))
