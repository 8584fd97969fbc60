"""Waiting for resources, on a real Ray with two pretend GPUs that the actors take to be a shared cluster."""

import asyncio
import os
from contextlib import closing
from types import SimpleNamespace

import pytest
import ray

from actors.errors import RunError
from actors.generation.config import EngineSpec, GeneratorsConfig
from actors.generation.handle import GeneratorHandle
from actors.learning.commands import Assign
from actors.learning.learners import Learners
from actors.runtime.driver_files import DriverFiles
from actors.runtime.placement import Placement
from actors.scoring.config import RewardPoolConfig
from actors.scoring.loading import CodeSnapshot
from pipeline.cluster.actors import Actors
from pipeline.cluster.connect import private_ray
from pipeline.cluster.gathering import Gathering
from pipeline.cluster.hardware import Hardware, Node
from pipeline.cluster.resources import ResourceAllocator
from pipeline.cluster.shipping import RewardPoolSpec
from tests.pools import configs, scores, until

pytestmark = pytest.mark.slow

REWARD_NODE = Node(8, 0, labels={"ray-grpo/role": "rewards"}, is_up=False)
SHARED = Hardware((Node(2, 2), REWARD_NODE), has_vllm=False, is_own=False)


@pytest.fixture(scope="module", autouse=True)
def two_gpus(no_ray):
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)  # it would cap the pretend GPUs
        with private_ray(gpus=2):
            yield


def holder(gpus):
    """An actor that only holds GPUs."""
    return ray.remote(num_cpus=0, num_gpus=gpus)(type("Holder", (), {})).remote()


async def gather(gathering, role, gpus):
    actor = holder(gpus)
    await gathering.wait(role, Placement(1, 0.001, gpus), actor.__ray_ready__.remote(), lambda: False, quiet_s=60)
    return actor


def test_a_run_gives_up_on_nodes_that_never_come_and_withdraws_its_request():
    def requests():
        return [group for group in ray.util.placement_group_table().values() if group["state"] != "REMOVED"]

    async def scenario():
        options = SimpleNamespace(options=SimpleNamespace(ddp_timeout=60))
        plan = SimpleNamespace(shares_a_gpu=False, learners=Placement(3, 0.1, 1), learner=options)
        gathering = Gathering(600)
        with closing(Actors(SHARED, gathering)) as actors:
            await actors.start_learners(plan, None)
            await until(requests)
            gathering.timeout_s = 1
            with pytest.raises(RunError, match=r"provide learners 3 x \(1 GPU.*resources_timeout_s.*room for 2.*quota"):
                await actors.placed()
        await until(lambda: not requests(), limit_s=30)

    asyncio.run(scenario())


def test_a_run_waits_behind_another_job_only_while_it_holds_no_gpu():
    async def scenario():
        other_job = [holder(1), holder(1)]
        await asyncio.gather(*(actor.__ray_ready__.remote() for actor in other_job))
        gathering = Gathering(1)
        queued = asyncio.create_task(gather(gathering, "generators", 1))
        assert not (await asyncio.wait([queued], timeout=5))[0]
        gathering.timeout_s = 600
        ray.kill(other_job[0])
        generator = await queued
        gathering.timeout_s = 1
        with pytest.raises(RunError, match=r"provide learners 1 x .* other jobs hold them"):
            await gather(gathering, "learners", 1)
        for actor in (generator, *other_job):
            ray.kill(actor)

    asyncio.run(scenario())


@pytest.mark.parametrize("labels", [{}, REWARD_NODE.labels], ids=["preferred", "the user's"])
def test_reward_workers_drop_only_the_labels_that_the_user_did_not_choose(labels, tmp_path, caplog):
    (tmp_path / "mine.py").write_text("async def ones(completions): return [1.0] * len(completions)")
    rewards = configs([{"fn": "length", "args": {"max_tokens": 9}}, {"fn": f"{tmp_path}/mine.py:ones"}])
    config = RewardPoolConfig(min_workers=1, labels=labels)
    workers = ResourceAllocator(SHARED, 4, overlap=False).reward_workers(config)
    assert workers.labels == REWARD_NODE.labels

    async def scenario():
        with closing(Actors(SHARED, Gathering(4))) as actors:
            pool = await actors.start_reward_pool(
                RewardPoolSpec(rewards, config, [], DriverFiles(), CodeSnapshot()), workers, []
            )
            await actors.started()
            return await scores(pool, ["a"])

    if labels:
        with pytest.raises(RunError, match=r"provide reward workers .*ray-grpo/role=rewards"):
            asyncio.run(scenario())
    else:
        assert asyncio.run(scenario())[0][1] == [1.0]
    assert caplog.text.count("so they now run on any node") == (not labels)


def test_gpu_actors_on_a_node_without_a_compiler_fail_before_they_load_a_model(tmp_path, monkeypatch):
    (tmp_path / "triton.py").touch()
    variables = {"CC": "no-such-compiler", "PYTHONPATH": os.pathsep.join([str(tmp_path), os.getcwd()])}
    env_vars = Placement.env_vars
    monkeypatch.setattr(Placement, "env_vars", lambda *arguments: env_vars(*arguments) | variables)
    on_a_gpu, message = Placement(1, 0.1, 1), r"cannot compile Triton's kernels.*'no-such-compiler'.*apt-get install"

    async def scenario():
        with closing(Learners(on_a_gpu, 60)) as learners:
            generator = GeneratorHandle(EngineSpec(None, GeneratorsConfig(), None, b""), on_a_gpu)
            with pytest.raises(RunError, match=message):
                await generator.start(is_replacement=False)
            with pytest.raises(RunError, match=message):
                await learners.assign(Assign(SimpleNamespace(timeout_s=120, start_timeout_s=120), b"", tmp_path))

    asyncio.run(scenario())
