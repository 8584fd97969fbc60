"""The budget of calls and tokens that a judge may spend."""

import asyncio
import json
from collections import Counter
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from .._failure import Unavailable
from .options import JudgeOptions
from .store import Memory, Store

JsonBody = dict[str, Any]
Send = Callable[[JsonBody], Awaitable[JsonBody]]

_CHARACTERS_PER_TOKEN = 3
_RECHECK_S = 0.05


class SpendBudget:
    """Charges an estimate before each request is sent, so that neither a crash nor concurrency can overspend."""

    def __init__(self, store: Store | Memory) -> None:
        self._store = store
        self._unsettled = 0

    async def send_charged(self, send: Send, options: JudgeOptions, counts: Counter[str], body: JsonBody) -> JsonBody:
        """Send one request, and then correct the charge to what the server reports."""
        name = options.name
        estimate = len(json.dumps(body["messages"])) // _CHARACTERS_PER_TOKEN + body.get("max_tokens", 0)
        while not await self._store.spend(name, 1, estimate, partial(_has_room, options)):
            if not self._unsettled:
                limits = options.model_dump(include={"budget_calls", "budget_tokens"}, exclude_none=True)
                described = ", ".join(f"args.{option} is {value}" for option, value in limits.items())
                raise Unavailable(f"the judge's budget is spent ({described}). Raise it to continue")
            await asyncio.sleep(_RECHECK_S)  # A request in flight may cost less than its estimate.
        self._unsettled += 1
        counts["calls"] += 1
        calls, tokens = 0, 0  # A server does not charge for an error.
        try:
            reply = await send(body)
            calls, tokens = 1, _tokens_used(reply, estimate)
            return reply
        except (TimeoutError, asyncio.CancelledError):  # The server may still finish the request.
            calls, tokens = 1, estimate
            raise
        finally:
            counts["tokens"] += tokens
            try:
                await self._store.spend(name, calls - 1, tokens - estimate)
            finally:
                self._unsettled -= 1


def _has_room(options: JudgeOptions, calls: int, tokens: int) -> bool:
    limits = ((calls, options.budget_calls), (tokens, options.budget_tokens))
    return all(limit is None or spent < limit for spent, limit in limits)


def _tokens_used(reply: JsonBody, estimate: int) -> int:
    usage = reply["usage"] if isinstance(reply.get("usage"), dict) else {}
    for keys in (["total_tokens"], ["prompt_tokens", "completion_tokens"]):
        parts = [usage.get(key, -1) for key in keys]
        if all(type(part) is int and 0 <= part < 2**32 for part in parts):
            return sum(parts)
    return estimate
