"""Keeping instances for reuse, and limiting how many are in use."""

import asyncio
import itertools
from collections import defaultdict

_numbers = itertools.count()


class Instances:
    """The instances of one host, by number. An instance is made once and reset for each episode, as in TRL."""

    def __init__(self) -> None:
        self.in_use: set[int] = set()
        self.idle: defaultdict[str | None, list[int]] = defaultdict(list)  # by the environment's name

    def __len__(self) -> int:
        return len(self.in_use) + sum(map(len, self.idle.values()))

    def take(self, name: str | None) -> tuple[int, bool]:
        """Returns an instance's number, and whether it has yet to be created."""
        is_new = not self.idle[name]
        number = next(_numbers) if is_new else self.idle[name].pop()
        self.in_use.add(number)
        return number, is_new

    def give_back(self, number: int, name: str | None) -> None:
        self.in_use.remove(number)
        self.idle[name].append(number)


class InstanceLimit:
    """Admits episodes in the order in which they ask. Those that wait for each other have to ask together."""

    def __init__(self, size: int) -> None:
        self.size = self._free = size
        self._first_in_line = asyncio.Lock()
        self._freed = asyncio.Event()

    async def take(self, count: int) -> None:
        async with self._first_in_line:
            while self._free < count:
                self._freed.clear()
                await self._freed.wait()
            self._free -= count

    def give_back(self, count: int) -> None:
        self._free += count
        self._freed.set()
