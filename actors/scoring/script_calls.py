"""The pool's calls to rewards in the script's process, which get a whole batch where a worker gets a group."""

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

Outcome = RewardResult | Failure
AskScript = Callable[[str, RewardRequest], Awaitable[Outcome]]  # with the reward's name


def needs_workers(rewards: Sequence[RewardConfig]) -> bool:
    return not all(isinstance(as_scored(reward).fn, InScript) for reward in rewards)


def parts_for(rewards: Sequence[RewardConfig], groups: int, most: int) -> Sequence[BatchPart | None]:
    """One for each group. An evaluation is cut into batches of `most` groups, so that it takes no more memory."""
    if not any(isinstance(as_scored(reward).fn, InScript) for reward in rewards):
        return [None] * groups
    parts: list[BatchPart] = []
    while left := groups - len(parts):
        batch, size = uuid.uuid4().hex, min(left, max(most, 1))
        parts += [BatchPart(batch, index, size) for index in range(size)]
    return parts


class ScriptCalls:
    """A group's first call waits for the rest of its batch. Those that look for a completion at fault go at once."""

    def __init__(self, ask: AskScript) -> None:
        self._ask = ask
        self._waiting: defaultdict[tuple[str, str], dict[int, tuple[RewardRequest, asyncio.Future[Outcome]]]] = (
            defaultdict(dict)
        )
        self._sent: set[tuple[str, str]] = set()

    async def call(self, name: str, call: RewardRequest) -> Outcome:
        if call.part is None or (key := (name, call.part.batch)) in self._sent:
            return await self._ask(name, call)
        outcome: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()
        self._waiting[key][call.part.index] = (call, outcome)
        if len(self._waiting[key]) == call.part.groups:
            self._sent.add(key)
            arrived = self._waiting.pop(key)
            calls, futures = zip(*(arrived[index] for index in sorted(arrived)), strict=True)
            for future, each in zip(futures, await self._batch(name, calls), strict=True):
                if not future.done():
                    future.set_result(each)
        return await outcome

    async def _batch(self, name: str, calls: Sequence[RewardRequest]) -> Sequence[Outcome]:
        """After an exception, the groups that pass by themselves are scored together again.

        The others are left to the pool. They stay apart, because a reward that cuts its batch into pieces of
        `num_generations` would mix up the groups that follow one with a completion missing.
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
        return (
            outcome.split([len(call.completions) for call in calls]) if isinstance(outcome, RewardResult) else outcome
        )
