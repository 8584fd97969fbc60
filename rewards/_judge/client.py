"""One request to an OpenAI-compatible server, and what its errors mean."""

import asyncio
import json
import math
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

from .._failure import Unavailable
from .budget import Body
from .options import Endpoint
from .verdicts import NoVerdictError

_FIXES = {
    401: "Check the key",
    402: "Check the account's credit",
    403: "Check the key's permissions",
    404: "Check model, and that base_url ends as the server's documents say, usually in /v1",
}
_SHORTEST_KEY = 8
_BAD_REQUEST = (400, 413, 422)
_ABOUT_THE_TEXT = re.compile(
    r"content.?(?:filter|policy|management)|invalid_prompt|context.(?:length|size|window)|too long", re.IGNORECASE
)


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
        self._headers = _headers(endpoint, self._key or "none")
        self._http: Any = None
        self._requests = 0

    async def send(self, body: Body) -> Body:
        self._http = http = self._http or self._connect()
        self._requests += 1
        try:
            response = await http.post(f"{self._endpoint.url}/chat/completions", json=body)
        except Exception as error:  # the transport lets some of aiohttp's own errors through
            raise PassingError(f"no connection ({self._quoted(str(error.__cause__ or error))})") from None
        finally:
            self._requests -= 1
            if not self._requests:
                self._http = None
                await asyncio.shield(http.aclose())
        if not response.is_success:
            raise self._meaning(response.status_code, response.text, response.headers)
        text = self._without_key(response.content.decode(errors="replace"))
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            reply = json.loads(text)
            if isinstance(choice := reply["choices"][0], dict):
                if choice.get("finish_reason") == "error":
                    raise PassingError(f"a reply that broke off ({self._quoted(text)})")
                return reply
        raise PassingError(f"a reply that is no chat completion ({self._quoted(text)})")

    def _connect(self) -> Any:
        import httpx2
        import openai

        # The default transport slows down with hundreds of connections, so this uses aiohttp, with no limit of its own.
        return openai.DefaultAioHttpClient(
            limits=httpx2.Limits(max_connections=2**16),
            timeout=None,
            headers=self._headers,
            # On a redirect to another origin, httpx drops the key but would pass on OpenAI's other headers.
            follow_redirects=not self._endpoint.is_openai,
        )

    def _meaning(self, status: int, text: str, headers: Mapping[str, str]) -> Exception:
        cause = f"HTTP {status} ({self._quoted(text)})"
        if status in _BAD_REQUEST and ("response_format" in text or "json_schema" in text):
            return NoVerdictError(f"the judge answers {cause}; set args.structured to false")
        if status == 413 or (status in _BAD_REQUEST and _ABOUT_THE_TEXT.search(text)):
            return NoVerdictError(f"the judge answers {cause}", by_text=True)
        if status == 429 and "insufficient_quota" in text:
            status = 402
        if status in (408, 409, 429) or status >= 500:
            return PassingError(cause, retry_after_s(headers), rate_limit=status == 429)
        message = f"the judge {self._endpoint} answers {cause}. {self._fix(status)}"
        # A filter may forbid one text, and a resumed run would meet that text again. Only another request tells.
        return PassingError(cause, if_general=message) if status in (403, *_BAD_REQUEST) else Unavailable(message)

    def _fix(self, status: int) -> str:
        if status in (401, 403) and not self._key:
            return "No key was sent. Name the place of this host's key in args.api_key_env or args.api_key_file"
        if status in _BAD_REQUEST:
            return "It refuses every request: check the account, and args.request_args"
        return _FIXES.get(status, _FIXES[404])

    def _quoted(self, text: str) -> str:
        return " ".join(self._without_key(text).split())[:200] or "empty"

    def _without_key(self, text: str) -> str:
        """Servers repeat a wrong key in their errors. A very short one is a placeholder, and part of other words."""
        return text.replace(self._key, "***") if self._key and len(self._key) >= _SHORTEST_KEY else text


def _headers(endpoint: Endpoint, key: str) -> dict[str, str]:
    """OpenAI's own client adds an organisation, a project and custom headers from the environment, for any host."""
    import openai

    authorization = {"Authorization": f"Bearer {key}"}
    if not endpoint.is_openai:
        return authorization
    with openai.OpenAI(api_key=key, base_url=endpoint.url, default_headers=authorization) as client:
        return {name: value for name, value in client.default_headers.items() if isinstance(value, str)}


def retry_after_s(headers: Mapping[str, str]) -> float | None:
    """`Retry-After` is seconds or a date. OpenAI adds a header in milliseconds."""
    for name, unit in (("retry-after-ms", 1e-3), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            if 0 <= (seconds := float(headers[name]) * unit) < math.inf:
                return seconds
    with suppress(KeyError, ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return None
