"""What every judge on one event loop shares: lines, files, accounts and the requests under way."""

import asyncio
import hashlib
import json
from collections import Counter
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from .budget import Body, Send, SpendBudget
from .client import Client
from .limiter import EndpointLimiter
from .options import Endpoint, JudgeOptions
from .store import Memory, Store
from .verdicts import read_verdict

_desks: dict[asyncio.AbstractEventLoop, "JudgeSession"] = {}


@dataclass(frozen=True)
class Question:
    options: JudgeOptions
    endpoint: Endpoint
    body: Body
    sample: int
    completion: str

    @property
    def key(self) -> str:
        """Part of the cache's format."""
        parts = [self.endpoint.url, self.body, self.sample]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def current_desk() -> "JudgeSession":
    for ended in [loop for loop in _desks if loop.is_closed()]:
        del _desks[ended]
    return _desks.setdefault(asyncio.get_running_loop(), JudgeSession())


def files(options: JudgeOptions) -> tuple[Path | None, Path | None]:
    """Where the spending is kept, and where the verdicts are.

    No file is assumed: a URL and a name do not say which model answers, so only the user knows how long verdicts hold.
    """
    own = Path(options.folder, "judge.sqlite").expanduser() if options.folder else None
    return own, Path(options.cache).expanduser() if isinstance(options.cache, str) else own if options.cache else None


class JudgeSession:
    def __init__(self) -> None:
        self._lines: dict[tuple[str, str | None], EndpointLimiter] = {}
        self._clients: dict[tuple[str | None, ...], Client] = {}
        self._accounts: dict[tuple[Path | None, str], SpendBudget] = {}
        self._store = cache(Store)
        self._under_way: dict[str, asyncio.Task[float]] = {}

    async def verdict(self, question: Question, served_by: Send | None, memory: Memory, counts: Counter[str]) -> float:
        key = question.key
        if key in self._under_way:
            score = await asyncio.shield(self._under_way[key])
            counts["cache_hits"] += 1
            return score
        task = self._under_way[key] = asyncio.create_task(self._obtain(question, key, served_by, memory, counts))
        task.add_done_callback(lambda _: self._under_way.pop(key))
        return await asyncio.shield(task)

    async def _obtain(
        self, question: Question, key: str, served_by: Send | None, memory: Memory, counts: Counter[str]
    ) -> float:
        options, endpoint = question.options, question.endpoint
        ledger, cache_file = files(options)
        verdicts = self._store(cache_file) if cache_file else memory
        line = self._line(endpoint)
        if options.cache and (score := await verdicts.verdict(key)) is not None:
            counts["cache_hits"] += 1
            return score

        async def send(body: Body) -> Body:
            if served_by:  # its queue is the run's own, and waiting in it is no fault
                return await served_by(body | {"seed": question.sample})
            async with asyncio.timeout(options.timeout_s):
                return await self._client(endpoint).send(body)

        spending = self._store(ledger) if ledger else Memory()
        account = self._accounts.setdefault((ledger, options.name), SpendBudget(spending))
        reply = await line.ask(partial(account.pay_for, send, options, counts), question.body, options)
        score = read_verdict(reply["choices"][0], options, question.completion)
        if options.cache:
            await verdicts.keep(key, score)
        return score

    def _line(self, endpoint: Endpoint) -> EndpointLimiter:
        line = self._lines.setdefault((endpoint.url, endpoint.model), EndpointLimiter(endpoint))
        line.limit_to(endpoint)
        return line

    def _client(self, endpoint: Endpoint) -> Client:
        identity = (endpoint.url, endpoint.model, endpoint.key_variable, endpoint.api_key_file)
        if identity not in self._clients:
            self._clients[identity] = Client(endpoint)
        return self._clients[identity]
