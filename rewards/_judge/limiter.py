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
from .budget import Body, Send
from .client import PassingError
from .options import Endpoint, JudgeOptions
from .verdicts import NoVerdictError

log = logging.getLogger("grpo")

_FIRST_BACKOFF_S, _LONGEST_BACKOFF_S = 0.5, 15.0
_SEEMS_DOWN = 8  # errors in a row
_GIVEN_UP_S = 60  # for so long after giving up, requests fail at once


class _HeldError(Exception):
    pass


class EndpointLimiter:
    """Shared by every reward that asks the same model at the same URL. The strictest of their limits holds."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._max_in_flight, self._interval_s = endpoint.max_in_flight, 0.0
        self._turn, self._freed = asyncio.Lock(), asyncio.Event()
        self._in_flight = 0
        self._next_start = 0.0
        self._failing_since: float | None = None  # with no answer after it
        self._errors_in_a_row = 0
        self._probe: asyncio.Task[None] | None = None
        self._given_up = (-math.inf, "")

    def limit_to(self, endpoint: Endpoint) -> None:
        self._max_in_flight = min(self._max_in_flight, endpoint.max_in_flight)
        self._interval_s = max(self._interval_s, 60 / (endpoint.requests_per_minute or math.inf))

    async def ask(self, send: Send, body: Body, options: JudgeOptions) -> Body:
        """A request fails alone only on a try that follows proof that the judge answers others."""
        tries = errors = 0
        last_try = False
        while True:
            try:
                return await self._try(send, body, options)
            except _HeldError:
                await self._until_it_answers(send, body, options)
            except PassingError as error:
                tries, errors = tries + 1, errors + (not error.rate_limit)
                if last_try:
                    self._answered()  # or the next error, hours later, would seem a long outage
                    cause = f"the judge failed on it {tries} times, last with {error}"
                    raise NoVerdictError(cause, by_text=bool(error.if_general)) from None
                last_try = errors >= options.retries or self._patience_left(options) <= 0 or bool(error.if_general)
                if last_try or self._errors_in_a_row >= _SEEMS_DOWN:
                    await self._until_it_answers(send, body, options)
                if error.retry_after_s is None:
                    await asyncio.sleep(_backoff(tries - 1))

    async def _until_it_answers(self, send: Send, like: Body, options: JudgeOptions) -> None:
        """One short request is repeated, and all others are held."""
        if self._failing_since is not None and not self._is_probing:
            hello = like | {"messages": [{"role": "user", "content": "Say OK."}]}
            hello.pop("response_format", None)
            self._probe = asyncio.create_task(self._keep_trying(send, hello, options))
        if self._probe and self._is_probing:
            await asyncio.shield(self._probe)

    @property
    def _is_probing(self) -> bool:
        return bool(self._probe and not self._probe.done())

    async def _keep_trying(self, send: Send, hello: Body, options: JudgeOptions) -> None:
        for tries in itertools.count():
            try:
                await self._try(send, hello, options)
                return
            except NoVerdictError:  # a refusal is an answer too
                return
            except PassingError as error:
                if (left := self._patience_left(options)) <= 0 or error.if_general:
                    raise self._give_up(error, options) from None
                if not tries:
                    log.warning("The judge %s fails with %s. Waiting up to %.0f s more.", self._endpoint, error, left)
                await asyncio.sleep(min(left, _backoff(tries)))

    async def _try(self, send: Send, body: Body, options: JudgeOptions) -> Body:
        async with self._slot():
            try:
                reply = await send(body)
            except NoVerdictError:
                self._answered()
                raise
            except TimeoutError:
                raise self._failed(
                    PassingError(f"no reply within timeout_s ({options.timeout_s:g} s)"), options
                ) from None
            except PassingError as error:
                raise self._failed(error, options) from None
        self._answered()
        return reply

    def _answered(self) -> None:
        self._failing_since, self._errors_in_a_row = None, 0

    def _failed(self, error: PassingError, options: JudgeOptions) -> Exception:
        self._failing_since = self._failing_since or time.monotonic()
        self._errors_in_a_row += not error.rate_limit
        if (error.retry_after_s or 0) > max(self._patience_left(options), _LONGEST_BACKOFF_S):
            return self._give_up(error, options)
        if error.rate_limit or error.retry_after_s is not None:  # it means every request, not this one
            pause = _FIRST_BACKOFF_S if error.retry_after_s is None else max(error.retry_after_s, 0.05)
            self._next_start = max(self._next_start, time.monotonic() + pause)
        return error

    @asynccontextmanager
    async def _slot(self) -> AsyncIterator[None]:
        async with self._turn:
            while True:
                if time.monotonic() - self._given_up[0] < _GIVEN_UP_S:
                    raise Unavailable(self._given_up[1])
                if self._is_probing and asyncio.current_task() is not self._probe:
                    raise _HeldError
                if self._in_flight >= self._max_in_flight:
                    self._freed.clear()
                    await self._freed.wait()
                elif (wait := self._next_start - time.monotonic()) > 0:
                    await asyncio.sleep(wait)
                else:
                    break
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
        message = error.if_general or (
            f"the judge {self._endpoint} is out of reach for longer than args.outage_wait_s "
            f"({options.outage_wait_s:g} s): it fails with {error}{asks}. Bring it back, or wait longer"
        )
        self._given_up = (time.monotonic(), message)
        return Unavailable(message)


def _backoff(tries: int) -> float:
    return min(_LONGEST_BACKOFF_S, _FIRST_BACKOFF_S * 2 ** min(tries, 10)) * random.uniform(0.5, 1)
