"""Carrying out an episode's calls as TRL does. This needs no Ray: a worker is a thin actor around `Host`."""

import asyncio
import inspect
import logging
import traceback
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from actors.environments.calls import Call, Outcome, Sources
from actors.environments.loading import close, load_factory, load_tool, take_probe, tool_methods
from actors.errors import summary

log = logging.getLogger("grpo")

_CLOSE_WAIT_S = 30
_methods_of: Callable[[type], Mapping[str, Any]] = cache(tool_methods)


class _NotTextError(Exception):
    stops_the_run = True


@dataclass(frozen=True)
class LocalInstance:
    """Gives an instance to the rewards in its own process. It is never copied to another."""

    instance: Any

    def __call__(self) -> Any:
        return self.instance

    def __reduce__(self) -> tuple[Any, ...]:
        return LocalInstance, (_OutOfReach(),)


class _OutOfReach:
    def __getattr__(self, name: str) -> Any:
        # An AttributeError would pass unseen through `getattr` with a default.
        raise (AttributeError if name.startswith("__") else RuntimeError)(
            f"this reward runs in the reward pool, and cannot read {name!r} of an environment in the script's process. "
            "Move the environments too, with an override such as environment_pool.max_workers=16"
        )


class Host:
    """Runs a plain call in the caller's thread, and an async one on `loop`, which runs in another thread."""

    def __init__(self, sources: Sources, loop: asyncio.AbstractEventLoop) -> None:
        self._tools = {tool.__name__: tool for tool in map(load_tool, sources.tools)}
        self._factories = {name: load_factory(source) for name, source in sources.factories.items()}
        self._loop = loop
        self.instances: dict[int | None, Any] = {}

    def start(self, call: Call) -> Future[Outcome]:
        """The future is done at once unless the call is async. Cancelling it cancels such a call."""
        future: Future[Outcome] = Future()
        try:
            returned = self._begin(call)
            if inspect.isawaitable(returned):
                return asyncio.run_coroutine_threadsafe(self._awaited(call, returned), self._loop)
            future.set_result(self._outcome(call, returned))
        except KeyboardInterrupt:  # in a script, this is the user's
            raise
        except BaseException as error:
            future.set_result(_failed(error))
        return future

    def close(self) -> None:
        for closing in [self.start(Call("close", instance=number)) for number in list(self.instances)]:
            with suppress(TimeoutError):
                if cause := closing.result(_CLOSE_WAIT_S).cause:
                    log.warning("An environment's close failed: %s.", cause)

    def _begin(self, call: Call) -> Any:
        instance: Any = self.instances.get(call.instance)
        match call.kind:
            case "create":
                probe = take_probe(self._factories[call.name])
                return self._factories[call.name]() if probe is None else probe
            case "reset":
                return instance.reset(**_accepted(instance.reset, call.arguments))
            case "get_reward":
                return instance.get_reward()
            case "close":
                return close(self.instances.pop(call.instance, None))
        if instance is not None and call.name in _methods_of(type(instance)):
            return getattr(instance, str(call.name))(**call.arguments)
        if call.name not in self._tools:
            raise ValueError(f"Tool {call.name} not found.")
        return self._tools[call.name](**call.arguments)

    async def _awaited(self, call: Call, returned: Awaitable[Any]) -> Outcome:
        try:
            outcome = self._outcome(call, await returned)
        except BaseException as error:
            outcome = _failed(error)
        return replace(outcome, was_async=True)

    def _outcome(self, call: Call, returned: Any) -> Outcome:
        match call.kind:
            case "create":
                self.instances[call.instance] = returned
                return Outcome(LocalInstance(returned))
            case "get_reward":
                name = type(self.instances[call.instance]).__name__
                return Outcome({name: None if returned is None else float(returned)})
            case "reset" if returned is not None and not isinstance(returned, str | list):
                raise _NotTextError(f"reset returned {returned!r:.80}. Return the text to add to the prompt, or None")
            case "reset" if returned is None:
                return Outcome("")
        return Outcome(_as_text(returned))


def _accepted(function: Any, row: Mapping[str, Any]) -> Mapping[str, Any]:
    parameters = inspect.signature(function).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return row
    return {name: value for name, value in row.items() if name in parameters}


def _as_text(result: Any) -> str:
    """A list of content blocks is joined. Anything else is printed, which a template would not do for a list."""
    blocks = result if isinstance(result, list) else []
    kinds = [block.get("type") if isinstance(block, dict) else None for block in blocks]
    if any(kind == "image" and "image" in block for kind, block in zip(kinds, blocks, strict=True)):
        raise _NotTextError("it returned an image, and training here is text-only. Return text")
    are_texts = blocks and all(kind == "text" and "text" in block for kind, block in zip(kinds, blocks, strict=True))
    return "".join(str(block["text"]) for block in blocks) if are_texts else str(result)


def _failed(error: BaseException) -> Outcome:
    if getattr(error, "stops_the_run", False):
        return Outcome(error=str(error), cause=str(error).rstrip("."), stops_the_run=True)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return Outcome(error=str(error), cause=f"{summary(error)} ({frame.filename}, line {frame.lineno})")
