"""Two real FSDP ranks stream into real vLLM, each in its own actor. On a CPU the channel is gloo."""

import asyncio
import copy
import re
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM

from actors.generation.config import EngineSpec, GeneratorsConfig
from actors.generation.pool import GeneratorPool
from actors.generation.router import GeneratorRouter
from actors.learning.commands import Assign
from actors.learning.config import LearnerOptions, LearnerSpec
from actors.learning.learners import Learners
from actors.model.loading import ModelSource
from actors.model.tokenizer import pickle_tokenizer
from actors.runtime.placement import Placement
from actors.types import PolicyVersion, Prompt, Request, Sampling
from actors.weights.stream import WeightStream
from actors.weights.sync import WeightSync
from tests.learners import OPTIONS
from tests.tiny import BOS, make_tokenizer, plain_logprobs, save_model

pytestmark = pytest.mark.vllm

PROMPT = Prompt((BOS, *range(10, 170)))  # longer than a block of vLLM's prefix cache
SHORT = Request(0, PROMPT, Sampling(2, 4, 1.0, ()), seed=0)
TOLERANCE, LEAST_UPDATE = 1e-4, 0.05
# A layer of 15 MB stands out from whatever else a process allocates.
LARGE = {"hidden_size": 512, "intermediate_size": 2048, "head_dim": 128, "num_hidden_layers": 4}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "tie_word_embeddings": False}


class Run:
    """The weights change by a rule that `models`, a plain copy of each version, follows too."""

    def __init__(self, folder, generators=1, workers=1, timeout_s=120):
        self.models = [AutoModelForCausalLM.from_pretrained(folder)]
        source, self._tokenizer = ModelSource(str(folder)), pickle_tokenizer(make_tokenizer())
        config = GeneratorsConfig(engine="vllm", dtype="float32", max_model_len=512, tensor_parallel=workers)
        self._engine = EngineSpec(source, config, None, tokenizer=self._tokenizer)
        self._learner = LearnerSpec(source, None, LearnerOptions(**OPTIONS), 9, folder, strategy="fsdp")
        self._folder, self._generators, self._workers, self._timeout_s = folder, generators, workers, timeout_s

    async def start(self, stack):
        self.pool = stack.enter_context(closing(GeneratorPool(self._engine, Placement(self._generators, 0.1))))
        self.learners = stack.enter_context(closing(Learners(Placement(2, 0.1), 300)))
        await asyncio.gather(
            self.pool.started(), self.learners.assign(Assign(self._learner, self._tokenizer, self._folder))
        )
        self.router = GeneratorRouter(self.pool, asyncio.get_running_loop())
        self.stream = WeightStream(self.learners, self.router, self._workers, self._timeout_s)
        self.weights = WeightSync(
            self.learners, self.router, PolicyVersion("run", 1, 0), asyncio.get_running_loop(), True, True, self.stream
        )
        await self.sync()

    async def train(self):
        def change(model):
            with torch.no_grad():
                for parameter in model.parameters():
                    parameter += 0.003 * torch.sin(1000 * parameter)

        def step(learner):
            change(learner.model)
            learner.state.global_step += 1
            yield

        self.models.append(copy.deepcopy(self.models[-1]))
        change(self.models[-1])
        await self.on_learners(step)

    async def on_learners(self, work):
        async for _ in self.learners.send_weights(work):
            pass

    async def sync(self):
        await self.weights.sync(len(self.models) - 1)

    async def update(self):
        await self.train()
        await self.sync()

    async def under_way(self, request):
        """Returns the future of its group, once the engine has sampled a first token."""
        (generator,) = self.pool.generators
        before = await generator.call("progress")
        (group,) = self.router.generate([request])
        while await generator.call("progress") < before + request.sampling.count:
            await asyncio.sleep(0.01)
        return group

    @torch.no_grad()
    def gaps(self, completion, version):
        expected = plain_logprobs(self.models[version], completion.prompt.ids, completion.ids)
        return (expected - torch.tensor(completion.logprobs)).abs()

    async def assert_samples_with_the_newest(self, groups=1):
        await self.assert_samples_with(len(self.models) - 1, groups)

    async def assert_samples_with(self, version, groups=1):
        for group in await asyncio.gather(*self.router.generate([replace(SHORT, id=n) for n in range(groups)])):
            for completion in group.completions:
                assert completion.first_version == completion.last_version == version
                assert self.gaps(completion, version).max() < TOLERANCE
            assert not version or max(self.gaps(c, version - 1).max() for c in group.completions) > LEAST_UPDATE


@contextmanager
def running(run):
    with asyncio.Runner() as runner, ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        # Freed memory goes back to the system at once, so that a process's peak shows what it needs.
        patch.setenv("MALLOC_MMAP_MAX_", "65536")
        patch.setenv("MALLOC_TRIM_THRESHOLD_", "131072")
        run.do = runner.run
        runner.run(run.start(stack))
        yield run


@pytest.fixture(scope="module")
def run(local_ray, tmp_path_factory):
    options = LARGE | {"initializer_range": 0.02, "max_position_embeddings": 512}
    with running(Run(save_model(tmp_path_factory.mktemp("model"), **options))) as run:
        yield run


