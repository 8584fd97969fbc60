"""The way to one judge: its limits, retries, and telling a bad request from an outage."""

import asyncio
import itertools
import logging
import math
import random
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from .._failure import Unavailable
from .account import Body, Send
from .client import PassingError
from .options import Endpoint, JudgeOptions
from .verdicts import NoVerdictError

log = logging.getLogger("grpo")

_FIRST_BACKOFF_S, _LONGEST_BACKOFF_S = 0.5, 15.0
_GIVEN_UP_S = 60  # for so long after giving up, requests fail at once


class Line:
    """Shared by every reward that asks the same model at the same URL. The strictest of their limits holds."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._max_in_flight, self._interval_s = endpoint.max_in_flight, 0.0
        self._turn, self._freed = asyncio.Lock(), asyncio.Event()
        self._in_flight = 0
        self._next_start = 0.0
        self._failing_since: float | None = None  # with no answer after it
        self._probe: asyncio.Task[None] | None = None
        self._given_up = (-math.inf, "")

    def limit_to(self, endpoint: Endpoint) -> None:
        self._max_in_flight = min(self._max_in_flight, endpoint.max_in_flight)
        self._interval_s = max(self._interval_s, 60 / (endpoint.requests_per_minute or math.inf))

    async def ask(self, send: Send, body: Body, options: JudgeOptions) -> Body:
        """A request fails alone only on a try that follows proof that the judge answers others."""
        errors, last_try = 0, False
        for tries in itertools.count():
            try:
                return await self._try(send, body, options)
            except PassingError as error:
                if last_try:
                    self._failing_since = None  # or the next error, hours later, would seem a long outage
                    raise NoVerdictError(f"the judge failed on it {tries + 1} times, last with {error}") from None
                errors += not error.rate_limit
                last_try = errors >= options.retries or self._patience_left(options) <= 0
                if error.retry_after_s is None:
                    await asyncio.sleep(_backoff(tries))
                if last_try:
                    await self._until_it_answers(send, body, options)
        raise AssertionError

    async def _until_it_answers(self, send: Send, like: Body, options: JudgeOptions) -> None:
        if self._failing_since is None:
            return
        if not self._probe or self._probe.done():
            hello = like | {"messages": [{"role": "user", "content": "Say OK."}]}
            hello.pop("response_format", None)
            self._probe = asyncio.create_task(self._keep_trying(send, hello, options))
        await asyncio.shield(self._probe)

    async def _keep_trying(self, send: Send, hello: Body, options: JudgeOptions) -> None:
        for tries in itertools.count():
            try:
                await self._try(send, hello, options)
                return
            except NoVerdictError:  # a refusal is an answer too
                return
            except PassingError as error:
                if (left := self._patience_left(options)) <= 0:
                    raise self._give_up(error, options) from None
                if not tries:
                    log.warning("The judge %s fails with %s. Waiting up to %.0f s more.", self._endpoint, error, left)
                await asyncio.sleep(min(left, _backoff(tries)))

    async def _try(self, send: Send, body: Body, options: JudgeOptions) -> Body:
        async with self._slot():
            try:
                reply = await send(body)
            except NoVerdictError:
                self._failing_since = None
                raise
            except TimeoutError:
                self._failing_since = self._failing_since or time.monotonic()
                raise PassingError(f"no reply within timeout_s ({options.timeout_s:g} s)") from None
            except PassingError as error:
                self._failing_since = self._failing_since or time.monotonic()
                if (error.retry_after_s or 0) > max(self._patience_left(options), _LONGEST_BACKOFF_S):
                    raise self._give_up(error, options) from None
                if error.rate_limit or error.retry_after_s is not None:  # it means every request, not this one
                    pause = _FIRST_BACKOFF_S if error.retry_after_s is None else max(error.retry_after_s, 0.05)
                    self._next_start = max(self._next_start, time.monotonic() + pause)
                raise
        self._failing_since = None
        return reply

    @asynccontextmanager
    async def _slot(self) -> AsyncIterator[None]:
        async with self._turn:
            while self._in_flight >= self._max_in_flight:
                self._freed.clear()
                await self._freed.wait()
            while time.monotonic() - self._given_up[0] > _GIVEN_UP_S:
                if (wait := self._next_start - time.monotonic()) <= 0:
                    break
                await asyncio.sleep(wait)
            else:
                raise Unavailable(self._given_up[1])
            self._next_start = time.monotonic() + self._interval_s  # evenly, because servers count seconds too
            self._in_flight += 1
        try:
            yield
        finally:
            self._in_flight -= 1
            self._freed.set()

    def _patience_left(self, options: JudgeOptions) -> float:
        now = time.monotonic()
        return options.outage_wait_s - (now - (self._failing_since or now))

    def _give_up(self, error: PassingError, options: JudgeOptions) -> Unavailable:
        asks = f" and asks for a pause of {error.retry_after_s:.0f} s" if error.retry_after_s else ""
        message = (
            f"the judge {self._endpoint} is out of reach for longer than args.outage_wait_s "
            f"({options.outage_wait_s:g} s): it fails with {error}{asks}. Bring it back, or wait longer"
        )
        self._given_up = (time.monotonic(), message)
        return Unavailable(message)


def _backoff(tries: int) -> float:
    return min(_LONGEST_BACKOFF_S, _FIRST_BACKOFF_S * 2 ** min(tries, 10)) * random.uniform(0.5, 1)
