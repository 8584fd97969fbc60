"""What limits a run's speed, judged from the lines of its `metrics.jsonl`."""

from collections.abc import Sequence
from typing import Any

from pipeline.report.page import is_number
from pipeline.run_folder.readers import MetricsLine

Lines = Sequence[MetricsLine]

# The phases add up to the run's time. Generation and scoring overlap each other and the phases.
PHASES = {
    "waiting": "Waiting for a batch",
    "training": "Training",
    "weights": "Moving weights and saving",
    "evaluation": "Evaluation",
}
OVERLAPPING = {"generation": "Generation", "scoring": "Scoring"}

_REMEDIES = {
    "generation": "With hardware to spare, raise generators.count, or rollout.max_staleness to sample during training.",
    "tools": "Raise environment_pool.max_workers, or rollout.max_staleness to hide the wait.",
    "scoring": "Raise reward_pool.max_workers or a judge's max_in_flight, or rollout.max_staleness to hide the wait.",
    "training": "Raise learners.micro_batch_tokens if memory allows, or learners.count with hardware to spare.",
    "weights": "Raise rollout.completions_per_step or trl.save_steps, or train with lora.",
    "evaluation": "Raise trl.eval_steps, or lower data.max_eval_prompts.",
}
_ACTORS = {"generator": "generators", "scoring": "reward pool", "learner": "learners"}
_UNDERUSED = 0.5  # as a share of the time spent waiting for groups
_MUCH_REFERENCE = 0.15  # as a share of the learners' time


def seconds(lines: Lines, key: str) -> float:
    """An evaluation counts only for as long as the learners waited for it."""
    waited = "time/waiting_for_evaluation" if key == "time/evaluation" else key
    values: list[Any] = [line.get(waited, line.get(key)) for line in lines]
    return sum(value for value in values if is_number(value))


def verdict(lines: Lines) -> str | None:
    """Name the bottleneck and the setting to raise. Return None if the run has not trained yet."""
    spent = {name: seconds(lines, f"time/{name}") for name in (*PHASES, *OVERLAPPING, *_ACTORS, "reference")}
    if not spent["training"]:
        return None
    slowest = max(PHASES, key=spent.__getitem__)
    share = spent[slowest] / sum(spent[name] for name in PHASES)
    if slowest == "waiting":
        slowest = max(OVERLAPPING, key=spent.__getitem__)

    awaited = min(spent["generation"], sum(spent[name] for name in PHASES if name != "evaluation"))
    if slowest == "generation" and spent["generator"] < min(seconds(lines, "time/tools"), _UNDERUSED * awaited):
        return f"The bottleneck is the tools, which hold the run up for {share:.0%} of its time. {_REMEDIES['tools']}"
    remedy = _REMEDIES[slowest]
    if slowest == "generation" and 0 < spent["generator"] < _UNDERUSED * awaited:
        remedy = (
            f"Yet the generators are idle for {1 - spent['generator'] / awaited:.0%} of the wait, so more would not "
            "help. Raise rollout.max_staleness or rollout.completions_per_step."
        )
    if slowest == "training" and spent["reference"] > _MUCH_REFERENCE * spent["learner"] > 0:
        remedy += f" The reference pass, which trl.beta=0 spares, is {spent['reference'] / spent['learner']:.0%} of it."
    name = (PHASES | OVERLAPPING)[slowest].lower()
    return f"The bottleneck is {name}, which holds the run up for {share:.0%} of its time. {remedy}"


def busy_shares(lines: Lines) -> dict[str, float]:
    """Return the share of the steps' time in which each kind of actor was working."""
    total = seconds(lines, "step_time")
    return {label: min(1, seconds(lines, f"time/{name}") / total) for name, label in _ACTORS.items()} if total else {}


def summary(lines: Lines) -> str | None:
    """Return the lines that the terminal shows at the end of a run."""
    steps = [line for line in lines if "time/throughput" in line]  # the line of step 0 has only an evaluation
    total = seconds(steps, "step_time")
    if not total:
        return None
    tokens = sum(line["time/throughput"] * line["step_time"] for line in steps)
    busy = ", ".join(f"{label} {share:.0%}" for label, share in busy_shares(steps).items())
    return (
        f"A step took {total / len(steps):.2f} s, at {tokens / total:,.0f} tokens per second and a mean staleness of "
        f"{seconds(steps, 'staleness') / len(steps):.1f}. Moving weights took "
        f"{seconds(steps, 'time/weights') / len(steps):.2f} s of that.\nBusy: {busy}.\n{verdict(lines)}"
    )
