"""What the health rules know of a run so far."""

import math
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from pipeline.monitor.health import PATIENCE
from pipeline.run_folder.evaluated_prompts import PROMPTS_ID
from pipeline.run_folder.readers import Record, groups_of

Line = dict[str, Any]  # of metrics.jsonl

CLEARLY = 2  # standard errors


class History:
    """Begins anew with each stage, because the rewards change there."""

    def __init__(self, earlier: Sequence[Line], batches_left: int) -> None:
        self.batches: list[Line] = []  # the last step of each
        self.evaluations: list[Line] = []  # those on the same prompts as the last
        self.recent: deque[list[list[Record]]] = deque(maxlen=PATIENCE)  # the groups of this attempt's last batches
        self.scores: defaultdict[str, set[float]] = defaultdict(set)  # by reward, over all stages; two at most
        self.times_scored: defaultdict[str, int] = defaultdict(int)
        self.batches_left = batches_left
        for line in earlier:
            if "reward" in line:
                self._add_step(line)
                for name in (key.removeprefix("rewards/") for key in line if key.startswith("rewards/")):
                    self._add_score(name, line[f"rewards/{name}"])
            if "eval/reward" in line:
                self._add_evaluation(line)

    def add_batch(self, line: Line, records: Sequence[Record]) -> None:
        self._add_step(line)
        self.batches_left -= 1
        self.recent.append(groups_of(records))
        for name in records[0]["rewards"] if records else ():
            self.times_scored[name] += 1
            for record in records:
                self._add_score(name, record["rewards"].get(name))

    def add_evaluation(self, line: Line, records: Sequence[Record]) -> None:
        """Notes the standard error of each mean, over prompts, under `error/` and its key."""
        columns = defaultdict(list)
        for group in groups_of(records):
            for key in ("reward", *(f"rewards/{name}" for name in group[0]["rewards"])):
                scores = [r["reward"] if key == "reward" else r["rewards"][key.partition("/")[2]] for r in group]
                if known := [score for score in scores if score is not None]:
                    columns[f"error/eval/{key}"].append(np.mean(known))
        errors = {key: np.std(means, ddof=1) / len(means) ** 0.5 for key, means in columns.items() if len(means) > 1}
        self._add_evaluation(line | errors)

    def last(self, key: str, count: int = PATIENCE) -> list[float]:
        """A metric in the last batches. Empty until there are enough, or all that the run will have."""
        lines = self.batches[-count:]
        values = [line[key] for line in lines if line.get(key) is not None]
        return values if len(values) == len(lines) and (len(lines) == count or not self.batches_left) else []

    def rewards(self, after: int = 0) -> list[float]:
        return [line["reward"] for line in self.batches if line["step"] > after and line["reward"] is not None]

    def _add_step(self, line: Line) -> None:
        if self.batches and line.get("stage") != self.batches[-1].get("stage"):
            self.evaluations = [made for made in self.evaluations if made["step"] >= self.batches[-1]["step"]]
            self.batches.clear()
            self.recent.clear()
        if self.batches and "epoch" in line and line["epoch"] == self.batches[-1].get("epoch"):
            self.batches.pop()  # an earlier step on the same batch
        self.batches.append(line)

    def _add_evaluation(self, line: Line) -> None:
        self.evaluations = [made for made in self.evaluations if made.get(PROMPTS_ID) == line.get(PROMPTS_ID)]
        self.evaluations.append(line)

    def _add_score(self, name: str, score: float | None) -> None:
        if score is not None and len(self.scores[name]) < 2:
            self.scores[name].add(round(score, 12))  # a mean of equal scores may differ from them in its last bit


def has_risen(values: Sequence[float]) -> bool:
    """Whether the rest lie clearly above the first 2, 4, 8, … values, so a quick rise to a plateau counts too."""
    if len(values) < 4:
        return False
    series = np.array(values, dtype=float)
    noise = np.diff(series).std() / math.sqrt(2)  # from differences, which a trend hardly adds to
    for split in {2**power for power in range(1, int(math.log2(len(series))))} | {len(series) // 2}:
        error = noise * math.sqrt(1 / split + 1 / (len(series) - split))
        if series[split:].mean() - series[:split].mean() > CLEARLY * error + 1e-9:
            return True
    return False
