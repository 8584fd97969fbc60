"""Where and how the actors of one role run."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic import Field, field_validator
from ray._private.label_utils import validate_label_selector
from ray.exceptions import RayError, RuntimeEnvSetupError

from actors.config import Section

# By default glibc returns large blocks to the kernel, so every page of the next tensor has to be faulted in again.
_KEEP_FREED_MEMORY = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**34),
    "MALLOC_ARENA_MAX": "1",
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}
# Ray would put the actors of a Tune trial in the trial's placement group, which has no room for them.
OUTSIDE_THE_CALLERS_GROUP: dict[str, Any] = {"scheduling_strategy": "DEFAULT"}


class PlacementConfig(Section):
    """The config keys with which any role chooses its nodes."""

    accelerator_type: str | None = Field(default=None, min_length=1)
    labels: dict[str, str] = Field(default_factory=dict)

    @field_validator("labels")
    @classmethod
    def _validate_labels(cls, labels: dict[str, str]) -> dict[str, str]:
        if problem := validate_label_selector(labels):
            raise ValueError(" ".join(problem.split()).rstrip("."))
        return labels


@dataclass(frozen=True)
class Placement:
    """What each actor reserves from Ray, and how many threads it computes with."""

    count: int
    cpus: float
    gpus: float = 0
    threads: int = 1
    accelerator_type: str | None = None
    labels: dict[str, str] = field(default_factory=dict)
    prefers_labels_for_s: float = 0  # if the user did not choose the labels, they are dropped after this long a wait

    def nodes(self) -> dict[str, Any]:
        """Ray's options for the choice of node."""
        return {"accelerator_type": self.accelerator_type, "label_selector": self.labels or None}

    def __str__(self) -> str:
        needs = [f"{self.gpus:g} GPU"] if self.gpus else []
        needs.append(f"{self.cpus:g} CPU")
        if self.accelerator_type:
            needs.append(f"accelerator_type {self.accelerator_type}")
        needs += [f"{key}={value}" for key, value in self.labels.items()]
        return f"{self.count} x ({', '.join(needs)})"

    def env_vars(self, more: Mapping[str, str] | None = None) -> dict[str, str]:
        """The environment of an actor that holds a model. Variables that the user has set override the defaults."""
        defaults = {
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "TORCH_CPP_LOG_LEVEL": "ERROR",
            "RAY_WARN_BLOCKING_GET_INSIDE_ASYNC": "0",
            **(more or {}),
        }
        if not self.gpus:
            defaults |= _KEEP_FREED_MEMORY
        variables = {name: os.environ.get(name, value) for name, value in defaults.items()}
        if not self.gpus:
            variables["CUDA_VISIBLE_DEVICES"] = ""  # Ray lets an actor that reserves no GPU see them all
        return variables | {"OMP_NUM_THREADS": str(self.threads)}


def cannot_start(error: RayError) -> str | None:
    """Ray's message if the node lacks what is needed to create the actor. Unlike a death, this would recur."""
    is_setup = isinstance(error, RuntimeEnvSetupError) or getattr(error, "actor_init_failed", False)
    return str(error) if is_setup or "failed to import on the worker" in str(error) else None
