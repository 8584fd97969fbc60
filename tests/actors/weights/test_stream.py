"""Faults in a stream. The sender and the channel are real, and threads stand in for the learner and for vLLM."""

import asyncio
import threading
from types import SimpleNamespace

import pytest
import torch

from actors.types import PolicyVersion
from actors.weights import channel
from actors.weights.channel import Channel
from actors.weights.layers import Layers
from actors.weights.stream import StreamedVersion, WeightStream
from actors.weights.transfer import GeneratorLostError, SupersededError
from tests.tiny import make_model, nudge

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _on_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr("ray.util.get_node_ip_address", lambda: "127.0.0.1")


def in_thread(work):
    async def wait():
        result = asyncio.get_running_loop().create_future()
        loop = result.get_loop()

        def run():
            value = work()
            loop.call_soon_threadsafe(lambda: result.done() or result.set_result(value))

        threading.Thread(target=run, daemon=True).start()
        return await result

    return wait()


class Learner:
    def __init__(self):
        self.model, self.state = make_model(), SimpleNamespace(global_step=0)
        self.accelerator, self.args = SimpleNamespace(is_main_process=True), SimpleNamespace(device=CPU)

    def layers(self):
        return Layers(self.model, torch.float32)

    async def send_weights(self, sender):
        items = sender(self)
        while (item := await in_thread(lambda: next(items, ...))) is not ...:
            yield item


class Generator:
    """`fault` strikes after the first layer, except that one which is absent never joins."""

    def __init__(self, fault=None, workers=1):
        self.fault, self.is_up, self.groups_joined = fault, True, 0
        self.channels, self.weights = [None] * workers, [{} for _ in range(workers)]

    async def call(self, method, policy, layers, at, first_rank):
        def work(worker):
            if at:
                self.channels[worker] = Channel(at, first_rank + worker, CPU)
            for _ in range(1 if self.fault else layers):
                self.weights[worker] |= self.channels[worker].receive()

        self.groups_joined += bool(at)
        if self.fault != "is absent":
            await asyncio.gather(*(in_thread(lambda n=n: work(n)) for n in range(len(self.channels))))
        if self.fault == "hangs":
            await asyncio.Event().wait()
        if self.fault:
            raise self.lose(self.fault)
        return next((each.problem for each in self.channels if each.problem), None)

    def lose(self, because):
        self.is_up = False
        for each in filter(None, self.channels):
            each.close()
        return GeneratorLostError(because)


def streaming(learner, generators, timeout_s=60):
    up = SimpleNamespace(receivers=lambda _: [generator for generator in generators if generator.is_up])
    stream = WeightStream(learner, up, len(generators[0].channels), timeout_s)
    return lambda version: asyncio.run(stream.send(PolicyVersion("run", 1, version)))


def assert_holds(generator, learner):
    for weights in generator.weights:
        torch.testing.assert_close(weights, dict(learner.model.named_parameters()), rtol=0, atol=0)


def test_every_worker_gets_each_version_and_the_group_is_formed_again_only_for_a_new_generator():
    learner, generators = Learner(), [Generator(workers=2), Generator(workers=2)]
    send = streaming(learner, generators)
    for version in range(3):
        nudge(learner.model)
        generators += [Generator(workers=2)] * (version == 2)
        assert send(version).candidates([*generators, Generator()]) == generators
        for generator in generators:
            assert_holds(generator, learner)
    assert [generator.groups_joined for generator in generators] == [2, 2, 1]


@pytest.mark.parametrize("fault", ["dies", "hangs", "is absent"])
def test_a_generator_that_fails_in_a_transfer_costs_only_itself(fault, caplog):
    learner, generators = Learner(), [Generator(), Generator(fault), Generator()]
    assert streaming(learner, generators, timeout_s=3)(1)
    assert [generator.is_up for generator in generators] == [True, False, True]
    for survivor in generators[::2]:
        assert_holds(survivor, learner)
    assert not caplog.text


def test_a_stream_that_ends_every_generator_is_given_up(caplog):
    replaced_at_once = SimpleNamespace(receivers=lambda _: [Generator("dies")])
    assert asyncio.run(WeightStream(Learner(), replaced_at_once, 1, 3).send(PolicyVersion("run", 1, 0))) is None
    assert "They travel as files" in caplog.text


@pytest.mark.parametrize(("first_bad", "then"), [(0, "They travel as files"), (1, "This version travels as files")])
def test_damage_is_noticed_and_a_stream_that_has_never_worked_is_given_up(first_bad, then, monkeypatch, caplog):
    def damaging(group, tensors):
        broadcast(group, tensors)
        if group._group.rank() and len(tensors) > 1:
            tensors[0][0] ^= 1

    send, broadcast = streaming(Learner(), [Generator()]), channel._Gloo.broadcast
    assert not first_bad or send(0)
    with monkeypatch.context() as patch:
        patch.setattr(channel._Gloo, "broadcast", damaging)
        assert send(first_bad) is None
    assert "q_proj.weight arrived with other values" in caplog.text
    assert then in caplog.text
    assert (send(first_bad + 1) is not None) == bool(first_bad)


def test_learners_that_have_trained_on_write_no_files_for_an_earlier_version():
    learner = Learner()
    learner.state.global_step = 4
    with pytest.raises(SupersededError):
        asyncio.run(StreamedVersion(PolicyVersion("run", 1, 3), [], learner, step=3).catch_up(Generator()))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float8_e4m3fn])
def test_the_check_of_the_starting_model_tells_apart_the_same_numbers_in_another_order(dtype, monkeypatch):
    monkeypatch.setattr(channel, "_PIECE", 64)
    weight = torch.randn(16, 16, generator=torch.Generator().manual_seed(0)).to(dtype)
    layouts = [weight, weight.T, torch.cat([weight[8:], weight[:8]]), weight[:0]]
    sums = [channel.ordered_checksum(each) for each in layouts]
    assert len(set(sums)) == len(layouts)
    assert sums == [channel.ordered_checksum(each.contiguous().clone()) for each in layouts]
