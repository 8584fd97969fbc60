"""Where and how the actors of one role run."""

import os
from dataclasses import dataclass

# glibc hands large blocks back to the kernel, and then faults in every page of the next tensor again.
_KEEP_FREED_MEMORY = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**34),
    "MALLOC_ARENA_MAX": "1",
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}


@dataclass(frozen=True)
class Placement:
    """What each actor reserves from Ray, and how many threads it computes with."""

    count: int
    cpus: float
    gpus: float = 0
    threads: int = 1

    def env_vars(self) -> dict[str, str]:
        """For an actor that holds a model. A variable that the user or the job has set keeps its value."""
        defaults = {"HF_HUB_DISABLE_TELEMETRY": "1", "TORCH_CPP_LOG_LEVEL": "ERROR"}
        if not self.gpus:
            defaults |= _KEEP_FREED_MEMORY
        variables = {name: os.environ.get(name, value) for name, value in defaults.items()}
        return variables | {"OMP_NUM_THREADS": str(self.threads)}
