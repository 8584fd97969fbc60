"""What an episode asks of its environment, and the contract of the places where that runs."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from actors.environments.instances import InstanceLimit
from actors.errors import RunError


@dataclass(frozen=True)
class Call:
    """One thing for a host to do."""

    kind: Literal["create", "reset", "tool", "get_reward", "close"]
    name: str | None = None  # the tool's, or for `create` the environment's
    arguments: Any = field(default_factory=dict)  # for a tool, whatever the model wrote
    instance: int | None = None
    seed: int = 0
    is_training: bool = False


@dataclass(frozen=True)
class Outcome:
    """A tool's result or `reset`'s as text, or what `get_reward` returned as `{class name: score}`."""

    value: Any = None
    error: str | None = None  # the exception's own text, which is what the model reads
    cause: str = ""  # the error with its type and place, for the user
    stops_the_run: bool = False
    was_async: bool = False

    def raise_if_it_stops_the_run(self, who: str) -> None:
        if self.stops_the_run:
            raise RunError(f"{who} cannot go on: {self.cause}.")


@dataclass(frozen=True)
class Sources:
    """The user's code, as callables or as names such as `file.py:name`."""

    tools: list[Any]
    factories: Mapping[str | None, Any]  # by name; a single environment has none


class EpisodeLostError(Exception):
    """The episode cannot go on from where it is, but it can start again."""

    def __init__(self, cause: str, call: Call | None = None, is_bystander: bool = False) -> None:
        super().__init__(cause)
        self.call = call  # its own, if one was running
        self.is_bystander = is_bystander  # another episode's call is at fault


class Lease(Protocol):
    """One try at an episode, with the instance that it has to itself."""

    environment: Callable[[], Any] | None  # for rewards; None if there are only plain tools

    async def start(self, call: Call) -> Awaitable[Outcome]:
        """Returns when a plain call has ended, or an async one has begun. Either step raises EpisodeLostError."""

    async def check(self, pings: bool) -> None:
        """Raises EpisodeLostError if the instance is gone. Without `pings`, the worker is not asked."""

    def release(self, reusable: bool) -> None: ...


class Environments(Protocol):
    limit: InstanceLimit | None  # the user's, which holds for all runs that share these environments

    async def lease(self, name: str | None, alone: bool) -> Lease:
        """Calls of a lease that is `alone` run while their worker does nothing else."""
