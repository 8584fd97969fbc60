"""The stream: rank 0 of the learners broadcasts a whole model, a layer at a time, straight into vLLM's workers.

`send_layers` runs on the learners, and the classes in the coordinator. The generators' side is in `generation/`.
"""

import asyncio
import logging
import socket
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import ray

from actors.runtime.deadline import within
from actors.types import PolicyVersion
from actors.weights.files import FileTransfer, write_shards
from actors.weights.transfer import (
    AnyReceiver,
    GeneratorLostError,
    GeneratorSide,
    LearnerSide,
    Receiver,
    Rendezvous,
    SupersededError,
)

if TYPE_CHECKING:  # It imports torch, which the coordinator does without.
    from actors.weights.channel import Channel

log = logging.getLogger("grpo")

_TRIES = 3  # that lose a generator, because the stream itself may be what ends them

_channel: "Channel | None" = None  # in rank 0's process, from one update to the next


@dataclass(frozen=True)
class Announcement:
    """Rank 0 is about to send."""

    layers: int
    step: int  # the learners'
    new_group: Rendezvous | None


def send_layers(learner: Any, new_size: int | None, timeout_s: float) -> Iterator[Announcement | str | None]:
    """Yields an announcement, and after each layer the problem so far. With `new_size`, it first forms a new group."""
    from actors.weights.channel import Channel

    global _channel
    layers = learner.layers()
    if not learner.accelerator.is_main_process:
        for index in range(len(layers)):
            layers.read(index)
        return
    if new_size:
        if _channel:
            _channel.close()
        host, device = ray.util.get_node_ip_address(), learner.args.device
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        at = Rendezvous(host, listener.getsockname()[1], new_size, device.type, timeout_s)
        yield Announcement(len(layers), learner.state.global_step, at)
        _channel = Channel(at, 0, device, listener)
    else:
        yield Announcement(len(layers), learner.state.global_step, None)
    assert _channel
    for index in range(len(layers)):
        _channel.send(layers.read(index))
        yield _channel.problem


def write_shards_of(learner: Any, step: int) -> Iterator[ray.ObjectRef]:
    """Yields nothing if the learners have trained since that step."""
    if learner.state.global_step == step:
        yield from write_shards(learner)


class StreamedVersion(FileTransfer):
    """Weights that the generators which were up have already. Any other generator gets them with the next version.

    Only when none of the first is left does a generator catch up through files, which the learners then have to write.
    """

    def __init__(self, policy: PolicyVersion, holders: Sequence[Receiver], learners: LearnerSide, step: int) -> None:
        super().__init__(policy)
        self._loaded.update(holders)
        self._learners, self._step = learners, step
        self._writing: asyncio.Task[list[ray.ObjectRef]] | None = None

    def candidates(self, generators: list[AnyReceiver]) -> list[AnyReceiver]:
        if self._shards:
            return generators
        return [generator for generator in generators if generator in self._loaded] or generators

    async def _copy_missing(self, generator: Receiver) -> None:
        async def write() -> list[ray.ObjectRef]:
            return [shard async for shard in self._learners.send_weights(partial(write_shards_of, step=self._step))]

        self._writing = self._writing or asyncio.create_task(write())
        self._shards = await asyncio.shield(self._writing)  # other generators may be waiting for it too
        if not self._shards:
            raise SupersededError
        await super()._copy_missing(generator)


class WeightStream:
    """Keeps one broadcast group for as long as the same generators are up."""

    def __init__(self, learners: LearnerSide, generators: GeneratorSide, workers: int, timeout_s: float) -> None:
        """Each generator has this many `workers`. `timeout_s` limits the forming of a group, and each layer."""
        self._learners, self._generators = learners, generators
        self._workers, self._timeout_s = workers, timeout_s
        self._members: list[Receiver] = []
        self._has_worked = self._is_off = False

    async def send(self, policy: PolicyVersion) -> StreamedVersion | None:
        """Load the learners' weights into every generator that is up. None means that files have to do it."""
        problems: list[object] = []
        for _ in range(_TRIES):
            if self._is_off or not (generators := self._generators.receivers(policy)):
                break
            step, problems = await self._broadcast(policy, generators)
            if not problems:
                self._members, self._has_worked = generators, True
                return StreamedVersion(policy, generators, self._learners, step)
            self._members = []
            if not any(isinstance(problem, GeneratorLostError) for problem in problems):
                break
        if problems:
            self._is_off = not self._has_worked
            which = "They travel" if self._is_off else "This version travels"
            causes = "; ".join(dict.fromkeys(map(str, problems)))
            log.warning("The weights could not be streamed (%s). %s as files, which is slower.", causes, which)
        return None

    async def _broadcast(self, policy: PolicyVersion, generators: list[Receiver]) -> tuple[int, list[object]]:
        """One try. Returns the learners' step, and what went wrong."""
        size = None if generators == self._members else 1 + len(generators) * self._workers
        replies = self._learners.send_weights(partial(send_layers, new_size=size, timeout_s=self._timeout_s))
        announced = await anext(replies)
        assert isinstance(announced, Announcement)
        calls = [
            asyncio.create_task(self._receive(generator, policy, announced, first_rank=1 + number * self._workers))
            for number, generator in enumerate(generators)
        ]
        try:
            *_, senders = [problem async for problem in replies]
            # A sound generator gives up by its own deadline at the latest.
            with suppress(TimeoutError):
                await within(asyncio.wait(calls), 2 * self._timeout_s)
            receivers = [
                call.result() if call.done() else generator.lose("it hung while it received weights")
                for call, generator in zip(calls, generators, strict=True)
            ]
        finally:
            for call in calls:
                call.cancel()
        return announced.step, [problem for problem in (*receivers, senders) if problem]

    async def _receive(
        self, generator: Receiver, policy: PolicyVersion, announced: Announcement, first_rank: int
    ) -> str | GeneratorLostError | None:
        try:
            return await generator.call("receive_stream", policy, announced.layers, announced.new_group, first_rank)
        except GeneratorLostError as error:
            return error
