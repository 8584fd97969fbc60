"""A loaded reward function, whatever kind of callable it is, and what it keeps from one call to the next."""

import functools
import inspect
import itertools
import sys
import sysconfig
import time
from collections import deque
from contextlib import suppress
from types import CellType, SimpleNamespace
from typing import Any

from ray import cloudpickle

from actors.errors import InputError
from actors.scoring.config import RewardConfig
from actors.scoring.loading import InScript, comes_from_library, is_built_in, load, without_partials

_SWITCHES = {"yes": True, "on": True, "no": False, "off": False}
_VALUES = (str, bytes, int, float, type(None))
_COLLECTIONS = (list, tuple, set, frozenset, deque)
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
# If comparing takes longer than _SLOW_CHECK_S, it is done so seldom that it takes _SHARE_OF_TIME.
_SLOW_CHECK_S, _SHARE_OF_TIME = 0.05, 0.1


def _with_switches(function: Any, args: dict[str, Any]) -> dict[str, Any]:
    """Turn yes and no into bools where the reward expects one. YAML 1.2 reads `no` as text, which counts as true."""
    words = {name: value.lower() for name, value in args.items() if isinstance(value, str)}
    if not words:
        return args
    switches = {}
    for name, parameter in inspect.signature(function).parameters.items():
        is_bool = isinstance(parameter.default, bool) or parameter.annotation in (bool, "bool", bool | None)
        if is_bool and words.get(name) in _SWITCHES:
            switches[name] = _SWITCHES[words[name]]
    return args | switches


class Reward:
    """Gives functions, partials, classes, objects and torch modules one interface."""

    def __init__(self, config: RewardConfig) -> None:
        self.name = config.name or config.function_name
        self.stateful = config.stateful
        self.function = load(config.fn)
        self.args = _with_switches(self.function, config.args)
        if inspect.isclass(self.function):
            self.function, self.args = self.function(**self.args), {}
        is_module = hasattr(self.function, "forward") and hasattr(self.function, "state_dict")
        self.parameters = inspect.signature(self.function.forward if is_module else self.function).parameters
        self.takes_any_keyword = any(p.kind is p.VAR_KEYWORD for p in self.parameters.values())
        # A column that happens to be named like a built-in's option must not become its value.
        options = self.parameters.values() if is_built_in(config.fn) else ()
        self._defaults = {p.name: p.default for p in options if p.kind is p.KEYWORD_ONLY and p.default is not p.empty}

        self._bare = without_partials(self.function)
        self._behind_method = self._bare.__self__ if inspect.ismethod(self._bare) else self._bare
        self._is_ours = comes_from_library(self._bare)
        self.is_object = not inspect.isroutine(self._behind_method)
        self.is_async = inspect.iscoroutinefunction(self._bare) or inspect.iscoroutinefunction(self._bare.__call__)
        self.estimates_its_time = callable(getattr(self._bare, "seconds_needed", None))
        self.compares_within_group = getattr(self._bare, "groupwise", False) is True
        self._state: dict[str, Any] = {}  # for a function that takes `state`
        self._initial_state = self.state() if self.stateful else b""
        self.is_watched = config.stateful is None and not self._is_ours and not isinstance(config.fn, InScript)
        self._attributes: Attributes | None = None

    def __call__(self, offered: dict[str, Any]) -> Any:
        accepted = {key: value for key, value in offered.items() if self.takes_any_keyword or key in self.parameters}
        own_state = {"state": self._state} if self.stateful and "state" in self.parameters else {}
        return self.function(**(accepted | self._defaults | self.args | own_state))

    def watch(self) -> None:
        """Record the reward's attributes before its first call, for `has_changed` to compare with."""
        if self.is_watched and not self._attributes:
            self._attributes = Attributes((self.function, self.args), self._behind_method)

    def has_changed(self) -> bool:
        return self._attributes is not None and self._attributes.have_changed()

    def may_read(self, keywords: set[str]) -> bool:
        """Whether it may read any of these keywords. A built-in accepts all of them, but reads only those it names."""
        return bool(keywords & self.parameters.keys()) or (self.takes_any_keyword and not self._is_ours)

    def requires(self, keyword: str) -> bool:
        return keyword in self.parameters and self.parameters[keyword].default is inspect.Parameter.empty

    def hook(self, name: str) -> Any:
        """A built-in's optional method, with its options filled in. A user's reward may use the name otherwise."""
        found = getattr(self._bare, name, None)
        if not self._is_ours or not callable(found):
            return None
        return functools.partial(found, **getattr(self.function, "keywords", {}) | self.args)

    def seconds_needed(self, columns: dict[str, Any]) -> float:
        """The reward's estimate for one completion of the row with these columns."""
        return float((self.hook("seconds_needed") or self._bare.seconds_needed)(columns))

    def state(self) -> bytes:
        """Pickle a stateful reward's `state` dict, its `state_dict()`, or else its attributes."""
        if "state" in self.parameters:
            return cloudpickle.dumps(self._state)
        holder = self._holder()
        return cloudpickle.dumps(holder.state_dict() if hasattr(holder, "load_state_dict") else vars(holder))

    def restore(self, state: bytes | None) -> None:
        values = cloudpickle.loads(state or self._initial_state)
        if "state" in self.parameters:
            self._state = values
        elif hasattr(self._holder(), "load_state_dict"):
            self._holder().load_state_dict(values)
        else:
            self._holder().__dict__ = values

    def _holder(self) -> Any:
        holder = self._behind_method
        if inspect.isroutine(holder) or inspect.isclass(holder):
            raise InputError(
                "it is stateful, and global or enclosed variables cannot travel between workers. Give it a parameter "
                "`state`, a dict to keep things in, or make it a class that keeps them on self."
            )
        return holder


