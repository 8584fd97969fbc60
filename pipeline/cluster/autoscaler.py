"""What the autoscaler could add. Ray does not publish that, so it is read from where the autoscaler reads it."""

import logging
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import ray
import yaml

from actors.errors import summary
from actors.runtime.driver_files import on_node, this_node
from pipeline.cluster.hardware import Node

log = logging.getLogger("grpo")

_MOST_NODES = 2000  # of one type

# `_read` may run in a worker, where a user's pipeline.py could hide this module.
ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])


def autoscaler_config() -> dict[str, Any]:
    """The autoscaler's config, which is empty if the cluster has a fixed size."""
    head = next(node for node in ray.nodes() if node["Alive"] and "node:__internal_head__" in node["Resources"])
    port = ray.get_runtime_context().gcs_address.rpartition(":")[2]
    try:
        if head["NodeID"] == this_node():
            return _read(port)
        return ray.get(ray.remote(_read).options(num_cpus=0, **on_node(head["NodeID"])).remote(port))
    except Exception as error:
        log.warning("Cannot read the autoscaler's config (%s), so only the nodes that are up count.", summary(error))
        return {}


def nodes_to_come(config: dict[str, Any], up: Sequence[Node]) -> list[Node]:
    coming, unmatched = [], [(node.cpus, node.gpus, node.accelerators) for node in up]
    for name, kind in config.get("available_node_types", {}).items():
        node = Node.of(kind.get("resources") or {}, kind.get("labels"), is_up=False)
        limit = min(kind.get("max_workers", _MOST_NODES), config.get("max_workers", _MOST_NODES), _MOST_NODES)
        for _ in range(1 if name == config.get("head_node_type") else limit):
            shape = (node.cpus, node.gpus, node.accelerators)
            if shape in unmatched:
                unmatched.remove(shape)  # this one is up already
            elif name != config.get("head_node_type"):
                coming.append(node)
    return coming


def most_gpus(config: dict[str, Any], nodes: Sequence[Node]) -> int | None:
    """The most GPUs that can be up at once, given the autoscaler's limit on the number of nodes."""
    if not config:
        return None
    head = config["available_node_types"].get(config.get("head_node_type"), {})
    room = config.get("max_workers", len(nodes)) + bool((head.get("resources") or {}).get("GPU"))
    already_up = sum(node.is_up and node.gpus > 0 for node in nodes)
    return sum(sorted((node.gpus for node in nodes), reverse=True)[: max(room, already_up)])


def _read(gcs_port: str) -> dict[str, Any]:
    """Runs on the head node, where the autoscaler's process names its config file."""
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            options = dict(word.partition("=")[::2] for word in process.cmdline() if word.startswith("--"))
            if "--autoscaling-config" in options and options.get("--gcs-address", "").endswith(f":{gcs_port}"):
                file = Path(process.cwd(), os.path.expanduser(options["--autoscaling-config"]))
                return yaml.safe_load(file.read_text())
    # KubeRay turns Ray's own monitor off when it runs the autoscaler in another container.
    if "--no-monitor" in os.environ.get("KUBERAY_GEN_RAY_START_CMD", ""):
        from ray.autoscaler._private.kuberay.autoscaling_config import AutoscalingConfigProducer

        namespace = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace").read_text().strip()
        return AutoscalingConfigProducer(os.environ["RAY_CLUSTER_NAME"], namespace)()
    return {}
