"""What a reward gets in place of an instance that lives in a worker. An instance holds sockets, so it is not copied."""

import io
import pickle
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import ray
from ray import cloudpickle
from ray.cloudpickle.cloudpickle import _DYNAMIC_CLASS_TRACKER_BY_CLASS, _DYNAMIC_CLASS_TRACKER_BY_ID
from ray.exceptions import RayTaskError

from actors.scoring.loading import USER_FILE

Path = tuple[str, ...]  # the attributes that lead from an instance to a value


@dataclass(frozen=True)
class RemoteInstance:
    """Where a value lives. Calling this gives the object that stands for it."""

    worker: Any
    instance: int
    path: Path = ()

    def __call__(self) -> Any:
        return _Proxy(self)

    def ask(self, method: str, *arguments: Any) -> Any:
        try:
            return ray.get(getattr(self.worker, method).remote(self.instance, self.path, *arguments))
        except RayTaskError as error:
            raise error.cause from None


class _Proxy:
    """Reads attributes and properties, and calls methods, where the instance lives. Plain values arrive as copies."""

    __slots__ = ("_grpo_place",)  # which leaves `__dict__` to the instance
    _grpo_place: RemoteInstance

    def __init__(self, place: RemoteInstance) -> None:
        object.__setattr__(self, "_grpo_place", place)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """This makes `isinstance` work."""
        kind = self.__getattr__("__class__")
        return kind if type(kind) is not _Proxy else _Proxy

    def __getattr__(self, name: str) -> Any:
        place = _below(self, name)
        if (data := place.ask("read")) is not None:
            with suppress(ImportError, AttributeError):  # its class is not known here
                return _Unpickler(io.BytesIO(data)).load()
        return place()

    def __setattr__(self, name: str, value: Any) -> None:
        _below(self, name).ask("write", value)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        data, is_async = self._grpo_place.ask("invoke", arguments, keywords)
        result = _Unpickler(io.BytesIO(data)).load()
        return _awaitable(result) if is_async else result

    def __len__(self) -> int:
        return int(_below(self, "__len__")()())

    def __str__(self) -> str:
        return str(_below(self, "__str__")()())

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, key: Any) -> Any:
        return _below(self, "__getitem__")()(key)


class _Pickler(cloudpickle.Pickler):
    def persistent_id(self, value: Any) -> tuple[str, bytes | None] | None:
        """A script's class has come here as a copy. Unpickling that copy in the script would overwrite the original."""
        if not isinstance(value, type) or value not in _DYNAMIC_CLASS_TRACKER_BY_CLASS:
            return None
        with suppress(Exception):
            return _DYNAMIC_CLASS_TRACKER_BY_CLASS[value], cloudpickle.dumps(value)
        return _DYNAMIC_CLASS_TRACKER_BY_CLASS[value], None


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, named: tuple[str, bytes | None]) -> Any:
        class_id, copy = named
        if class_id in _DYNAMIC_CLASS_TRACKER_BY_ID:
            return _DYNAMIC_CLASS_TRACKER_BY_ID[class_id]
        if copy is None:
            raise ImportError("its class is not known in this process")
        return pickle.loads(copy)

    def find_class(self, module: str, name: str) -> Any:
        """A user's file is named after its path, which can differ between two nodes."""
        if module.startswith(USER_FILE) and module not in sys.modules:
            files = [each for each in list(sys.modules) if each.startswith(USER_FILE)]
            module = next((each for each in files if hasattr(sys.modules[each], name.partition(".")[0])), module)
        return super().find_class(module, name)


def pickled(value: Any) -> bytes:
    file = io.BytesIO()
    _Pickler(file).dump(value)
    return file.getvalue()


def portable(value: Any) -> bytes | None:
    """The value pickled, or None if it has to stay where it is, as a method or a connection does."""
    if callable(value) and not isinstance(value, type):
        return None
    with suppress(Exception):
        return pickled(value)
    return None


def _below(proxy: _Proxy, name: str) -> RemoteInstance:
    return replace(proxy._grpo_place, path=(*proxy._grpo_place.path, name))


async def _awaitable(result: Any) -> Any:
    return result
