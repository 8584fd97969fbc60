import asyncio
import threading
import time
from contextlib import closing
from dataclasses import replace

import pytest
import torch

from actors.errors import RunError
from actors.generation.config import EngineSpec, GeneratorsConfig
from actors.generation.pool import GeneratorPool
from actors.generation.router import GeneratorRouter
from actors.generation.vllm_engine import engine_arguments
from actors.model.loading import ModelSource
from actors.model.tokenizer import pickle_tokenizer
from actors.runtime.placement import Placement
from actors.types import PolicyVersion, Prompt, Request, Sampling
from actors.weights.files import FileTransfer, put_shards
from tests.tiny import BOS, EOS, make_model, make_tokenizer, nudge, plain_logprobs

SAMPLING = Sampling(4, 8, 1.0, (EOS,))


def engine_spec(model, config, rank=None):
    return EngineSpec(ModelSource(str(model)), config, rank, tokenizer=pickle_tokenizer(make_tokenizer()))


def weights_of(model, folder, version):
    model.save_pretrained(folder, max_shard_size="300KB")
    return FileTransfer(PolicyVersion("run", 1, version), put_shards(folder.iterdir()))


def test_two_generators_sample_differently_with_the_policy_current_at_the_request(local_ray, tiny_model, tmp_path):
    models = [nudge(make_model(), seed=version) for version in range(3)]
    config = GeneratorsConfig(engine="transformers", dtype="float32", chunk_size=4)
    requests = [Request(n, Prompt((BOS, 7, 8)), SAMPLING, seed=n) for n in range(4)]

    async def run():
        with closing(GeneratorPool(engine_spec(tiny_model, config), Placement(2, 0.1))) as pool:
            await pool.started()
            async with asyncio.TaskGroup() as tasks:
                router, coming = GeneratorRouter(pool, tasks), []
                for version, model in enumerate(models):  # all before any of them is copied or served
                    router.switch_to(weights_of(model, tmp_path / str(version), version))
                    coming.append(asyncio.gather(*router.generate(requests)))
                with pytest.raises(RuntimeError, match="newer weights"):
                    router.generate([replace(requests[0], oldest_version=3)])
            return await asyncio.gather(*coming)

    for version, groups in enumerate(asyncio.run(run())):
        assert [(group.id, group.completions[0].last_version) for group in groups] == [(n, version) for n in range(4)]
        completions = [completion for group in groups for completion in group.completions]
        texts = [make_tokenizer().decode(list(completion.ids), skip_special_tokens=True) for completion in completions]
        assert [content for group in groups for content in group.contents] == texts
        assert len({tuple(completion.ids) for completion in completions}) == 16
        for completion in completions:
            expected = plain_logprobs(models[version], (BOS, 7, 8), completion.ids).detach()
            torch.testing.assert_close(torch.tensor(completion.logprobs), expected, rtol=1e-3, atol=1e-3)


def test_a_generator_that_does_not_start_in_time_is_replaced_and_then_given_up(local_ray, tiny_model):
    config = GeneratorsConfig(engine="transformers", dtype="float32", start_timeout_s=0.5)  # less than its imports

    async def run():
        with closing(GeneratorPool(engine_spec(tiny_model, config, 4), Placement(1, 0.1))) as pool:
            await pool.started()

    with pytest.raises(RunError, match=r"keeps failing to start.*generators.start_timeout_s \(0.5 s\)"):
        asyncio.run(run())


@pytest.mark.parametrize(("rank", "served"), [(1, 1), (4, 8), (16, 16), (300, 320)])
def test_the_users_settings_reach_vllm(rank, served):
    config = GeneratorsConfig(
        dtype="float16", gpu_memory_utilization=0.42, max_model_len=99, tensor_parallel=2, vllm_args={"max_num_seqs": 7}
    )
    arguments = engine_arguments(EngineSpec(ModelSource("a/b", revision="v2"), config, rank))
    expected = {
        "dtype": "float16",
        "gpu_memory_utilization": 0.42,
        "max_model_len": 99,
        "tensor_parallel_size": 2,
        "distributed_executor_backend": "mp",
        "max_num_seqs": 7,
        "max_lora_rank": served,
        "revision": "v2",
        "enable_prefix_caching": True,
    }
    assert {key: arguments[key] for key in expected} == expected


@pytest.mark.long
def test_a_generator_that_hangs_in_its_work_is_replaced_and_its_groups_come_out_the_same(
    local_ray, tiny_model, tmp_path, caplog
):
    class Stuck(tuple):
        """Prompt ids that hang the first engine that reads them, while its actor still answers."""

        def __len__(self):
            if threading.current_thread().name.startswith("ThreadPool") and not (tmp_path / "hung").exists():
                (tmp_path / "hung").touch()
                time.sleep(600)
            return super().__len__()

    config = GeneratorsConfig(engine="transformers", dtype="float32", timeout_s=3)

    async def run():
        with closing(GeneratorPool(engine_spec(tiny_model, config), Placement(1, 0.1))) as pool:
            async with asyncio.TaskGroup() as tasks:
                router = GeneratorRouter(pool, tasks)
                router.switch_to(weights_of(make_model(), tmp_path / "weights", 0))
                requests = [Request(0, Prompt(kind((BOS, 7))), SAMPLING, 0) for kind in (Stuck, tuple)]
                return [await router.generate([request])[0] for request in requests]

    redone, undisturbed = asyncio.run(run())
    assert redone.completions == undisturbed.completions
    assert "no progress for generators.timeout_s" in caplog.text
