"""The metrics and records that the driver is given for each trained batch and each evaluation."""

from collections.abc import Mapping

from actors.types import Metrics
from pipeline.events import Evaluated, Trained
from pipeline.inputs.schedule import BatchPlan
from pipeline.rollout.batch import ScoredBatch, TrainingBatch
from pipeline.rollout.spec import RunSpec


def trained(
    spec: RunSpec, plan: BatchPlan, batch: TrainingBatch, steps: list[Metrics], seconds: Mapping[str, float]
) -> Trained:
    """`seconds` is how the coordinator spent the batch's time, which is divided equally among its steps."""
    total_s, generating_s = sum(seconds.values()), batch.seconds["generation"]
    oldest = min(completion.first_version for scored in batch.groups for completion in scored.group.completions)
    shared = batch.metrics() | {
        "kl": None,  # the learners report it only if beta is above 0
        "epoch": spec.schedule.epoch(plan.end.position),
        "staleness": plan.start.version - oldest,
        "step_time": total_s / len(steps),
        "time/tokens_per_second": batch.tokens / generating_s if generating_s else None,
    }
    shared |= {f"time/{activity}": spent / len(steps) for activity, spent in {**batch.seconds, **seconds}.items()}
    shared |= busy_and_waiting(batch, spec.plan.generators.count, steps, total_s)
    if spec.prepared.stages:
        shared["stage"] = spec.schedule.stage(plan.start.position) + 1
    completions = [completion for scored in batch.groups for completion in scored.group.completions]
    tokens = sum(len(completion.prompt.ids) + completion.loss_tokens for completion in completions)
    return Trained(plan, [shared | step for step in steps], list(batch.records()), tokens)


def evaluated(spec: RunSpec, step: int, batch: ScoredBatch, seconds: Mapping[str, float]) -> Evaluated:
    held_out = spec.prepared.held_out
    metrics = batch.metrics()
    # A sample's figures must not be compared with those of other prompts, so its size changes the id.
    sample_size = len(batch.groups) if len(batch.groups) < len(held_out) else 0
    if sample_size:
        metrics["sample_size"] = sample_size
    for prefix, prompts in {"": held_out, **{f"{name}/": each for name, each in held_out.sets.items()}}.items():
        metrics[f"{prefix}prompts_id"] = int(prompts.digest()[:12], 16) + sample_size  # Every metric is a number.
        if prompts.is_trained_on:
            metrics[f"{prefix}on_training_prompts"] = 1
    metrics |= {"time/evaluation": seconds["evaluation"], "time/waiting_for_evaluation": seconds["waiting"]}
    return Evaluated(step, metrics, list(batch.records()))


def busy_and_waiting(batch: TrainingBatch, generators: int, steps: list[Metrics], total_s: float) -> Metrics:
    """Above staleness 0 a batch is sampled during earlier steps, so these add up only over several steps."""
    busy = {
        "generator": batch.generator_seconds / generators,
        "scoring": batch.seconds["scoring"],
        "learner": sum(step.get("time/learner") or 0 for step in steps),
    }
    times: Metrics = {f"time/{role}_waiting": max(0, total_s - spent) / len(steps) for role, spent in busy.items()}
    return times | {"time/generator": busy["generator"] / len(steps), "time/throughput": batch.tokens / total_s}
