"""What the plan knows about a GPU."""

from collections.abc import Iterable
from dataclasses import dataclass

GB = 1e9
CONTEXT_BYTES = 0.6 * GB  # that CUDA takes in each process

# Times are only compared with each other, so an H100's speeds stand for those of any GPU.
FLOPS = 400e12
MEMORY_BYTES_PER_S = 2.7e12
LINK_BYTES_PER_S = 100e9  # between GPUs, which may be on different nodes

# By Ray's names. Where one name covers several cards, this is the smallest.
_MEMORY_GB = {
    **{"K80": 12, "P4": 8, "P100": 16, "V100": 16, "T4": 16, "L4": 24, "A10": 24, "A10G": 24, "A40": 48, "L40": 48},
    **{"L40S": 48, "A100": 40, "A100-40G": 40, "A100-80G": 80, "H100": 80, "H20": 96, "H200": 141, "RTX-PRO-6000": 96},
    **{"B200": 180, "GB200": 180, "B300": 270, "GB300": 270, "AMD-Instinct-MI300X-OAM": 192},
}
_WITHOUT_BFLOAT16 = {"K80", "P4", "P100", "V100", "T4"}


@dataclass(frozen=True)
class Gpu:
    memory: float  # in bytes
    has_bfloat16: bool = True

    @classmethod
    def named(cls, accelerators: Iterable[str]) -> "Gpu | None":
        known = [cls(_MEMORY_GB[a] * GB, a not in _WITHOUT_BFLOAT16) for a in accelerators if a in _MEMORY_GB]
        return max(known, key=lambda gpu: gpu.memory, default=None)  # A100-80G says more than A100 beside it

    @classmethod
    def weakest(cls, gpus: Iterable["Gpu"]) -> "Gpu":
        """What an actor can count on if it may be placed on any of these."""
        gpus = list(gpus) or [ASSUMED_GPU]
        return cls(min(gpu.memory for gpu in gpus), all(gpu.has_bfloat16 for gpu in gpus))


ASSUMED_GPU = Gpu(80 * GB)  # on a node that says nothing about its GPUs


def in_gb(size: float) -> str:
    return f"{size / GB:.1f} GB" if size >= GB else f"{size / GB:.2f} GB"


def itemised(parts: dict[str, float]) -> str:
    return " + ".join(f"{name} {in_gb(size)}" for name, size in parts.items() if size)
