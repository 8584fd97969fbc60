"""A loaded reward function, whatever kind of callable it is."""

import functools
import inspect
from typing import Any

from ray import cloudpickle

from actors.errors import InputError
from actors.scoring.attributes import Attributes
from actors.scoring.config import RewardConfig
from actors.scoring.loading import InScript, comes_from_library, is_built_in, load

_SWITCHES = {"yes": True, "on": True, "no": False, "off": False}


def _with_switches(function: Any, args: dict[str, Any]) -> dict[str, Any]:
    """In YAML 1.2 `no` is a word, which a reward that expects a bool would take for true."""
    words = {name: value.lower() for name, value in args.items() if isinstance(value, str)}
    switches = {}
    for name, parameter in inspect.signature(function).parameters.items() if words else ():
        is_bool = isinstance(parameter.default, bool) or parameter.annotation in (bool, "bool", bool | None)
        if is_bool and words.get(name) in _SWITCHES:
            switches[name] = _SWITCHES[words[name]]
    return args | switches


class Reward:
    def __init__(self, config: RewardConfig) -> None:
        self.name, self.stateful = config.name or config.function_name, config.stateful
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

        self._bare = self.function
        while isinstance(self._bare, functools.partial):
            self._bare = self._bare.func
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
        """Notes its attributes before its first call."""
        if self.is_watched and not self._attributes:
            self._attributes = Attributes((self.function, self.args), self._behind_method)

    def has_changed(self) -> bool:
        return self._attributes is not None and self._attributes.have_changed()

    @property
    def is_object(self) -> bool:
        return not inspect.isroutine(self._behind_method)

    def may_read(self, keywords: set[str]) -> bool:
        """A built-in takes any keyword, as TRL requires, but reads only those that it names."""
        return bool(keywords & self.parameters.keys()) or (self.takes_any_keyword and not self._is_ours)

    def requires(self, keyword: str) -> bool:
        return keyword in self.parameters and self.parameters[keyword].default is inspect.Parameter.empty

    @property
    def is_async(self) -> bool:
        return inspect.iscoroutinefunction(self._bare) or inspect.iscoroutinefunction(self._bare.__call__)

    def hook(self, name: str) -> Any:
        """A built-in's optional attribute, with its options filled in. A user's may mean something else."""
        if not self._is_ours or not callable(found := getattr(self._bare, name, None)):
            return None
        return functools.partial(found, **getattr(self.function, "keywords", {}) | self.args)

    @property
    def estimates_its_time(self) -> bool:
        return callable(getattr(self._bare, "seconds_needed", None))

    def seconds_needed(self, columns: dict[str, Any]) -> float:
        """For one completion of that row."""
        return float((self.hook("seconds_needed") or self._bare.seconds_needed)(columns))

    @property
    def compares_within_group(self) -> bool:
        return getattr(self._bare, "groupwise", False) is True

    def state(self) -> bytes:
        if "state" in self.parameters:
            return cloudpickle.dumps(self._state)
        holder = self._holder()
        return cloudpickle.dumps(holder.state_dict() if hasattr(holder, "load_state_dict") else vars(holder))

    def restore(self, state: bytes | None) -> None:
        values = cloudpickle.loads(state or self._initial_state)
        if "state" in self.parameters:
            self._state = values
        elif hasattr(holder := self._holder(), "load_state_dict"):
            holder.load_state_dict(values)
        else:
            holder.__dict__ = values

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
