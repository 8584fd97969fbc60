"""Calls between the tests and the solution, in both directions, as lines of JSON."""

import json
import sys
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any

from .proxy import CallableProxy, Proxy
from .values import DATA_TYPES, ValueCodec, data_type


class ChannelLost(BaseException):
    """The other process has ended or has sent an invalid message."""


class RpcChannel:
    """One end of the channel. The other end can apply only `operations` to this end's objects."""

    def __init__(self, descriptor: int, operations: Mapping[str, Callable[..., Any]]) -> None:
        self.lost = False  # A test may catch ChannelLost, so the loss is also recorded here.
        self._reader, self._writer = open(descriptor, "rb"), open(descriptor, "wb", closefd=False)  # noqa: SIM115
        self._operations = operations
        self._exported: dict[int, object] = {}  # These objects live here, and the other end refers to them by key.
        self._imported: dict[int, object] = {}  # These represent the other end's objects, by its keys.
        self._remote_keys: dict[int, int] = {}

    def call(self, operation: str, *args: Any) -> Any:
        """Run an operation in the other process, and copy back its changes to mutable arguments."""
        codec = ValueCodec(self.refer, self.resolve)
        request = ["ask", operation, codec.write(args)]
        sent = list(codec.containers)
        try:
            self._send(request)
            outcome, changes, written, output = self.serve()
            for container, contents in zip(sent, changes, strict=True):
                codec.fill(container, contents)
            result = codec.read(written)
            self.write_output(output)
        except Exception as error:
            self.lost = True
            raise ChannelLost from error
        if outcome == "return":
            return result
        # Out of a plain call, StopIteration would quietly end a test's loop over `map(solution, cases)`.
        if not isinstance(result, Exception) or (isinstance(result, StopIteration) and operation != "next"):
            raise RuntimeError("the call failed")
        raise result

    def serve(self) -> list[Any]:
        """Answer requests until a reply comes."""
        while (message := json.loads(self._reader.readline()))[0] == "ask":
            codec = ValueCodec(self.refer, self.resolve)
            args = codec.read(message[2])
            received = list(codec.containers)
            try:
                outcome, result = "return", self._operations[message[1]](*args)
            except Exception as error:
                outcome, result = "raise", error
            changes = [codec.contents(container) for container in received]
            self._send([outcome, changes, codec.write(result), self.take_output()])
        return message

    def take_output(self) -> str:
        """Return what this end has printed since its last reply, if the other end should see it."""
        return ""

    def write_output(self, output: str) -> None:
        """Receive what the other end has printed."""

    def refer(self, value: Any) -> list[Any]:
        """Encode a value that is not plain data as a reference, which the other end passes to `resolve`."""
        if id(value) in self._remote_keys:
            return ["yours", self._remote_keys[id(value)]]
        key = id(value)
        self._exported[key] = value
        if issubclass(type(value), type) and issubclass(value, Exception):
            bases = [self.refer(base) for base in value.__bases__ if issubclass(base, Exception)]
            return ["error type", key, value.__module__, value.__name__, bases]
        if issubclass(type(value), Exception):
            details = {name: detail for name, detail in vars(value).items() if not name.startswith("_")}
            return ["error", self.refer(type(value)), ValueCodec(self.refer, self.resolve).write((value.args, details))]
        return ["mine", key, getattr(data_type(value), "__name__", None), type(value) is FunctionType]

    def resolve(self, reference: list[Any]) -> Any:
        match reference:
            case ["yours", key]:
                return self._exported[key]
            case ["mine" | "error type", key, *_] if key in self._imported:
                return self._imported[key]
            case ["mine", key, data, is_function]:
                proxy_type = CallableProxy if is_function else Proxy
                return self._register_import(key, proxy_type(self.call, DATA_TYPES.get(data)))
            case ["error type", key, module, name, bases]:
                known = getattr(sys.modules.get(module), "__dict__", {}).get(name)
                if issubclass(type(known), type) and issubclass(known, Exception):  # type: ignore[arg-type]
                    return known
                return self._register_import(key, type(name, tuple(map(self._error_type, bases)) or (Exception,), {}))
            case ["error", kind, written]:
                kind = self._error_type(kind)
                error = kind.__new__(kind)
                error.args, details = ValueCodec(self.refer, self.resolve).read(written)
                vars(error).update({name: details[name] for name in details if not hasattr(kind, name)})
                return error
        raise ValueError("unknown reference")

    def _error_type(self, reference: list[Any]) -> type[Exception]:
        kind = self.resolve(reference)
        if not (issubclass(type(kind), type) and issubclass(kind, Exception)):
            raise TypeError("not an exception")
        return kind

    def _register_import(self, key: int, local: object) -> object:
        self._imported[key] = local
        self._remote_keys[id(local)] = key
        return local

    def _send(self, message: list[Any]) -> None:
        self._writer.write(json.dumps(message, check_circular=False).encode() + b"\n")
        self._writer.flush()
