"""`metrics.jsonl`: a line a step."""

import json
from pathlib import Path
from typing import Any

from actors.errors import InputError
from actors.runtime.storage import sync
from actors.types import Metrics


class MetricsFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._last: dict[str, Any] = {}
        self._last_offset = 0

    def read(self, last_step: int) -> list[dict[str, Any]]:
        """The lines up to a step. A last line without its end was torn by a crash, and is left out."""
        lines = []
        for number, text in enumerate(self.path.read_bytes().split(b"\n")[:-1] if self.path.exists() else [], 1):
            try:
                if text.strip() and (line := json.loads(text))["step"] <= last_step:
                    lines.append(line)
            except (ValueError, KeyError, TypeError):
                raise InputError(f"{self.path} line {number} is damaged. Remove that line.") from None
        return lines

    def rewind(self, last_step: int, scratch: Path) -> None:
        lines = self.read(last_step)
        encoded = [_encode(line) for line in lines]
        (scratch / self.path.name).write_bytes(b"".join(encoded))
        sync(scratch / self.path.name)
        (scratch / self.path.name).replace(self.path)
        self._last, self._last_offset = lines[-1] if lines else {}, sum(map(len, encoded[:-1]))

    def add(self, step: int, metrics: Metrics) -> None:
        """Start a step's line, or extend it: an evaluation comes after the step's checkpoint is safe."""
        if step != self._last.get("step"):
            self._last, self._last_offset = {"step": step}, self.path.stat().st_size
        self._last |= metrics
        with self.path.open("r+b") as file:
            file.seek(self._last_offset)
            file.write(_encode(self._last))


def _encode(line: dict[str, Any]) -> bytes:
    return json.dumps(line, allow_nan=False).encode() + b"\n"
