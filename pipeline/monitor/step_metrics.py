"""What the driver is told of a batch that has been trained on."""

from collections.abc import Mapping

from actors.types import Metrics
from pipeline.events import Trained
from pipeline.inputs.schedule import BatchPlan
from pipeline.rollout.batch import DrawnBatch
from pipeline.rollout.spec import RunSpec


def trained(
    spec: RunSpec, turn: BatchPlan, batch: DrawnBatch, steps: list[Metrics], seconds: Mapping[str, float]
) -> Trained:
    """`seconds` are the coordinator's, which add up to the turn. A batch's time is divided among its steps."""
    shared = batch.metrics() | {
        "kl": None,  # there is no reference to measure it against unless beta is above 0
        "epoch": spec.schedule.epoch(turn.end.position),
        "staleness": turn.start.version - min(scored.group.policy.version for scored in batch.groups),
        "step_time": sum(seconds.values()) / len(steps),
    }
    shared |= {f"time/{activity}": spent / len(steps) for activity, spent in {**batch.seconds, **seconds}.items()}
    generating = batch.seconds["generation"]
    shared["time/tokens_per_second"] = batch.tokens / generating if generating else None
    shared |= _busy_and_waiting(batch, spec.plan.generators.count, steps, sum(seconds.values()))
    if spec.stages:
        shared["stage"] = spec.schedule.stage(turn.start.position) + 1
    return Trained(turn, [shared | learned for learned in steps], list(batch.records()))


def _busy_and_waiting(batch: DrawnBatch, generators: int, steps: list[Metrics], turn_s: float) -> Metrics:
    """Above staleness 0 a batch is made during earlier turns, so only sums over several steps add up."""
    busy = {
        "generator": batch.generator_seconds / generators,
        "scoring": batch.seconds["scoring"],
        "learner": sum(step.get("time/learner") or 0 for step in steps),
    }
    times: Metrics = {f"time/{stage}_waiting": max(0, turn_s - spent) / len(steps) for stage, spent in busy.items()}
    return times | {"time/generator": busy["generator"] / len(steps), "time/throughput": batch.tokens / turn_s}