class Attributes:
    """A record of all that a callable holds, at any depth. A library's object is compared only by identity."""

    def __init__(self, function: Any, holder: Any) -> None:
        """`holder` is the object or function behind any `partial` or method. Its package counts as user code."""
        self._function = function
        self._package = str(getattr(holder, "__module__", "")).partition(".")[0]
        self._at_first = self._contents()
        self._changed = False
        self._next_check = 0.0

    def have_changed(self) -> bool:
        began = time.monotonic()
        if not self._changed and began >= self._next_check:
            now = self._contents()
            self._changed = len(now) != len(self._at_first) or not all(map(_is_same, now, self._at_first))
            spent = time.monotonic() - began
            self._next_check = began + spent / _SHARE_OF_TIME if spent > _SLOW_CHECK_S else 0.0
        return self._changed

    def _contents(self) -> list[Any]:
        contents, waiting, opened = [], [self._function], set()
        while waiting:
            value = waiting.pop()
            parts = None if isinstance(value, _VALUES) else self._parts(value)
            if parts is None:
                contents.append(value)
            elif id(value) not in opened:
                opened.add(id(value))
                contents.append(len(parts))
                waiting += parts
        return contents

    def _parts(self, value: Any) -> list[Any] | None:
        """The values that this value holds, or None if it is compared as a whole."""
        if isinstance(value, dict):
            return [*value.keys(), *value.values()]
        if isinstance(value, _COLLECTIONS):
            return list(value)
        if isinstance(value, functools.partial):
            return [value.func, value.args, value.keywords]
        if inspect.ismethod(value):
            return [value.__self__]
        if isinstance(value, itertools.count):
            return [repr(value)]
        if type(value).__module__ == "numpy" and hasattr(value, "tobytes"):
            return [hash(value.tobytes())]
        if inspect.isfunction(value) and self._is_users(value):
            return [vars(value), value.__defaults__, value.__kwdefaults__, *(value.__closure__ or ())]
        if inspect.isclass(value) and self._is_users(value):
            return [*value.__bases__, *(each for name, each in vars(value).items() if not name.startswith("__"))]
        if isinstance(value, SimpleNamespace) or self._is_users(type(value)):
            slots = [name for kind in type(value).__mro__ for name, each in vars(kind).items() if _is_slot(each)]
            return [type(value), getattr(value, "__dict__", None), *(getattr(value, name, None) for name in slots)]
        if isinstance(value, CellType):
            with suppress(ValueError):  # the cell is still empty
                return [value.cell_contents]
        return None

    def _is_users(self, definition: Any) -> bool:
        name = str(definition.__module__)
        return name.partition(".")[0] in (self._package, "__main__") or not _is_installed(name)


@functools.cache
def _is_installed(module: str) -> bool:
    if module not in sys.modules:  # then its definitions were pickled by value
        return False
    file = getattr(sys.modules[module], "__file__", None)
    return file is None or file.startswith(_INSTALLED)


def _is_slot(attribute: Any) -> bool:
    return inspect.ismemberdescriptor(attribute) and not attribute.__name__.startswith("__")


def _is_same(first: Any, second: Any) -> bool:
    return first is second or (isinstance(first, _VALUES) and type(first) is type(second) and first == second)
