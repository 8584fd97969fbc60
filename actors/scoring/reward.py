"""A loaded reward function, whatever kind of callable it is."""

import functools
import inspect
from typing import Any

from ray import cloudpickle

from actors.errors import InputError
from actors.scoring.attributes import Attributes
from actors.scoring.config import RewardConfig
from actors.scoring.loading import InScript, comes_from_library, is_built_in, load, without_partials

_SWITCHES = {"yes": True, "on": True, "no": False, "off": False}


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
        self._is_ours = comes_from_library(self._bare)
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

    @property
    def is_object(self) -> bool:
        return not inspect.isroutine(self._behind_method)

    def may_read(self, keywords: set[str]) -> bool:
        """Whether it may read any of these keywords. A built-in accepts all of them, but reads only those it names."""
        return bool(keywords & self.parameters.keys()) or (self.takes_any_keyword and not self._is_ours)

    def requires(self, keyword: str) -> bool:
        return keyword in self.parameters and self.parameters[keyword].default is inspect.Parameter.empty

    @property
    def is_async(self) -> bool:
        return inspect.iscoroutinefunction(self._bare) or inspect.iscoroutinefunction(self._bare.__call__)

    def hook(self, name: str) -> Any:
        """A built-in's optional method, with its options filled in. A user's reward may use the name otherwise."""
        found = getattr(self._bare, name, None)
        if not self._is_ours or not callable(found):
            return None
        return functools.partial(found, **getattr(self.function, "keywords", {}) | self.args)

    @property
    def estimates_its_time(self) -> bool:
        return callable(getattr(self._bare, "seconds_needed", None))

    def seconds_needed(self, columns: dict[str, Any]) -> float:
        """The reward's estimate for one completion of the row with these columns."""
        return float((self.hook("seconds_needed") or self._bare.seconds_needed)(columns))

    @property
    def compares_within_group(self) -> bool:
        return getattr(self._bare, "groupwise", False) is True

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

    @property
    def _behind_method(self) -> Any:
        return self._bare.__self__ if inspect.ismethod(self._bare) else self._bare

    def _holder(self) -> Any:
        holder = self._behind_method
        if inspect.isroutine(holder) or inspect.isclass(holder):
            raise InputError(
                "it is stateful, and global or enclosed variables cannot travel between workers. Give it a parameter "
                "`state`, a dict to keep things in, or make it a class that keeps them on self."
            )
        return holder
