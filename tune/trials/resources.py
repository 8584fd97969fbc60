"""How many trials run at once, and what each reserves."""

import logging
from dataclasses import dataclass, replace

from actors.errors import InputError
from pipeline.cluster.hardware import Hardware, misfit
from pipeline.cluster.plan import Plan, make_plan
from pipeline.cluster.resources import fraction
from pipeline.inputs.prepare import PreparedRun
from tune.definition.config import TuneConfig

log = logging.getLogger("grpo")

_CORES_A_LEARNER = 4  # with fewer, trials side by side cost memory and gain nothing


@dataclass(frozen=True)
class SweepPlan:
    """A seat is what one running trial needs to itself: learners, and without LoRA generators too."""

    run: Plan  # as each trial sees it
    concurrent_trials: int

    @property
    def shares_generators(self) -> bool:
        return self.run.engine.lora_rank is not None

    def for_trial(self, prepared: PreparedRun) -> Plan:
        like, staleness = self.run.learner, prepared.config.rollout.max_staleness
        learner = replace(
            prepared.learner, source=like.source, on_gpu=like.on_gpu, micro_batch_tokens=like.micro_batch_tokens
        )
        return replace(
            self.run, learner=learner, max_staleness=self.run.max_staleness if staleness is None else staleness
        )

    def describe(self) -> str:
        shared = "the generators and the reward pool" if self.shares_generators else "the reward pool"
        return f"{self.run.describe()}\n  {'trials':<16}{self.concurrent_trials} at a time, sharing {shared}"


def within(tune: TuneConfig, hardware: Hardware) -> Hardware:
    if tune.max_gpus is None or tune.max_gpus >= hardware.gpus:
        return hardware
    return replace(hardware, most_gpus=tune.max_gpus)


def plan_sweep(widest: PreparedRun, tune: TuneConfig, trials: int, hardware: Hardware) -> SweepPlan:
    """All the concurrent_trials fit at once beside what they share, so no trial can wait for another's resources."""
    allowed = within(tune, hardware)
    try:
        alone = make_plan(widest, allowed)
    except InputError as error:
        limit = "" if allowed is hardware else f" That is under tune.max_gpus ({tune.max_gpus})."
        raise InputError(f"one trial does not fit: {error}{limit}") from None
    wanted = min(trials, tune.max_concurrent or trials)
    for concurrent_trials in range(min(wanted, _room(alone, tune)), 1, -1):
        plan = _divided(alone, concurrent_trials)
        roles = plan.run.roles
        for name in ("learners", *(() if plan.shares_generators else ("generators",))):
            roles[name] = replace(roles[name], count=roles[name].count * concurrent_trials)
        if not misfit(roles, allowed.possible):
            return plan
    return SweepPlan(alone, 1)


def _room(alone: Plan, tune: TuneConfig) -> int:
    hardware, learners = alone.hardware, alone.learners
    if not hardware.gpus:
        cores = 1 if tune.max_concurrent else _CORES_A_LEARNER
        return int(sum(node.cpus // cores for node in hardware.possible if node.suits(learners))) // learners.count
    if alone.shares_a_gpu:
        return 1
    used = sum(role.count * role.gpus for role in alone.roles.values())
    own = [learners] if alone.engine.lora_rank else [learners, alone.generators]
    return 1 + int((hardware.gpus - used) // sum(role.count * role.gpus for role in own))


def _divided(alone: Plan, concurrent_trials: int) -> SweepPlan:
    """Divides the cores that one trial would have among the trials that run at once."""
    hardware, shares = alone.hardware, alone.engine.lora_rank is not None
    nodes = max(1, sum(node.suits(alone.learners) and node.cpus > 0 for node in hardware.possible))
    crowd = -(-concurrent_trials // nodes) + shares
    learners, generators = (
        replace(
            role,
            cpus=max(0.001, role.cpus * fraction(concurrent_trials) // 0.001 / 1000),
            threads=max(1, role.threads // crowd),
        )
        for role in (alone.learners, alone.generators)
    )
    if shares:  # they serve every trial, and have work most of the time
        generators = replace(alone.generators, threads=max(1, alone.generators.threads // 2))
    engine = replace(alone.engine, live_versions=alone.engine.live_versions * (concurrent_trials if shares else 1))
    return SweepPlan(replace(alone, learners=learners, generators=generators, engine=engine), concurrent_trials)
