"""Dividing CPUs among actors."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from actors.errors import InputError
from actors.runtime.placement import Placement, PlacementConfig
from actors.scoring.config import WorkerPoolConfig
from pipeline.cluster.hardware import Hardware, misfit
from pipeline.config.ray_job import users_variable

log = logging.getLogger("grpo")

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
        if self.hardware.is_in_worker:  # Its own reservation covers the run, and other trials may hold all the rest.
            return 0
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

    def workers(self, config: WorkerPoolConfig) -> Placement:
        """The workers of a pool that always run."""
        return replace(self.placement(config, config.size, 0), cpus=config.cpus_per_worker or self.cpus)

    def reward_workers(self, config: WorkerPoolConfig) -> Placement:
        """These hold nothing that could be lost, so they go to the nodes that are meant for them, often spot nodes."""
        return self._preferring(self.workers(config), _FOR_REWARDS)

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


def fraction(parts: int) -> float:
    """One of so many equal parts, as precisely as Ray counts."""
    return math.floor(1e4 / parts) / 1e4
