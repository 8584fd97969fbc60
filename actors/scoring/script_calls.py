"""Calls to rewards in a TRL script's process. As in TRL, they get a whole batch where a worker gets one group."""

import asyncio
import logging
import uuid
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence

from actors.scoring.built_ins import as_scored
from actors.scoring.calls import BatchPart, Failure, RewardRequest, RewardResult
from actors.scoring.config import RewardConfig
from actors.scoring.loading import InScript

log = logging.getLogger("grpo")

_Outcome = RewardResult | Failure
_Waiting = dict[int, tuple[RewardRequest, asyncio.Future[_Outcome]] | None]  # by the group's place in its batch
AskScript = Callable[[str, RewardRequest], Awaitable[_Outcome]]  # takes the reward's name and the request


def needs_workers(rewards: Sequence[RewardConfig]) -> bool:
    return not all(isinstance(as_scored(reward).fn, InScript) for reward in rewards)


def parts_for(rewards: Sequence[RewardConfig], groups: int, most: int) -> Sequence[BatchPart | None]:
    """Each group's place in a batch of at most `most` groups, so an evaluation needs no more memory than training."""
    if not any(isinstance(as_scored(reward).fn, InScript) for reward in rewards):
        return [None] * groups
    parts: list[BatchPart] = []
    while len(parts) < groups:
        batch = uuid.uuid4().hex
        size = min(groups - len(parts), max(most, 1))
        parts += [BatchPart(batch, index, size) for index in range(size)]
    return parts


class ScriptCalls:
    """Holds a group's first call until its whole batch has arrived. Retries are sent at once."""

    def __init__(self, ask: AskScript) -> None:
        self._ask = ask
        self._waiting: defaultdict[tuple[str, str], _Waiting] = defaultdict(dict)  # by reward name and batch
        self._sent: set[tuple[str, str]] = set()

    async def call(self, name: str, call: RewardRequest) -> _Outcome:
        if call.part is None or (name, call.part.batch) in self._sent:
            return await self._ask(name, call)
        outcome: asyncio.Future[_Outcome] = asyncio.get_running_loop().create_future()
        self._waiting[name, call.part.batch][call.part.index] = (call, outcome)
        await self._send_if_complete(name, call.part)
        return await outcome

    async def leave_out(self, name: str, part: BatchPart) -> None:
        """Let the batch go without this group, which lacks a completion."""
        if (name, part.batch) not in self._sent:
            self._waiting[name, part.batch][part.index] = None
            await self._send_if_complete(name, part)

    async def _send_if_complete(self, name: str, part: BatchPart) -> None:
        key = (name, part.batch)
        if len(self._waiting[key]) < part.groups:
            return
        self._sent.add(key)
        arrived = self._waiting.pop(key)
        if waiting := [each for index in sorted(arrived) if (each := arrived[index])]:
            calls, futures = zip(*waiting, strict=True)
            for future, outcome in zip(futures, await self._batch(name, calls), strict=True):
                if not future.done():
                    future.set_result(outcome)

    async def _batch(self, name: str, calls: Sequence[RewardRequest]) -> Sequence[_Outcome]:
        """Score a batch. If that raises, find the groups that pass alone, and score those together again.

        The pool searches the failing groups itself. They never rejoin the batch, because a reward that cuts its batch
        into pieces of `num_generations` would mix up all groups after one that lacks a completion.
        """
        whole = await self._together(name, calls)
        if not isinstance(whole, Failure):
            return whole
        if len(calls) == 1:
            return [whole]
        outcomes = await asyncio.gather(*(self._ask(name, call) for call in calls))
        intact = [index for index, outcome in enumerate(outcomes) if isinstance(outcome, RewardResult)]
        if len(intact) == len(calls):
            log.warning("Reward %r failed on a whole batch, though on no group by itself: %s.", name, whole.cause)
        elif len(intact) > 1:
            rest = await self._together(name, [calls[index] for index in intact])
            if not isinstance(rest, Failure):
                for index, result in zip(intact, rest, strict=True):
                    outcomes[index] = result
        return outcomes

    async def _together(self, name: str, calls: Sequence[RewardRequest]) -> list[RewardResult] | Failure:
        outcome = await self._ask(name, RewardRequest.joined(calls))
        if isinstance(outcome, Failure):
            return outcome
        return outcome.split([len(call.completions) for call in calls])