@pytest.fixture(autouse=True)
def _nothing_falls_back_to_files(caplog):
    yield
    warnings = [record.getMessage() for phase in ("setup", "call") for record in caplog.get_records(phase)]
    assert not [warning for warning in warnings if "could not be streamed" in warning]


def test_vllm_samples_with_each_version_that_is_streamed(run):
    run.do(run.assert_samples_with_the_newest())
    for _ in range(2):
        run.do(run.update())
        run.do(run.assert_samples_with_the_newest())


def test_weights_change_in_the_middle_of_a_completion_and_each_token_keeps_its_own_logprob(run):
    async def sample():
        await run.train()
        group = await run.under_way(Request(0, PROMPT, Sampling(2, 200, 1.0, ()), 0, takes_updates=True))
        await run.sync()
        return await group

    completions, new = run.do(sample()).completions, len(run.models) - 1
    for completion in completions:
        assert (completion.first_version, completion.last_version, len(completion.ids)) == (new - 1, new, 200)
        to_old, to_new = run.gaps(completion, new - 1), run.gaps(completion, new)
        switch = int((to_old < TOLERANCE).cumprod(0).sum())
        assert 0 < switch < 200
        assert to_new[switch:].max() < TOLERANCE < LEAST_UPDATE < to_old[switch:].max()
        print(f"token {switch}: gaps {to_old[:switch].max():.1e} before and {to_new[switch:].max():.1e} after")


def test_an_update_waits_for_a_request_that_has_to_keep_its_version(run):
    async def sample():
        await run.train()
        group = await run.under_way(Request(0, PROMPT, Sampling(1, 50, 1.0, ()), 0))
        await run.sync()
        return await group

    (completion,) = run.do(sample()).completions
    assert run.gaps(completion, len(run.models) - 2).max() < TOLERANCE
    run.do(run.assert_samples_with_the_newest())


def test_no_process_needs_more_host_memory_than_two_layers(run):
    def megabytes(process, field):
        return int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) / 1024

    run.do(run.update())  # whatever is imported or cached on the first use
    run.do(run.train())
    titled = {}
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):  # an earlier test's process may be ending
            titled[process] = "".join(process.cmdline()[:1])
    taking_part = [each for each, title in titled.items() if re.match("ray::(RayTrainWorker|Generator)|VLLM::", title)]
    assert len(taking_part) >= 4
    before = {}
    for process in taking_part:
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # resets the peak
        before[process] = megabytes(process, "VmRSS")
    run.do(run.sync())
    layer = sum(each.nbytes for each in run.models[0].model.layers[0].parameters()) / 2**20
    layers = [(titled[each], (megabytes(each, "VmHWM") - before[each]) / layer) for each in taking_part]
    print(layers)
    assert 0.5 < max(needed for _, needed in layers) <= 2


def test_an_update_that_leaves_a_weight_as_it_was_is_noticed_and_sent_again_as_files(run, caplog):
    def omit_a_layer_once(learner):
        def layers():
            del learner.layers
            short = learner.layers()
            short._layers.pop()
            return short

        learner.layers = layers
        yield

    run.do(run.on_learners(omit_a_layer_once))
    run.do(run.update())
    assert "no new values for model.norm.weight" in caplog.text
    run.do(run.assert_samples_with_the_newest())
    caplog.clear()


def test_a_stream_that_does_not_reproduce_the_starting_model_is_given_up(run, caplog):
    run.do(run.train())  # so the learners' version 0 will not be the model in the files
    policy, stream = PolicyVersion("next run", 1, 0), WeightStream(run.learners, run.router, 1, 120)
    run.do(replace(run.weights, policy=policy, stream=None).sync(0))
    run.do(run.assert_samples_with(0))
    run.weights = replace(run.weights, policy=replace(policy, attempt=2), stream=stream)
    run.do(run.weights.sync(0))
    assert "differently than from its own files). They travel as files" in caplog.text
    run.do(run.assert_samples_with(0))
    run.do(run.sync())
    run.do(run.assert_samples_with_the_newest())
    caplog.clear()


@pytest.mark.long
def test_experts_reach_both_workers_of_a_generator(local_ray, tmp_path):
    with running(Run(save_model(tmp_path, "qwen3_moe", **EXPERTS, max_position_embeddings=512), workers=2)) as run:
        for stream in (run.stream, None):  # and then as files
            run.weights = replace(run.weights, stream=stream)
            run.do(run.update())
            run.do(run.assert_samples_with_the_newest())


@pytest.mark.long
def test_a_generator_that_dies_in_a_transfer_costs_only_itself(local_ray, tmp_path, monkeypatch):
    with running(Run(save_model(tmp_path, max_position_embeddings=512), generators=2, timeout_s=20)) as run:
        victim, survivor = run.pool.generators
        call = victim.call

        async def dying(method, *arguments):
            if method == "receive_stream":
                victim.lose("the test ended it")
            return await call(method, *arguments)

        monkeypatch.setattr(victim, "call", dying)
        run.do(run.update())
        run.do(run.assert_samples_with_the_newest())
        run.do(run.pool.started())
        assert run.pool.generators[1] is survivor

        survivor.lose("the test ended it")  # so the first one's replacement has to catch up through files
        run.do(run.assert_samples_with_the_newest())
        run.do(run.pool.started())
        run.do(run.update())
        run.do(run.assert_samples_with_the_newest(groups=4))
