"""Getting one reward's scores for one group: retrying, and finding out which failures the text causes."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from actors.scoring.calls import Failure, Inconclusive, Outcome, RewardRequest, RewardResult, Score

# The arguments are the request, whether it has to run alone in its worker, and how many deadlines it may take.
Send = Callable[[RewardRequest, bool, int], Awaitable[Outcome]]


class FailureSearch:
    """Scores one group, and blames a failure on the text only if there is evidence for it.

    The reward must fail on that text again, and afterwards still score another completion. Without the second test,
    an outage that begins in the middle of a group would be blamed on the text.
    """

    def __init__(self, send: Send, call: RewardRequest, keeps_whole: bool) -> None:
        """`keeps_whole` is for a reward that must never get a part of its group."""
        self._send, self._call, self._keeps_whole = send, call, keeps_whole
        self._alone = False  # once a call has had to run alone in its worker, so do all later calls
        self._counts: list[tuple[str, float]] = []  # from every call, because each may have cost money

    async def result(self, needs_causes: bool) -> RewardResult:
        """Score the group. Without `needs_causes`, no calls are spent on finding the cause of a NaN."""
        outcome = await self._attempt(self._call)
        count = len(self._call.completions)
        if isinstance(outcome, RewardResult):
            result = await self._with_causes(outcome) if needs_causes else outcome
        elif count == 1 or self._keeps_whole:
            result = RewardResult.of([outcome] * count)
        else:
            result = await self._without_those_at_fault()
        return replace(result, counts=self._counts)

    async def _without_those_at_fault(self) -> RewardResult:
        """Find the failing completions one by one, then score the rest together, as a reward may compare them."""
        singly = await self._singly(range(len(self._call.completions)))
        at_fault, rest = _failed_and_scored(singly.scores)
        if not rest:
            return singly
        # Each of the rest met the deadline alone, so together they get one deadline per completion.
        together = await self._part(rest, deadlines=len(rest))
        scores, extras = list(singly.scores), list(singly.extras)
        for number, score, extra in zip(rest, together.scores, together.extras, strict=True):
            scores[number], extras[number] = score, extra
        _, scored = _failed_and_scored(together.scores)
        return replace(together, scores=_blamed(scores, at_fault) if scored else scores, extras=extras)

    async def _with_causes(self, result: RewardResult) -> RewardResult:
        """Retry the completions that scored NaN, and blame the text of those that fail again."""
        _, scored = _failed_and_scored(result.scores)
        doubted = [number for number, score in enumerate(result.scores) if is_unexplained(score)]
        if not doubted or not scored:
            return result
        if self._keeps_whole:
            failed, scored = _failed_and_scored((await self._part(range(len(result.scores)))).scores)
            repeated = [number for number in doubted if number in failed]
        else:
            failed, _ = _failed_and_scored((await self._singly(doubted)).scores)
            repeated = [doubted[place] for place in failed]
            if repeated:
                _, scored = _failed_and_scored((await self._part(scored[:1])).scores)
        return replace(result, scores=_blamed(result.scores, repeated)) if scored else result

    async def _singly(self, numbers: Iterable[int]) -> RewardResult:
        return RewardResult.joined(await all_of([asyncio.create_task(self._part([number])) for number in numbers]))

    async def _part(self, numbers: Sequence[int], deadlines: int = 1) -> RewardResult:
        outcome = await self._attempt(self._call.only(*numbers), deadlines)
        return outcome if isinstance(outcome, RewardResult) else RewardResult.of([outcome] * len(numbers))

    async def _attempt(self, call: RewardRequest, deadlines: int = 1) -> RewardResult | Failure:
        outcome = await self._send(call, self._alone, deadlines)
        if isinstance(outcome, Inconclusive):
            self._alone = True
            outcome = await self._send(call, True, deadlines)
        if isinstance(outcome, RewardResult):
            self._counts += outcome.counts
            return outcome
        return Failure(outcome.cause)


def is_unexplained(score: Score) -> bool:
    """Whether the score is a failure that another try might mend."""
    return isinstance(score, Failure) and not score.by_text and not score.stops_the_run


async def all_of(tasks: list[asyncio.Task[Any]]) -> list[Any]:
    """Like `asyncio.gather`, but if one task fails, the others are cancelled."""
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def _failed_and_scored(scores: Sequence[Score]) -> tuple[list[int], list[int]]:
    failed = [number for number, score in enumerate(scores) if isinstance(score, Failure)]
    return failed, [number for number in range(len(scores)) if number not in failed]


def _blamed(scores: Sequence[Score], numbers: Sequence[int]) -> list[Score]:
    blamed = list(scores)
    for number in numbers:
        score = scores[number]
        if isinstance(score, Failure) and not score.stops_the_run:
            blamed[number] = replace(score, by_text=True)
    return blamed
