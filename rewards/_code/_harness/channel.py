"""Calls between the tests and the solution, in both directions, as lines of JSON."""

import json
import sys
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any

from .proxy import CallableProxy, Proxy
from .values import DATA_TYPES, Exchange, data_type


class Lost(BaseException):
    """The other process has ended, or talks nonsense."""


class Link:
    """One end. The other can do to this end's objects what `operations` allows, and nothing else."""

    def __init__(self, descriptor: int, operations: Mapping[str, Callable[..., Any]]) -> None:
        self.lost = False  # kept as well as raised, because a test may catch everything
        self._reader, self._writer = open(descriptor, "rb"), open(descriptor, "wb", closefd=False)  # noqa: SIM115
        self._operations = operations
        self._lent: dict[int, object] = {}  # ours, by our key
        self._borrowed: dict[int, object] = {}  # stand-ins for theirs, by their key
        self._their_keys: dict[int, int] = {}

    def ask(self, operation: str, *args: Any) -> Any:
        exchange = Exchange(self)
        request = ["ask", operation, exchange.write(args)]
        sent = list(exchange.containers)
        try:
            self._send(request)
            outcome, changes, written, printed = self.serve()
            for container, contents in zip(sent, changes, strict=True):
                exchange.fill(container, contents)
            result = exchange.read(written)
            self.show(printed)
        except Exception as error:
            self.lost = True
            raise Lost from error
        if outcome == "return":
            return result
        # Out of a plain call, StopIteration would quietly end a test's loop over `map(solution, cases)`.
        if not isinstance(result, Exception) or (isinstance(result, StopIteration) and operation != "next"):
            raise RuntimeError("the call failed")
        raise result

    def serve(self) -> list[Any]:
        """Answer requests until a reply comes."""
        while (message := json.loads(self._reader.readline()))[0] == "ask":
            exchange = Exchange(self)
            args = exchange.read(message[2])
            received = list(exchange.containers)
            try:
                outcome, result = "return", self._operations[message[1]](*args)
            except Exception as error:
                outcome, result = "raise", error
            changes = [exchange.contents(container) for container in received]
            self._send([outcome, changes, exchange.write(result), self.printed()])
        return message

    def printed(self) -> str:
        """What this end has printed since its last reply, if the other end is to see it."""
        return ""

    def show(self, printed: str) -> None:
        """Take in what the other end has printed."""

    def refer(self, value: Any) -> list[Any]:
        if id(value) in self._their_keys:
            return ["yours", self._their_keys[id(value)]]
        self._lent[key := id(value)] = value
        if issubclass(type(value), type) and issubclass(value, Exception):
            bases = [self.refer(base) for base in value.__bases__ if issubclass(base, Exception)]
            return ["error type", key, value.__module__, value.__name__, bases]
        if issubclass(type(value), Exception):
            details = {name: detail for name, detail in vars(value).items() if not name.startswith("_")}
            return ["error", self.refer(type(value)), Exchange(self).write((value.args, details))]
        return ["mine", key, getattr(data_type(value), "__name__", None), type(value) is FunctionType]

    def resolve(self, reference: list[Any]) -> Any:
        match reference:
            case ["yours", key]:
                return self._lent[key]
            case ["mine" | "error type", key, *_] if key in self._borrowed:
                return self._borrowed[key]
            case ["mine", key, data, is_function]:
                return self._borrow(key, (CallableProxy if is_function else Proxy)(self.ask, DATA_TYPES.get(data)))
            case ["error type", key, module, name, bases]:
                known = getattr(sys.modules.get(module), "__dict__", {}).get(name)
                if issubclass(type(known), type) and issubclass(known, Exception):  # type: ignore[arg-type]
                    return known
                return self._borrow(key, type(name, tuple(map(self._error_type, bases)) or (Exception,), {}))
            case ["error", kind, written]:
                error = (kind := self._error_type(kind)).__new__(kind)
                error.args, details = Exchange(self).read(written)
                vars(error).update({name: details[name] for name in details if not hasattr(kind, name)})
                return error
        raise ValueError("unknown reference")

    def _error_type(self, reference: list[Any]) -> type[Exception]:
        kind = self.resolve(reference)
        if not (issubclass(type(kind), type) and issubclass(kind, Exception)):
            raise TypeError("not an exception")
        return kind

    def _borrow(self, key: int, stand_in: object) -> object:
        self._borrowed[key], self._their_keys[id(stand_in)] = stand_in, key
        return stand_in

    def _send(self, message: list[Any]) -> None:
        self._writer.write(json.dumps(message, check_circular=False).encode() + b"\n")
        self._writer.flush()
