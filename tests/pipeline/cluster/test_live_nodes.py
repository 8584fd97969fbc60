"""Finding out what the nodes that are up have."""

import os
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import ray
from ray._private.thirdparty import pynvml

from pipeline.cluster.connect import private_ray, survey
from pipeline.sizing.gpus import Gpu
from tests.clusters import wait_until

CARDS = [(85e9, 9), (16e9, 7), (48e9, 8)]  # their bytes and compute capabilities


@pytest.fixture(scope="module")
def three_gpus(no_ray):
    with patch.dict(os.environ, CUDA_VISIBLE_DEVICES="0,1,2"), private_ray(gpus=3):
        yield


def test_gpus_that_another_actor_holds_are_not_free(three_gpus):
    assert survey().free().gpus == 3
    holder = ray.remote(num_cpus=0, num_gpus=0.5)(type("Holder", (), {})).remote()
    wait_until(lambda: survey().free().gpus == 2)
    assert survey().gpus == 3
    ray.kill(holder)


def test_a_node_counts_as_the_weakest_of_the_gpus_that_ray_may_use(three_gpus, monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", lambda: len(CARDS))
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", CARDS.__getitem__)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", lambda card: SimpleNamespace(total=card[0]))
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCudaComputeCapability", lambda card: (card[1], 0))
    for visible, expected in (("", Gpu(16e9, has_bfloat16=False)), ("0,2", Gpu(48e9))):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        assert survey().nodes[0].gpu == expected
