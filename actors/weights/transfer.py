"""What a weight transport implements, and what it may ask of the learners and the generators.

These are protocols because `learning/` and `generation/` lie above this package, so it cannot import them.
"""

from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from actors.types import PolicyVersion

T = TypeVar("T")
AnyReceiver = TypeVar("AnyReceiver", bound="Receiver")


class Transfer(Protocol):
    """One version's weights, once they have left the learners. It is kept for as long as requests may need it."""

    policy: PolicyVersion

    def candidates(self, generators: list[AnyReceiver]) -> list[AnyReceiver]:
        """Those of the generators that are up which should get this version's requests."""

    async def catch_up(self, generator: "Receiver") -> None:
        """Load this version into a generator that lacks it, which may be new. Called before every chunk of requests."""

    async def delivered(self) -> None:
        """Wait for the copies and the calls of `catch_up` that are under way."""


class LearnerSide(Protocol):
    def send_weights(self, sender: Callable[[Any], Iterator[T]]) -> AsyncIterator[T]:
        """Call `sender` with the `Learner` on every rank, and pass on what it yields on rank 0."""


class GeneratorSide(Protocol):
    def receivers(self, policy: PolicyVersion) -> list[Any]:
        """A `Receiver` for each generator that is up, to send this version to."""

    async def until_updatable(self) -> None:
        """Where weights change under running requests, wait for the requests that have to keep their version."""

    def switch_to(self, transfer: Transfer) -> None:
        """Serve later requests with these weights."""


class Receiver(Protocol):
    async def call(self, method: str, *arguments: Any) -> Any:
        """Call a method of the generator's actor. Raises `GeneratorLostError` if the generator has died."""

    def lose(self, because: str) -> "GeneratorLostError":
        """End the generator, so that it is replaced."""


@dataclass(frozen=True)
class Rendezvous:
    """Where the ranks of a new broadcast group meet."""

    host: str
    port: int
    size: int
    device_type: str
    timeout_s: float


class GeneratorLostError(Exception):
    """A generator has died or hangs. It is replaced, so this costs only the work that it had."""


class SupersededError(Exception):
    """No generator has this version any more, and the learners have trained on."""
