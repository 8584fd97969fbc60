"""Noticing that a reward keeps something from one call to the next."""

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

_VALUES = (str, bytes, int, float, type(None))
_COLLECTIONS = (list, tuple, set, frozenset, deque)
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
# If comparing takes longer than _SLOW_CHECK_S, it is done so seldom that it takes _SHARE_OF_TIME.
_SLOW_CHECK_S, _SHARE_OF_TIME = 0.05, 0.1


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
