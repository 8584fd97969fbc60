"""Importing tools and environments, and reading off what they offer as TRL does."""

import asyncio
import inspect
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from actors.errors import InputError, errors_under, suggest, summary
from actors.scoring.loading import library, load, temporary_imports, without_partials

BUILT_IN_TOOLS = ("python",)

# Both are by a factory's id, which stays taken because the factory is kept. An instance may be costly to make.
_classes: dict[int, tuple[Any, type]] = {}
_probes: dict[int, Any] = {}


@contextmanager
def loading(key: str, search_path: Sequence[str]) -> Iterator[None]:
    """For a look at the user's code before a run. Whatever that code raises becomes an error under the config's key."""
    with temporary_imports(search_path), errors_under(key):
        try:
            yield
        except InputError:
            raise
        except (Exception, SystemExit) as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            place = f"{frame.filename}, line {frame.lineno}"
            raise InputError(f"it does not load: {summary(error)} ({place}). Correct it and run again.") from None


def load_tool(source: Any) -> Any:
    if source in BUILT_IN_TOOLS:
        return getattr(library().tools, source)
    if isinstance(source, str) and not {":", "."} & set(source):
        advice = suggest(source, BUILT_IN_TOOLS)
        raise InputError(f"there is no such built-in tool. {advice} To use your own, write 'file.py:function'.")
    return load(source)


def load_factory(source: Any) -> Callable[[], Any]:
    if isinstance(source, str) and not {":", "."} & set(source):
        raise InputError("name its file too, as in 'file.py:MyEnvironment'.")
    factory: Callable[[], Any] = load(source)
    return factory


def environment_class(source: Any) -> type:
    """The class of a factory's instances. Unless the factory is that class, one instance is made to find out.

    As in TRL, a script's factory keeps that instance for its first episode, since closing it may close what all share.
    """
    factory = load_factory(source)
    if inspect.isclass(bare := without_partials(factory)):
        return bare
    if isinstance(source, str):
        _close_now(instance := factory())
        return type(instance)
    if id(factory) not in _classes:
        _probes[id(factory)] = factory()
        _classes[id(factory)] = (factory, type(_probes[id(factory)]))
    return _classes[id(factory)][1]


def take_probe(factory: Any) -> Any:
    """The instance that `environment_class` has made, if it is still unused."""
    return _probes.pop(id(factory), None)


def close_probe(factory: Any) -> None:
    _close_now(take_probe(factory))


def _close_now(instance: Any) -> None:
    if inspect.iscoroutine(closing := close(instance)):
        with ThreadPoolExecutor(1) as thread:  # this one may have a loop already, as in a notebook
            thread.submit(asyncio.run, closing).result()


def close(instance: Any) -> Any:
    """Call `close`, if the instance has one that needs no arguments. The result may have to be awaited."""
    method = getattr(instance, "close", None)
    if not inspect.ismethod(method):
        return None
    parameters = inspect.signature(method).parameters.values()
    return None if any(p.default is p.empty and "VAR" not in p.kind.name for p in parameters) else method()


def tool_methods(kind: type) -> dict[str, Callable[..., Any]]:
    """The public methods, by name. A `close` without a docstring could not be a tool in TRL, so it is none here."""
    methods = dict(inspect.getmembers(kind, inspect.isfunction))  # an instance would evaluate its properties
    if "close" in methods and not inspect.getdoc(methods["close"]):
        del methods["close"]
    return {name: each for name, each in methods.items() if name[0] != "_" and name not in ("reset", "get_reward")}
