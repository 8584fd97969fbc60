"""Dividing CPUs and GPUs among actors."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from actors.errors import InputError
from actors.runtime.placement import Placement, PlacementConfig
from actors.scoring.config import RewardPoolConfig
from pipeline.cluster.engines import ServedJudge, plan_judges
from pipeline.cluster.hardware import Hardware, misfit
from pipeline.config.ray_job import users_variable
from pipeline.config.schema import Config
from pipeline.inputs.judges import JudgeModel

log = logging.getLogger("grpo")

VLLM_MEMORY_ALONE = 0.85

_FOR_REWARDS = {"ray-grpo/role": "rewards"}
_PREFER_FOR_S = 300


@dataclass(frozen=True)
class ResourceAllocator:
    """Reservations are fractions that pack exactly and leave half the cluster free. Threads do the real sharing."""

    hardware: Hardware
    actors: int
    overlap: bool  # two stages compute at once

    def __post_init__(self) -> None:
        if not self.hardware.cpus:
            raise InputError("the cluster has no CPUs for this run. Add a worker node.")

    @property
    def cpus(self) -> float:
        share = fraction(math.ceil(2 * self.actors / self.hardware.cpus))
        if self.hardware.is_own:
            return share
        # So small that labels, a lost node or another job do not leave an actor without room.
        smallest = min(node.cpus for node in self.hardware.nodes if node.cpus)
        return min(share, max(0.001, round(smallest / min(32, 2 * self.actors), 3)))

    def placement(self, section: PlacementConfig, count: int, gpus: float) -> Placement:
        role = Placement(count, self.cpus, gpus, 1, section.accelerator_type, section.labels)
        suited = [node.cpus for node in self.hardware.nodes if node.suits(role) and node.gpus >= gpus]
        cores = int(max(suited, default=1)) // (2 if self.overlap else 1)
        threads = users_variable("OMP_NUM_THREADS")
        return replace(role, threads=(int(threads) if threads.isdecimal() else 0) or max(1, cores // count))

    def reward_workers(self, config: RewardPoolConfig) -> Placement:
        """The workers that always run."""
        role = replace(self.placement(config, config.size, 0), cpus=config.cpus_per_worker or self.cpus)
        return self._preferring(role, _FOR_REWARDS)

    def check(self, roles: Mapping[str, Placement]) -> None:
        nodes = self.hardware.nodes
        if problem := misfit(roles, nodes):
            gpus, cpus = (sum(r.count * getattr(r, kind) for r in roles.values()) for kind in ("gpus", "cpus"))
            raise InputError(
                f"this run does not fit: it needs {problem}. In all it needs {gpus:.3g} GPUs and {cpus:.3g} CPUs, and "
                f"the cluster can have {self.hardware.gpus} and {self.hardware.cpus}. Change those keys, or add nodes."
            )
        if problem := misfit(roles, [node for node in nodes if node.is_up]):
            log.info("Waiting for the autoscaler to add nodes: this run needs %s.", problem)

    def _preferring(self, role: Placement, labels: dict[str, str]) -> Placement:
        """Add the labels, unless the user has chosen nodes, or none or all of the nodes have those labels."""
        preferred = replace(role, labels=labels, prefers_labels_for_s=_PREFER_FOR_S)
        makes_a_difference = not all(node.suits(preferred) for node in self.hardware.nodes)
        is_free = not role.labels and not role.accelerator_type
        return preferred if is_free and makes_a_difference and self.hardware.offers(preferred) else role


def plan_scoring(
    config: Config, judges: Sequence[JudgeModel], hardware: Hardware
) -> tuple[Placement, list[ServedJudge]]:
    """The placement of the reward pool and its judges, for a command that trains nothing."""
    section = config.judge_generators
    count, gpus, memory = len(judges) * (section.count or 1), 0.0, VLLM_MEMORY_ALONE
    if count and hardware.gpus == (section.tensor_parallel or 1) == 1:
        gpus, memory = fraction(count), memory / count
    elif count and (hardware.gpus or (section.tensor_parallel or 1) > 1):
        check_room(hardware, "judge_generators", count, (section.tensor_parallel or 1))
        gpus = section.tensor_parallel or 1
    # Counted as a run's actors are, which leaves room for the pool to grow.
    allocator = ResourceAllocator(hardware, config.reward_pool.size + max(count, 2), overlap=False)
    served = plan_judges(judges, section, hardware, allocator.placement(section, (section.count or 1), gpus), memory)
    workers = allocator.reward_workers(config.reward_pool)
    allocator.check({"reward_pool": workers} | judge_roles(served))
    return workers, served


def judge_roles(served: Sequence[ServedJudge]) -> dict[str, Placement]:
    return {f"judge_generators for {judge.model.name}": judge.placement for judge in served}


def check_room(hardware: Hardware, key: str, count: int, parallel: int) -> None:
    room = sum(node.gpus // parallel for node in hardware.nodes)
    if room < count:
        raise InputError(
            f"{key}.tensor_parallel needs {parallel} GPUs on one node for each generator, and the nodes have "
            f"room for {room} of the {count}. Lower it or {key}.count."
        )


def fraction(parts: int) -> float:
    """One of so many equal parts, as precisely as Ray counts."""
    return math.floor(1e4 / parts) / 1e4
