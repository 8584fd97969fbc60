"""The options of `judge`, and of each endpoint that it asks."""

import os
import re
from pathlib import Path
from typing import Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from .._options import Options

_OPENAI_KEY_VARIABLE = "OPENAI_API_KEY"
_RESERVED_FIELDS = {"model", "messages", "n", "stream"}


class Endpoint(Options):
    """One model that gives verdicts. Without `base_url`, the run serves it."""

    model: str | None = None
    base_url: str | None = None
    api_key_env: str | None = None
    api_key_file: str | None = None
    max_in_flight: PositiveInt = 64
    requests_per_minute: PositiveFloat | None = None
    structured: bool = True
    request_args: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _validate_no_literal_api_key(cls, values: Any) -> Any:
        if isinstance(values, dict) and "api_key" in values:
            raise ValueError("api_key would be saved with the config. Name its place in api_key_env or api_key_file")
        return values

    @model_validator(mode="after")
    def _validate_endpoint(self) -> Self:
        if self.base_url is not None:
            url = urlsplit(self.base_url)
            if url.scheme not in ("http", "https") or not url.hostname or url.port == 0:
                raise ValueError("base_url should start with http:// or https://, as in http://localhost:8000/v1")
            if url.username or url.password or url.query:
                raise ValueError("base_url would be saved with the config. Remove its credentials and query")
        if self.api_key_env and self.api_key_file:
            raise ValueError("give api_key_env or api_key_file, not both")
        if self.api_key_env is not None and not re.fullmatch(r"[A-Za-z_]\w*", self.api_key_env):
            raise ValueError("api_key_env should be the name of a variable, not the key")
        if own := _RESERVED_FIELDS & self.request_args.keys():
            raise ValueError(f"request_args cannot set {own.pop()!r}; remove it")
        return self

    @property
    def url(self) -> str:
        return (self.base_url or "").rstrip("/")

    @property
    def is_openai(self) -> bool:
        """Whether the host may get the environment's OpenAI credentials. Without TLS, others could read them."""
        url = urlsplit(self.url)
        return (url.scheme, url.hostname, url.port or 443) == ("https", "api.openai.com", 443)

    @property
    def key_variable(self) -> str | None:
        if self.api_key_file:
            return None
        return self.api_key_env or (_OPENAI_KEY_VARIABLE if self.is_openai else None)

    def read_api_key(self) -> str | None:
        """Return the API key for this host, or None if it has none. A local server does not need one."""
        if self.api_key_file:
            place, key = f"the file {self.api_key_file}", read_text(self.api_key_file, "api_key_file").strip()
        else:
            name = str(self.key_variable)
            place = f"the variable {name if name.isupper() else 'that api_key_env names'}"  # It may be a pasted key.
            key = os.environ.get(self.key_variable or "", "").strip()
        if not key and (self.api_key_file or self.api_key_env):
            raise ValueError(f"{place} holds no key. Put the judge's key there")
        if not re.fullmatch(r"[!-~]*", key):
            raise ValueError(f"{place} holds spaces or other characters that no key has. Leave only the key in it")
        return key or None

    def __str__(self) -> str:
        return f"{self.model} at {self.base_url}" if self.base_url else str(self.model)


class JudgeOptions(Endpoint):
    judges: list[Endpoint] | None = Field(default=None, min_length=1)  # Each overrides the options of `Endpoint`.
    rubric: str | None = None
    rubric_file: str | None = None
    verdict: Literal["score", "yes_no", "probability"] = "score"
    scale: list[float] = Field(default=[0, 10], min_length=2, max_length=2)
    samples: PositiveInt = 1
    temperature: NonNegativeFloat | None = None
    max_tokens: PositiveInt = 512

    timeout_s: PositiveFloat = 60.0
    retries: PositiveInt = 3
    outage_wait_s: NonNegativeFloat = 120.0
    budget_calls: NonNegativeInt | None = None
    budget_tokens: NonNegativeInt | None = None

    name: str = "judge"
    folder: str | None = None
    cache: str | bool = True

    @model_validator(mode="after")
    def _validate_judge(self) -> Self:
        if bool(self.rubric and self.rubric.strip()) == bool(self.rubric_file):
            raise ValueError("give either rubric or rubric_file: the text that tells the judge what to look for")
        for endpoint in self.endpoints():
            if not endpoint.model:
                raise ValueError("give model: its name at base_url, or a Hub id for the run to serve")
            if not endpoint.base_url and (endpoint.api_key_env or endpoint.api_key_file or endpoint.request_args):
                raise ValueError(f"{endpoint.model} has a key or request_args, but no base_url. Add that")
        if self.scale[0] >= self.scale[1]:
            raise ValueError("scale should be [lowest, highest]")
        unused = {"score": set(), "yes_no": {"scale"}, "probability": {"scale", "samples", "temperature", "max_tokens"}}
        if ignored := unused[self.verdict] & self.model_fields_set:
            raise ValueError(f"{ignored.pop()} has no effect with verdict: {self.verdict}; remove it")
        if self.samples > 1 and self.temperature == 0:
            raise ValueError("samples at temperature 0 are all alike; raise temperature or remove samples")
        return self

    def endpoints(self) -> list[Endpoint]:
        """Return each judge of the panel, with the shared options filled in."""
        common = {name: getattr(self, name) for name in Endpoint.model_fields}
        endpoints = []
        for judge in self.judges or [Endpoint()]:
            own = judge.model_dump(exclude_unset=True)
            if own.keys() & {"base_url", "api_key_env", "api_key_file"}:  # Another URL never inherits an API key.
                own = {"api_key_env": None, "api_key_file": None} | own
            endpoints.append(Endpoint.read(common | own))
        return endpoints


def read_text(path: str, option: str) -> str:
    try:
        return Path(path).expanduser().read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ValueError(f"cannot read {option} {path}: {error.strerror}. Check the path") from None
    except UnicodeDecodeError:
        raise ValueError(f"{option} {path} is not UTF-8. Save it as UTF-8") from None
