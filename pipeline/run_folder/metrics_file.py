"""Writing `metrics.jsonl`, which has one line per step."""

import json
from pathlib import Path

from actors.runtime.storage import sync
from actors.types import Metrics
from pipeline.run_folder.readers import MetricsLine, read_metrics


class MetricsFile:
    """The local file. It remembers where its last line starts, so that the line can be extended."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._last: MetricsLine = {}
        self._last_offset = 0

    def read(self, last_step: int) -> list[MetricsLine]:
        return [line for line in read_metrics(self.path) if line["step"] <= last_step]

    def rewind(self, last_step: int, scratch: Path) -> None:
        """Drop the lines after a step, by replacing the file atomically."""
        lines = self.read(last_step)
        encoded = [_encode(line) for line in lines]
        (scratch / self.path.name).write_bytes(b"".join(encoded))
        sync(scratch / self.path.name)
        (scratch / self.path.name).replace(self.path)
        self._last = lines[-1] if lines else {}
        self._last_offset = sum(map(len, encoded[:-1]))

    def add(self, step: int, metrics: Metrics) -> None:
        """Start a step's line, or extend it with an evaluation, which comes only after the step's checkpoint."""
        if step != self._last.get("step"):
            self._last = {"step": step}
            self._last_offset = self.path.stat().st_size
        self._last |= metrics
        with self.path.open("r+b") as file:
            file.seek(self._last_offset)
            file.write(_encode(self._last))


def _encode(line: MetricsLine) -> bytes:
    return json.dumps(line, allow_nan=False).encode() + b"\n"
