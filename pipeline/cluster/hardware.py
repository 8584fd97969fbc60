"""The nodes that a cluster has or can get, and whether a run fits on them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from actors.runtime.placement import Placement
from pipeline.sizing.gpus import ASSUMED_GPU, Gpu

_ACCELERATOR = "accelerator_type:"


@dataclass(frozen=True)
class Node:
    cpus: float
    gpus: int
    accelerators: frozenset[str] = frozenset()
    labels: Mapping[str, str] = field(default_factory=dict)
    is_up: bool = True  # if not, the autoscaler can start it
    gpus_in_use: int = 0  # by other jobs
    measured: Gpu | None = None  # as the node's driver reports it

    @classmethod
    def of(cls, resources: Mapping[str, float], labels: Mapping[str, str] | None, is_up: bool) -> "Node":
        accelerators = frozenset(name.removeprefix(_ACCELERATOR) for name in resources if name.startswith(_ACCELERATOR))
        return cls(resources.get("CPU", 0), int(resources.get("GPU", 0)), accelerators, labels or {}, is_up)

    @property
    def gpu(self) -> Gpu | None:
        return self.measured or Gpu.named([*self.accelerators, self.labels.get("ray.io/accelerator-type", "")])

    def suits(self, role: Placement) -> bool:
        has_accelerator = role.accelerator_type is None or role.accelerator_type in self.accelerators
        return has_accelerator and all(_selects(wanted, self.labels.get(key)) for key, wanted in role.labels.items())


@dataclass(frozen=True)
class Hardware:
    nodes: tuple[Node, ...]  # including those that the autoscaler can add
    has_vllm: bool
    is_own: bool = True  # one node, which this process started
    most_gpus: int | None = None  # under `max_gpus` and the autoscaler's limit on all nodes, if there is either
    is_in_worker: bool = False  # this process is a Ray task or actor, such as a trial of the user's own Ray Tune

    @property
    def cpus(self) -> int:
        return sum(int(node.cpus) for node in self.nodes)

    @property
    def gpus(self) -> int:
        return sum(node.gpus for node in self.nodes) if self.most_gpus is None else self.most_gpus

    @property
    def has_contested_gpus(self) -> bool:
        """Whether other jobs may be waiting for the same GPUs."""
        return not self.is_own and self.gpus > 0

    def limited_to(self, gpus: int | None) -> "Hardware":
        return self if gpus is None or gpus >= self.gpus else replace(self, most_gpus=gpus)

    def free(self) -> "Hardware":
        """What a run can have without waiting."""
        nodes = tuple(replace(node, gpus=node.gpus - node.gpus_in_use) for node in self.nodes if node.is_up)
        return replace(self, nodes=nodes, most_gpus=None).limited_to(self.gpus)

    def gpu_of(self, role: Placement) -> Gpu:
        return Gpu.weakest(node.gpu or ASSUMED_GPU for node in self.nodes if node.gpus and node.suits(role))

    def offers(self, role: Placement) -> bool:
        return any(node.suits(role) and node.cpus >= role.cpus for node in self.nodes)


def misfit(roles: Mapping[str, Placement], nodes: Sequence[Node]) -> str | None:
    """Describe what does not fit, if anything. The most demanding roles are placed first, on the tightest nodes."""
    free = [[node.gpus + 1e-6, node.cpus + 1e-6] for node in nodes]  # with slack for rounded fractions
    suited = {name: [index for index, node in enumerate(nodes) if node.suits(role)] for name, role in roles.items()}
    for name, role in sorted(roles.items(), key=lambda item: (-item[1].gpus, len(suited[item[0]]), -item[1].cpus)):
        left = role.count
        for room in sorted(free[index] for index in suited[name]):
            taken = int(
                min(left, room[0] // role.gpus if role.gpus else left, room[1] // role.cpus if role.cpus else left)
            )
            room[0] -= taken * role.gpus
            room[1] -= taken * role.cpus
            left -= taken
        if left:
            return f"{name} {role}, and beside the rest there is room for {role.count - left}"
    return None


def _selects(selector: str, value: str | None) -> bool:
    """Ray's syntax: `value` or `in(a,b)`, and either after `!`."""
    wanted = selector.removeprefix("!")
    listed = re.fullmatch(r"in\((.*)\)", wanted)
    values = [word.strip() for word in listed[1].split(",")] if listed else [wanted]
    return (value in values) != selector.startswith("!")
