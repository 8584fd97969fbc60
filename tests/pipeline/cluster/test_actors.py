import asyncio
from contextlib import closing
from types import SimpleNamespace

import pytest

from actors.errors import LostError
from actors.runtime.placement import Placement
from pipeline.cluster.actors import Actors
from pipeline.cluster.hardware import Hardware, Node


def test_on_a_shared_gpu_the_learners_do_not_wait_for_ever_for_a_generator_that_ray_never_starts(monkeypatch):
    never = asyncio.Event().wait
    pool = SimpleNamespace(placed=never, started=never, ready=list, close=lambda: None)
    monkeypatch.setattr("pipeline.cluster.actors.GeneratorPool", lambda *_: pool)

    async def scenario():
        with closing(Actors(Hardware((Node(2, 1),), has_vllm=True), None, start_timeout_s=0.01)) as actors:
            generators = actors.start_generators(None, Placement(1, 1))
            await asyncio.wait_for(actors.start_learners(SimpleNamespace(shares_a_gpu=True), generators), 60)

    with pytest.raises(LostError, match="start_timeout_s"):
        asyncio.run(scenario())
