"""Tools and environments that stay in a TRL script's process. As in TRL, they have no deadline and share its state."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from actors.environments.calls import Call, EpisodeLostError, Outcome
from actors.environments.instances import InstanceLimit, Instances

StartInScript = Callable[[Call], Awaitable[Awaitable[Outcome]]]  # as `Lease.start`


class ScriptEnvironments:
    def __init__(self, ask: StartInScript, has_instances: bool) -> None:
        self.ask, self._has_instances = ask, has_instances
        self.instances = Instances()
        self.objects: dict[int, Callable[[], Any]] = {}
        self.closing: set[asyncio.Future[Any]] = set()
        self.limit: InstanceLimit | None = None

    async def lease(self, name: str | None, alone: bool) -> "_ScriptLease":
        if not self._has_instances:
            return _ScriptLease(self, name, None)
        number, is_new = self.instances.take(name)
        if is_new:
            outcome = await (await self.ask(Call("create", name, instance=number)))
            if outcome.error is not None:
                self.instances.in_use.remove(number)
                raise EpisodeLostError(f"creating its environment failed: {outcome.cause}")
            self.objects[number] = outcome.value
        return _ScriptLease(self, name, number)


class _ScriptLease:
    def __init__(self, script: ScriptEnvironments, name: str | None, number: int | None) -> None:
        self._script, self._name, self._number = script, name, number
        self.environment = None if number is None else script.objects[number]

    async def start(self, call: Call) -> Awaitable[Outcome]:
        return await self._script.ask(replace(call, instance=self._number))

    async def check(self, pings: bool) -> None:
        pass

    def release(self, reusable: bool) -> None:
        script, number = self._script, self._number
        if number is None:
            return
        if reusable:
            return script.instances.give_back(number, self._name)
        script.instances.in_use.remove(number)
        del script.objects[number]
        closing = asyncio.ensure_future(self.start(Call("close")))
        script.closing.add(closing)
        closing.add_done_callback(script.closing.discard)
