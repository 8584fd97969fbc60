"""The trainable that Ray Tune runs for a trial, and the mailbox through which it reaches the driver.

The shared actors do the work, so a trainable holds no state and loses nothing when it ends.
This module is pickled by value, because a user's own `tune.py` would hide it from a worker.
"""

import asyncio
import itertools
from typing import Any

import ray
from ray.tune import Callback, Trainable


class Mailbox:
    """An actor that holds each of Ray Tune's questions until the driver answers it."""

    def __init__(self) -> None:
        self._questions: asyncio.Queue[tuple[int, str, Any]] = asyncio.Queue()
        self._answers: dict[int, asyncio.Future[Any]] = {}
        self._tickets = itertools.count()

    async def ask(self, kind: str, about: Any) -> Any:
        ticket = next(self._tickets)
        self._answers[ticket] = asyncio.get_running_loop().create_future()
        self._questions.put_nowait((ticket, kind, about))
        return await self._answers[ticket]

    async def question(self) -> tuple[int, str, Any]:
        return await self._questions.get()

    async def answer(self, ticket: int, answer: Any) -> None:
        self._answers.pop(ticket).set_result(answer)


class GrpoTrial(Trainable):
    """A step runs from one evaluation to the next."""

    mailbox: Any

    def step(self) -> dict[str, Any]:
        return ray.get(self.mailbox.ask.remote("result", (self.config, self.iteration + 1)))

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        return True


class TrialEndCallback(Callback):
    """Tells the driver when Ray Tune is done with a trial."""

    def __init__(self, mailbox: Any) -> None:
        self._mailbox = mailbox

    def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        ray.get(self._mailbox.ask.remote("stop", trial.config))

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        """Ends the sweep, because the abandoned run would hold the learners of the next trial for ever."""
        ray.get(self._mailbox.ask.remote("close", None))
