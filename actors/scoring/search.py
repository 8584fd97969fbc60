"""One reward's scores for one group: trying again, and finding out which failures the text causes."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from actors.scoring.actor import Inconclusive
from actors.scoring.calls import Failure, RewardRequest, RewardResult, Score
from actors.scoring.handle import WorkerLost

# With the call, whether it has to run alone in its worker, and how many deadlines it may take.
Send = Callable[[RewardRequest, bool, int], Awaitable[RewardResult | Failure | Inconclusive | WorkerLost]]


class FailureSearch:
    """The text causes a failure if the reward fails on it again, and after that still scores another completion.

    Without the second half, an outage that begins in the middle of a group would be blamed on the text.
    """

    def __init__(self, send: Send, call: RewardRequest, keeps_whole: bool) -> None:
        """`keeps_whole` is for a reward that must never get a part of its group."""
        self._send, self._call, self._keeps_whole = send, call, keeps_whole
        self._alone = False  # once a call has had to run alone, its parts must too
        self._counts: list[tuple[str, float]] = []  # of every call, since each may have been paid for

    async def result(self, needs_causes: bool) -> RewardResult:
        """Without `needs_causes`, a NaN among the scores is not looked into."""
        outcome, count = await self._attempt(self._call), len(self._call.completions)
        if isinstance(outcome, RewardResult):
            result = await self._with_causes(outcome) if needs_causes else outcome
        elif count == 1 or self._keeps_whole:
            result = RewardResult.of([outcome] * count)
        else:
            result = await self._without_those_at_fault()
        return replace(result, counts=self._counts)

    async def _without_those_at_fault(self) -> RewardResult:
        """Single calls only find those. Their scores are dropped, because a reward may compare completions."""
        singly = await self._singly(range(len(self._call.completions)))
        at_fault, rest = _failed_and_scored(singly.scores)
        if not rest:
            return singly
        # Each of them has met the deadline by itself, so a reward that is merely slow gets one for each.
        together = await self._part(rest, deadlines=len(rest))
        scores, extras = list(singly.scores), list(singly.extras)
        for number, score, extra in zip(rest, together.scores, together.extras, strict=True):
            scores[number], extras[number] = score, extra
        _, scored = _failed_and_scored(together.scores)
        return replace(together, scores=_blamed(scores, at_fault) if scored else scores, extras=extras)

    async def _with_causes(self, result: RewardResult) -> RewardResult:
        _, scored = _failed_and_scored(result.scores)
        doubted = [number for number, score in enumerate(result.scores) if is_unexplained(score)]
        if not doubted or not scored:
            return result
        if self._keeps_whole:
            failed, scored = _failed_and_scored((await self._part(range(len(result.scores)))).scores)
            repeated = [number for number in doubted if number in failed]
        else:
            failed, _ = _failed_and_scored((await self._singly(doubted)).scores)
            if repeated := [doubted[place] for place in failed]:
                _, scored = _failed_and_scored((await self._part(scored[:1])).scores)
        return replace(result, scores=_blamed(result.scores, repeated)) if scored else result

    async def _singly(self, numbers: Iterable[int]) -> RewardResult:
        return RewardResult.joined(await all_of([asyncio.create_task(self._part([number])) for number in numbers]))

    async def _part(self, numbers: Sequence[int], deadlines: int = 1) -> RewardResult:
        outcome = await self._attempt(self._call.only(*numbers), deadlines)
        return outcome if isinstance(outcome, RewardResult) else RewardResult.of([outcome] * len(numbers))

    async def _attempt(self, call: RewardRequest, deadlines: int = 1) -> RewardResult | Failure:
        outcome = await self._send(call, self._alone, deadlines)
        if isinstance(outcome, WorkerLost | Inconclusive):
            self._alone = True
            outcome = await self._send(call, True, deadlines)
        if isinstance(outcome, RewardResult):
            self._counts += outcome.counts
            return outcome
        return Failure(outcome.cause)


def is_unexplained(score: Score) -> bool:
    """Whether it is a failure that another try might mend."""
    return isinstance(score, Failure) and not score.by_text and not score.stops_the_run


async def all_of(tasks: list[asyncio.Task[Any]]) -> list[Any]:
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def _failed_and_scored(scores: Sequence[Score]) -> tuple[list[int], list[int]]:
    failed = [number for number, score in enumerate(scores) if isinstance(score, Failure)]
    return failed, [number for number in range(len(scores)) if number not in failed]


def _blamed(scores: Sequence[Score], numbers: Sequence[int]) -> list[Score]:
    return [
        replace(score, by_text=True)
        if number in numbers and isinstance(score, Failure) and not score.stops_the_run
        else score
        for number, score in enumerate(scores)
    ]
