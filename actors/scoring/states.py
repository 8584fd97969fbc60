"""The state of stateful rewards. It belongs to the run, and passes from group to group in their order."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from actors.scoring.config import RewardConfig
from actors.scoring.loading import traits

States = Mapping[str, bytes | None]  # by reward name; None means the initial state


@dataclass(frozen=True)
class RewardStateSlot:
    """The states before and after one group is scored, by reward name."""

    before: dict[str, asyncio.Future[bytes | None]]
    after: dict[str, asyncio.Future[bytes | None]]

    def again(self) -> "RewardStateSlot":
        """A slot for scoring the same group once more. The next group has its states already, so these are dropped."""
        return RewardStateSlot(self.before, {name: asyncio.get_running_loop().create_future() for name in self.after})

    async def states_after(self) -> States:
        return {name: await asyncio.shield(state) for name, state in self.after.items()}


class RewardStateChain:
    """Links slots so that each group starts from the states that the group before it left."""

    def __init__(self, rewards: Sequence[RewardConfig], states: States) -> None:
        names = [str(reward.name) for reward in rewards if reward.stateful or traits(reward.fn).weighting]
        self._latest = {name: asyncio.get_running_loop().create_future() for name in names}
        for name, state in self._latest.items():
            state.set_result(states.get(name))

    def next(self) -> RewardStateSlot:
        """The next group's slot. Call this in the order of the groups, even if they finish in another order."""
        before = self._latest
        self._latest = {name: asyncio.get_running_loop().create_future() for name in before}
        return RewardStateSlot(before, self._latest)
