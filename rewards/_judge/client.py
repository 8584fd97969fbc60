"""One request to an OpenAI-compatible server, and what its errors mean."""

import asyncio
import json
import math
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

from .._failure import Unavailable
from .account import Body
from .options import Endpoint
from .verdicts import NoVerdictError

_FIXES = {
    401: "Check the key",
    402: "Check the account's credit",
    403: "Check the key's permissions",
    404: "Check model, and that base_url ends as the server's documents say, usually in /v1",
}
_SHORTEST_KEY = 8
_REFUSES_THIS_REQUEST = (400, 413, 422)


class PassingError(Exception):
    """Worth another try."""

    def __init__(
        self, cause: str, retry_after_s: float | None = None, rate_limit: bool = False, if_general: str = ""
    ) -> None:
        super().__init__(cause)
        self.if_general = if_general  # why to stop at once, if every request gets this error
        self.retry_after_s, self.rate_limit = retry_after_s, rate_limit


class Client:
    """Holds connections only while it has requests, so there is nothing to close."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint, self._key = endpoint, endpoint.key()
        self._openai: Any = None
        self._requests = 0

    async def send(self, body: Body) -> Body:
        import openai

        self._openai = client = self._openai or self._connect()
        self._requests += 1
        try:
            # `post` skips the typed method's walk over the body, which costs more than the request.
            data = await client.post("/chat/completions", body=body, cast_to=bytes)
        except openai.APIStatusError as error:
            raise self._meaning(error.status_code, error.response.text, error.response.headers) from None
        except Exception as error:  # the transport lets some of aiohttp's own errors through
            raise PassingError(f"no connection ({self._quoted(str(error.__cause__ or error))})") from None
        finally:
            self._requests -= 1
            if not self._requests:
                self._openai = None
                await asyncio.shield(client.close())
        text = self._without_key(data.decode(errors="replace"))
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            reply = json.loads(text)
            if isinstance(reply["choices"][0], dict):
                return reply
        raise PassingError(f"a reply that is no chat completion ({self._quoted(text)})")

    def _connect(self) -> Any:
        import httpx2
        import openai

        # aiohttp, because the default transport slows down with hundreds of connections. `Line` does the limiting.
        http = openai.DefaultAioHttpClient(limits=httpx2.Limits(max_connections=2**16))
        return openai.AsyncOpenAI(
            base_url=self._endpoint.base_url, api_key=self._key or "none", max_retries=0, timeout=None, http_client=http
        )

    def _meaning(self, status: int, text: str, headers: Mapping[str, str]) -> Exception:
        cause = f"HTTP {status} ({self._quoted(text)})"
        if status in _REFUSES_THIS_REQUEST:
            advice = "; set args.structured to false" if "response_format" in text or "json_schema" in text else ""
            return NoVerdictError(f"the judge answers {cause}{advice}")
        if status == 429 and "insufficient_quota" in text:
            status = 402
        if status in (408, 409, 429) or status >= 500:
            return PassingError(cause, retry_after_s(headers), rate_limit=status == 429)
        message = f"the judge {self._endpoint} answers {cause}. {_FIXES.get(status, _FIXES[404])}"
        # A filter may forbid one text, and a resumed run would meet that text again.
        return PassingError(cause, if_general=message) if status == 403 else Unavailable(message)

    def _quoted(self, text: str) -> str:
        return " ".join(self._without_key(text).split())[:200] or "empty"

    def _without_key(self, text: str) -> str:
        """Servers repeat a wrong key in their errors. A very short one is a placeholder, and part of other words."""
        return text.replace(self._key, "***") if self._key and len(self._key) >= _SHORTEST_KEY else text


def retry_after_s(headers: Mapping[str, str]) -> float | None:
    """`Retry-After` is seconds or a date. OpenAI adds a header in milliseconds."""
    for name, unit in (("retry-after-ms", 1e-3), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            if 0 <= (seconds := float(headers[name]) * unit) < math.inf:
                return seconds
    with suppress(KeyError, ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return None
