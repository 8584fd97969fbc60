"""Making a new version of the policy the one that generators sample with."""

import asyncio
from dataclasses import dataclass, replace

from actors.types import PolicyVersion
from actors.weights.files import FileTransfer
from actors.weights.stream import WeightStream
from actors.weights.transfer import GeneratorSide, LearnerSide


@dataclass(frozen=True)
class WeightSync:
    learners: LearnerSide
    generators: GeneratorSide
    policy: PolicyVersion  # names the run and the attempt
    tasks: asyncio.TaskGroup  # for the copies, so that an error in any of them ends the attempt
    waits_for_copies: bool  # if not, the learners go on with the next batch, however slow a generator is
    starts_as_base: bool = False  # version 0 is the model that the generators have loaded by themselves
    stream: WeightStream | None = None

    async def sync(self, version: int) -> None:
        """Send the learners' current weights. Every request from now on is served with them, or with newer ones."""
        policy = replace(self.policy, version=version)
        await self.generators.until_updatable()
        # Version 0 is streamed too, because that is how the stream is checked against the model's own files.
        streamed = await self.stream.send(policy) if self.stream else None
        transfer = streamed or await self._send_files(policy)
        self.generators.switch_to(transfer)

    async def _send_files(self, policy: PolicyVersion) -> FileTransfer:
        transfer = FileTransfer(policy)
        if policy.version or not self.starts_as_base:
            await transfer.send(self.learners, self.generators, self.tasks)
        if self.waits_for_copies:
            await transfer.delivered()
        return transfer
