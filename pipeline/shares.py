"""Dividing CPUs and GPUs among actors."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass

from actors.errors import InputError
from actors.placement import Placement
from actors.scoring.config import RewardPoolConfig
from pipeline.cluster import Hardware
from pipeline.config import Config
from pipeline.served_judges import JudgeModel, ServedJudge, plan_judges

VLLM_MEMORY_ALONE = 0.85


@dataclass(frozen=True)
class Shares:
    """Reservations are fractions that pack exactly and leave half the cluster free. Threads do the real sharing."""

    hardware: Hardware
    actors: int
    overlap: bool  # two stages compute at once

    def __post_init__(self) -> None:
        if not self.hardware.cpus:
            raise InputError("the cluster has no CPUs for this run. Add a worker node.")

    @property
    def cpus(self) -> float:
        return fraction(math.ceil(2 * self.actors / self.hardware.cpus))

    def placement(self, count: int, gpus: float) -> Placement:
        threads = os.environ.get("OMP_NUM_THREADS", "")
        cores = self.hardware.most_cpus_on_a_node // (2 if self.overlap else 1)
        return Placement(count, self.cpus, gpus, (int(threads) if threads.isdecimal() else 0) or max(1, cores // count))

    def reward_workers(self, config: RewardPoolConfig, others: int) -> Placement:
        """The workers that always run. They must leave room for `others` actors."""
        cpus = config.cpus_per_worker or self.cpus
        room = sum(math.floor(node_cpus / cpus + 1e-9) for node_cpus, _ in self.hardware.nodes)
        if room < config.size or config.size * cpus + others * self.cpus >= self.hardware.cpus:
            raise InputError(
                f"reward_pool.min_workers {config.size} x reward_pool.cpus_per_worker {cpus:g} does not fit beside the "
                f"other actors on {self.hardware.cpus} CPUs. Lower one of those keys."
            )
        return Placement(config.size, cpus)


def plan_scoring(
    config: Config, judges: Sequence[JudgeModel], hardware: Hardware
) -> tuple[Placement, list[ServedJudge]]:
    """For the reward pool and its judges alone."""
    section = config.judge_generators
    count, gpus, memory = len(judges) * section.count, 0.0, VLLM_MEMORY_ALONE
    if count and hardware.gpus == section.tensor_parallel == 1:
        gpus, memory = fraction(count), memory / count
    elif count and (hardware.gpus or section.tensor_parallel > 1):
        check_room(hardware, "judge_generators", count, section.tensor_parallel)
        gpus = section.tensor_parallel
    # Counted as a run's actors are, which leaves room for the pool to grow.
    shares = Shares(hardware, config.reward_pool.size + max(count, 2), overlap=False)
    served = plan_judges(judges, section, hardware, shares.placement(section.count, gpus), memory)
    return shares.reward_workers(config.reward_pool, others=count), served


def check_room(hardware: Hardware, key: str, count: int, parallel: int) -> None:
    if (room := sum(gpus // parallel for _, gpus in hardware.nodes)) < count:
        raise InputError(
            f"{key}.tensor_parallel needs {parallel} GPUs on one node for each generator, and the nodes have "
            f"room for {room} of the {count}. Lower it or {key}.count."
        )


def fraction(parts: int) -> float:
    """One of so many equal parts, as precisely as Ray counts."""
    return math.floor(1e4 / parts) / 1e4
