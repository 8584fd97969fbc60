"""What a weight transport implements, and what it may ask of the learners and the generators.

These are protocols because `learning/` and `generation/` lie above this package, so it cannot import them.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, Protocol, TypeVar

from actors.types import PolicyVersion

T = TypeVar("T")


class Transfer(Protocol):
    """One version's weights on their way to the generators. It is kept for as long as that version has requests."""

    policy: PolicyVersion

    async def send(self, learners: "LearnerSide", generators: "GeneratorSide", tasks: asyncio.TaskGroup) -> None:
        """Return once the learners are free. Copies may go on in `tasks`, but loading waits for `catch_up`."""

    async def delivered(self) -> None:
        """Wait for the work that `send` left in the background."""

    async def catch_up(self, generator: "Receiver") -> None:
        """Load this version into a generator that lacks it, which may be new. Called before every chunk of requests."""


class LearnerSide(Protocol):
    def send_weights(self, sender: Callable[[Any], Iterator[T]]) -> AsyncIterator[T]:
        """Call `sender` with the `Learner` on every rank, and pass on what it yields on rank 0."""


class GeneratorSide(Protocol):
    def receivers(self, policy: PolicyVersion) -> list[Any]:
        """A `Receiver` for each generator that is up, to send this version to."""

    def switch_to(self, transfer: Transfer) -> None:
        """Serve later requests with these weights."""


class Receiver(Protocol):
    async def call(self, method: str, *arguments: Any) -> Any:
        """Call a method of the generator's actor. Raises `GeneratorLostError` if the generator has died."""


class GeneratorLostError(Exception):
    """A generator has died or hangs. It is replaced, so this costs only the work that it had."""
