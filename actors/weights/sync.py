"""Making a new version of the policy the one that generators sample with."""

import asyncio
from dataclasses import dataclass, replace

from actors.types import PolicyVersion
from actors.weights.files import FileTransfer
from actors.weights.transfer import GeneratorSide, LearnerSide


@dataclass(frozen=True)
class WeightSync:
    learners: LearnerSide
    generators: GeneratorSide
    policy: PolicyVersion  # names the run and the attempt
    tasks: asyncio.TaskGroup  # for the copies, so that an error in any of them ends the attempt
    waits_for_copies: bool  # if not, the learners go on with the next batch, however slow a generator is

    async def sync(self, version: int) -> None:
        """Send the learners' current weights. Every request from now on is served with them."""
        transfer = FileTransfer(replace(self.policy, version=version))
        await transfer.send(self.learners, self.generators, self.tasks)
        if self.waits_for_copies:
            await transfer.delivered()
        self.generators.switch_to(transfer)
