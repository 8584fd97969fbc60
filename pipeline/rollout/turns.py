"""Sampling the turns of episodes that belong together."""

import asyncio
from collections.abc import Iterable
from dataclasses import replace

from actors.generation.router import GeneratorRouter
from actors.types import Group, Request


class Turns:
    """Sends a turn of each episode once all have asked for one, or have ended.

    On the transformers engine these are the episodes of a chunk, so that no batch of the engine depends on how long a
    tool took. On vLLM each episode is by itself, and waits for nobody.
    """

    def __init__(self, generators: GeneratorRouter, episodes: Iterable[int], takes_updates: bool) -> None:
        self._generators = generators
        self._session = generators.open_session(takes_updates)
        self._playing = set(episodes)
        self._asked: dict[int, tuple[Request, asyncio.Future[asyncio.Future[Group]]]] = {}

    async def sample(self, episode: int, request: Request) -> Group:
        sent: asyncio.Future[asyncio.Future[Group]] = asyncio.get_running_loop().create_future()
        self._playing.add(episode)  # again, if it had ended and has to start over
        self._asked[episode] = (replace(request, id=episode), sent)
        self._send_if_complete()
        return await (await sent)

    def leave(self, episode: int) -> None:
        self._playing.discard(episode)
        self._send_if_complete()

    def close(self) -> None:
        self._session.close()

    def _send_if_complete(self) -> None:
        if not self._asked or len(self._asked) < len(self._playing):
            return
        requests, waiting = zip(*(self._asked.pop(episode) for episode in sorted(self._asked)), strict=True)
        for sent, group in zip(waiting, self._generators.generate(requests, self._session), strict=True):
            if not sent.done():
                sent.set_result(group)
