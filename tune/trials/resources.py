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
from pipeline.sizing.gpus import CONTEXT_BYTES, GB
from tune.definition.config import TuneConfig

_CORES_PER_LEARNER = 4  # With fewer cores each, concurrent trials cost memory and gain no speed.
# Unless tune.max_concurrent asks for more, these limit the trials on one learner, and the host memory of those waiting.
_TRIALS_PER_LEARNER, _WAITING_BYTES = 8, 8 * GB
_BYTES_PER_WEIGHT = 12  # of an adapter, with AdamW's state


@dataclass(frozen=True)
class SweepPlan:
    """With LoRA, trials share the generators and may take turns on a set of learners. Without, each has its own."""

    run: Plan  # the plan of a single trial
    concurrent_trials: int
    learner_sets: int

    @property
    def trials_per_set(self) -> list[int]:
        """How many trials each set of learners takes, with the most first."""
        each, left = divmod(self.concurrent_trials, self.learner_sets)
        return [each + (number < left) for number in range(self.learner_sets)]

    @property
    def shares_generators(self) -> bool:
        return self.run.engine.lora_rank is not None

    @property
    def roles(self) -> dict[str, Placement]:
        """The placements of the whole sweep."""
        roles = self.run.roles
        for name in ["learners"] if self.shares_generators else ["learners", "generators"]:
            roles[name] = replace(roles[name], count=roles[name].count * self.learner_sets)
        return roles

    @property
    def gpus(self) -> float:
        """All that the sweep holds while every trial is running."""
        return sum(role.count * role.gpus for role in self.roles.values())

    def for_trial(self, prepared: PreparedRun) -> Plan:
        shared = self.run.learner
        staleness = prepared.config.max_staleness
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
        if self.trials_per_set[0] > 1:
            shared += f", and up to {self.trials_per_set[0]} taking turns on each learner"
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
    divided = (_divided(alone, sets) for sets in range(min(wanted, _most_learner_sets(alone, tune)), 1, -1))
    apart = next(filter(_fits, divided), SweepPlan(alone, 1, 1))
    most = min(wanted, _most_trials(apart, tune))
    in_turns = (_with_trials(apart, trials) for trials in range(most, apart.learner_sets, -1))
    return next((plan for plan in in_turns if _fits(plan) and _has_room_for_turns(plan)), apart)


def _most_learner_sets(alone: Plan, tune: TuneConfig) -> int:
    hardware, learners = alone.hardware, alone.learners
    if not hardware.gpus:
        cores = 1 if tune.max_concurrent else _CORES_PER_LEARNER
        return int(sum(node.cpus // cores for node in hardware.nodes if node.suits(learners))) // learners.count
    if alone.shares_a_gpu:
        return 1
    used = sum(role.count * role.gpus for role in alone.roles.values())
    own = [learners] if alone.engine.lora_rank else [learners, alone.generators]
    return 1 + int((hardware.gpus - used) // sum(role.count * role.gpus for role in own))


def _most_trials(apart: SweepPlan, tune: TuneConfig) -> int:
    """By default, trials take turns only where that is faster and costs nothing else.

    It is faster with vLLM on a GPU, which samples for several adapters in little more time than for one. Several ranks
    cannot go on after one trial's fault, and Optuna chooses worse with fewer results.
    """
    run = apart.run
    if not apart.shares_generators:
        return apart.learner_sets
    if tune.max_concurrent:
        return tune.max_concurrent
    if not (run.hardware.gpus and run.engine.config.engine == "vllm") or run.learners.count > 1:
        return apart.learner_sets
    waiting = int(_WAITING_BYTES // (_BYTES_PER_WEIGHT * run.layout.engines[0].shape.in_adapter))
    return apart.learner_sets * (1 if tune.search == "optuna" else min(_TRIALS_PER_LEARNER, 1 + waiting))


def _fits(plan: SweepPlan) -> bool:
    hardware = plan.run.hardware
    has_memory = not hardware.gpus or plan.run.layout.engines[0].fits(ROOMY.sequences)
    return has_memory and not misfit(plan.roles, hardware.nodes)


def _has_room_for_turns(plan: SweepPlan) -> bool:
    """vLLM must have a place for every trial's completions. A waiting trial leaves only DDP's buckets on a GPU."""
    run, generators, learners = plan.run, plan.run.layout.engines[0], plan.run.layout.learners
    if not run.hardware.gpus or not learners:
        return True
    completions = generators.batches_at_once * generators.batch.completions
    if generators.is_vllm and completions > generators.count * run.engine.config.vllm_args["max_num_seqs"]:
        return False
    if learners.count == 1 or learners.strategy == "fsdp":
        return True
    buckets = (plan.trials_per_set[0] - 1) * 4 * generators.shape.in_adapter
    free = ROOMY.memory * run.hardware.gpu_of(run.learners).memory - CONTEXT_BYTES
    return sum(learners.memory.values()) + buckets <= free


def _divided(alone: Plan, sets: int) -> SweepPlan:
    """Divides the cores that one trial would have among so many sets of learners, with a trial on each."""
    shares_generators = alone.engine.lora_rank is not None
    nodes = max(1, sum(node.suits(alone.learners) and node.cpus > 0 for node in alone.hardware.nodes))
    per_node = math.ceil(sets / nodes) + (1 if shares_generators else 0)

    def share(role: Placement) -> Placement:
        cpus = max(0.001, role.cpus * fraction(sets) // 0.001 / 1000)
        return replace(role, cpus=cpus, threads=max(1, role.threads // per_node))

    if not shares_generators:
        return SweepPlan(replace(alone, learners=share(alone.learners), generators=share(alone.generators)), sets, sets)
    # They serve every trial, so they have work most of the time.
    generators = replace(alone.generators, threads=max(1, alone.generators.threads // 2))
    return _with_trials(SweepPlan(replace(alone, learners=share(alone.learners), generators=generators), 1, sets), sets)


def _with_trials(plan: SweepPlan, trials: int) -> SweepPlan:
    """Sizes the shared generators for the adapters and the batches of so many trials."""
    run, size = plan.run, plan.run.layout.engines[0]

    def scaled(amount: int) -> int:
        return amount // plan.concurrent_trials * trials

    size = replace(size, adapter_ranks=scaled(size.adapter_ranks), batches_at_once=scaled(size.batches_at_once))
    engine = replace(run.engine, config=size.config, live_versions=scaled(run.engine.live_versions))
    run = replace(run, layout=replace(run.layout, generators=size), engine=engine)
    return replace(plan, run=run, concurrent_trials=trials)
