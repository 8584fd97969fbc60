"""How many trials run at once, and what each reserves."""

import math
from dataclasses import dataclass, replace

from actors.errors import InputError, errors_under
from actors.runtime.placement import Placement
from pipeline.cluster.hardware import Hardware, misfit
from pipeline.cluster.layout import ROOMY
from pipeline.cluster.plan import Plan, make_plan
from pipeline.cluster.resources import fraction
from pipeline.inputs.prepare import PreparedRun
from tune.definition.config import TuneConfig

_CORES_PER_LEARNER = 4  # With fewer cores each, concurrent trials cost memory and gain no speed.


@dataclass(frozen=True)
class SweepPlan:
    """Each running trial has its own learners. Without LoRA it also has its own generators."""

    run: Plan  # the plan of a single trial
    concurrent_trials: int
    learner_sets: int

    @property
    def trials_per_set(self) -> int:
        return math.ceil(self.concurrent_trials / self.learner_sets)

    @property
    def shares_generators(self) -> bool:
        return self.run.engine.lora_rank is not None

    @property
    def gpus(self) -> float:
        """All that the sweep holds while every trial is running."""
        own = ["learners"] if self.shares_generators else ["learners", "generators"]
        counts = {name: self.concurrent_trials if name in own else 1 for name in self.run.roles}
        return sum(counts[name] * role.count * role.gpus for name, role in self.run.roles.items())

    def for_trial(self, prepared: PreparedRun) -> Plan:
        shared = self.run.learner
        staleness = prepared.config.rollout.max_staleness
        learner = replace(
            prepared.learner,
            source=shared.source,
            on_gpu=shared.on_gpu,
            strategy=shared.strategy,
            micro_batch_tokens=shared.micro_batch_tokens,
            generator_dtype=shared.generator_dtype,
        )
        plan = replace(self.run, learner=learner)
        return plan if staleness is None else replace(plan, max_staleness=staleness)

    def check(self, prepared: PreparedRun) -> None:
        """Refuses a trial whose own settings do not work on the actors that were sized for the sweep."""
        sizes = {"count": self.run.learners.count, "strategy": self.run.learner.strategy}
        sizes |= {"micro_batch_tokens": self.run.learner.micro_batch_tokens}
        learners = prepared.config.learners.model_copy(update=sizes)
        config = prepared.config.model_copy(update={"learners": learners})
        with errors_under("a trial gets the learners that were planned for the config outside tune.space"):
            make_plan(replace(prepared, config=config), self.run.hardware, spreads=False)

    def describe(self) -> str:
        shared = "the generators and the reward pool" if self.shares_generators else "the reward pool"
        return f"{self.run.describe()}\n  {'trials':<16}{self.concurrent_trials} at a time, sharing {shared}"


def plan_sweep(widest: PreparedRun, tune: TuneConfig, trials: int, hardware: Hardware) -> SweepPlan:
    """Plans only as many concurrent trials as fit together, so that no trial waits for another's resources."""
    allowed = hardware.limited_to(tune.max_gpus)
    try:
        alone = make_plan(widest, allowed, spreads=False)  # GPUs do more as other trials than as a larger trial
    except InputError as error:
        limit = "" if allowed is hardware else f" That is under tune.max_gpus ({tune.max_gpus})."
        raise InputError(f"one trial does not fit: {error}{limit}") from None
    wanted = min(trials, tune.max_concurrent or trials)
    for concurrent_trials in range(min(wanted, _most_at_once(alone, tune)), 1, -1):
        plan = _divided(alone, concurrent_trials)
        roles = plan.run.roles
        per_trial = ["learners"] if plan.shares_generators else ["learners", "generators"]
        for name in per_trial:
            roles[name] = replace(roles[name], count=roles[name].count * concurrent_trials)
        if not misfit(roles, allowed.nodes) and (not allowed.gpus or plan.run.layout.engines[0].fits(ROOMY.sequences)):
            return plan
    return SweepPlan(alone, 1, 1)


def _most_at_once(alone: Plan, tune: TuneConfig) -> int:
    hardware, learners = alone.hardware, alone.learners
    if not hardware.gpus:
        cores = 1 if tune.max_concurrent else _CORES_PER_LEARNER
        return int(sum(node.cpus // cores for node in hardware.nodes if node.suits(learners))) // learners.count
    if alone.shares_a_gpu:
        return 1
    used = sum(role.count * role.gpus for role in alone.roles.values())
    own = [learners] if alone.engine.lora_rank else [learners, alone.generators]
    return 1 + int((hardware.gpus - used) // sum(role.count * role.gpus for role in own))


def _divided(alone: Plan, trials: int) -> SweepPlan:
    """Divides the cores that one trial would have among the trials that run at once."""
    shares_generators = alone.engine.lora_rank is not None
    nodes = max(1, sum(node.suits(alone.learners) and node.cpus > 0 for node in alone.hardware.nodes))
    per_node = math.ceil(trials / nodes) + (1 if shares_generators else 0)

    def share(role: Placement) -> Placement:
        cpus = max(0.001, role.cpus * fraction(trials) // 0.001 / 1000)
        return replace(role, cpus=cpus, threads=max(1, role.threads // per_node))

    if not shares_generators:
        return SweepPlan(
            replace(alone, learners=share(alone.learners), generators=share(alone.generators)), trials, trials
        )
    # They serve every trial, so they have work most of the time, and hold the adapters of all.
    generators = replace(alone.generators, threads=max(1, alone.generators.threads // 2))
    size = alone.layout.engines[0]
    size = replace(size, adapter_ranks=size.adapter_ranks * trials, batches_at_once=size.batches_at_once * trials)
    engine = replace(alone.engine, config=size.config, live_versions=alone.engine.live_versions * trials)
    layout = replace(alone.layout, generators=size)
    run = replace(alone, layout=layout, learners=share(alone.learners), generators=generators, engine=engine)
    return SweepPlan(run, trials, trials)
