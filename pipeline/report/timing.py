"""Where a run's time went."""

from collections.abc import Sequence
from datetime import timedelta

from pipeline.report.axes import is_number
from pipeline.report.charts import Series, line_chart
from pipeline.report.page import Block, grid, part, table
from pipeline.report.run_files import Line

# These add up to the whole. Generation and scoring overlap each other, and above staleness 0 all the rest.
_PARTS = {
    "waiting": "Waiting for a batch",
    "training": "Training",
    "weights": "Moving weights and saving",
    "evaluation": "Evaluation",
}
_BESIDE = {"generation": "Generation", "scoring": "Scoring"}
_REMEDIES = {
    "generation": "Raise generators.count, or rollout.max_staleness so that it overlaps with training.",
    "scoring": "Raise reward_pool.max_workers, or a judge's max_in_flight.",
    "training": "Raise learners.count, or learners.micro_batch_tokens if memory allows.",
    "weights": "Raise rollout.completions_per_step or trl.save_steps, or train with lora.",
    "evaluation": "Raise trl.eval_steps, or lower data.max_eval_prompts.",
}


def seconds(lines: Sequence[Line], key: str) -> float:
    return sum(line[key] for line in lines if is_number(line.get(key)))


def duration(total: float) -> str:
    return f"{total:.1f} s" if total < 60 else str(timedelta(seconds=round(total)))


def timing(lines: Sequence[Line]) -> list[Block]:
    def series_of(keys: Sequence[str]) -> list[Series]:
        return [
            Series(key.removeprefix("time/"), points)
            for key in keys
            if (points := [(line["step"], line[key]) for line in lines if key in line])
        ]

    spent = {name: seconds(lines, f"time/{name}") for name in _PARTS | _BESIDE}
    drawn = {
        "Seconds a step": series_of(["step_time", *(f"time/{name}" for name in spent if name != "evaluation")]),
        "Tokens a second": series_of(["time/tokens_per_second"]),
    }
    charts = [line_chart(title, series, "step") for title, series in drawn.items() if series]
    if not spent["training"]:
        return ["This run recorded only the time of whole steps.", grid(charts)] if charts else []

    whole, slowest = sum(spent[name] for name in _PARTS), max(_PARTS, key=spent.__getitem__)
    share = spent[slowest] / whole
    if slowest == "waiting":
        slowest = max(_BESIDE, key=spent.__getitem__)
    labels = _PARTS | {name: f"{label} (overlaps the above)" for name, label in _BESIDE.items()}
    rows = [
        [label, duration(spent[name]), f"{spent[name] / whole:.0%}", part("bar", min(spent[name] / whole, 1))]
        for name, label in labels.items()
        if spent[name]
    ]
    name = (_PARTS | _BESIDE)[slowest].lower()
    verdict = f"The bottleneck is {name}, which holds the run up for {share:.0%} of its time. {_REMEDIES[slowest]}"
    return [verdict, table(["Part", "Time", "Share", ""], rows), grid(charts)]
