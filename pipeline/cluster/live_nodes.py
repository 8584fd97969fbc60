"""The nodes that are up, with the GPUs that each has and how many of them are taken."""

import math
import os
import sys
from contextlib import suppress
from dataclasses import replace

import ray
from ray._private.state import available_resources_per_node

from actors.runtime.driver_files import on_node, this_node
from pipeline.cluster.hardware import Node
from pipeline.sizing.gpus import Gpu

_ANSWER_S = 900  # A node installs the job's runtime env before it answers.
_FIRST_WITH_BFLOAT16 = 8  # a compute capability

# `_read_gpus` runs in a worker, where a user's pipeline.py could hide this module.
ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])


def live_nodes() -> list[Node]:
    alive = {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}
    nodes = {key: Node.of(node["Resources"], node["Labels"], is_up=True) for key, node in alive.items()}
    measured = _measure([key for key, node in nodes.items() if node.gpus])
    free = available_resources_per_node()
    for key, node in nodes.items():
        in_use = math.ceil(node.gpus - free[key].get("GPU", 0) - 1e-6) if key in free else 0
        nodes[key] = replace(node, gpus_in_use=in_use, measured=measured.get(key))
    return list(nodes.values())


def _measure(keys: list[str]) -> dict[str, Gpu]:
    """The weakest GPU of each node that answers. Ray's name for a card does not always tell its memory."""
    ask = ray.remote(num_cpus=0, max_retries=0)(_read_gpus)
    asked = {key: ask.options(**on_node(key)).remote() for key in keys if key != this_node()}
    answers = {key: _read_gpus() for key in keys if key not in asked}
    if asked:
        ray.wait(list(asked.values()), num_returns=len(asked), timeout=_ANSWER_S)
    for key, answer in asked.items():
        with suppress(ray.exceptions.RayError):
            answers[key] = ray.get(answer, timeout=0)
    return {key: Gpu.weakest(Gpu(*each) for each in gpus) for key, gpus in answers.items() if gpus}


def _read_gpus() -> list[tuple[int, bool]]:
    """The bytes of each NVIDIA GPU that Ray may use here, and whether it has bfloat16."""
    from ray._private.thirdparty import pynvml

    visible = [name for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name]
    try:
        pynvml.nvmlInit()
        devices = [
            pynvml.nvmlDeviceGetHandleByIndex(int(name)) if name.isdecimal() else pynvml.nvmlDeviceGetHandleByUUID(name)
            for name in visible or map(str, range(pynvml.nvmlDeviceGetCount()))
        ]
        return [
            (
                pynvml.nvmlDeviceGetMemoryInfo(device).total,
                pynvml.nvmlDeviceGetCudaComputeCapability(device)[0] >= _FIRST_WITH_BFLOAT16,
            )
            for device in devices
        ]
    except pynvml.NVMLError:
        return []
