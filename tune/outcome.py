"""What a trial's run folder says of it."""

import json
import math
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from actors.errors import InputError
from actors.storage import Place
from pipeline import yaml_text
from tune.metric import by_prompt


@dataclass(frozen=True)
class Outcome:
    used: int = 0  # training completions
    judge_calls: int = 0
    training: dict[int, float | None] = field(default_factory=dict)  # the reward, by completions used
    held_out: dict[int, float | None] = field(default_factory=dict)  # the metric

    # At the last evaluation
    by_prompt: dict[int, float] = field(default_factory=dict)
    kl: float | None = None
    length: float | None = None

    @property
    def evaluated_at(self) -> int:
        return max(self.held_out, default=0)

    @property
    def results(self) -> list[float | None]:
        """The metric at each evaluation after the start."""
        return [value for used, value in self.held_out.items() if used]


def read_outcome(folder: Place, metric: str) -> Outcome:
    lines = _lines(folder / "metrics.jsonl")
    if not lines:
        return Outcome()
    config = yaml_text.read(folder / "config.yaml")

    def used(line: dict[str, Any]) -> int:
        return math.ceil(line["step"] / config["trl"]["num_iterations"]) * config["rollout"]["completions_per_step"]

    batches = {used(line): line for line in lines}  # each step of a batch repeats the batch's metrics
    evaluated = [line for line in batches.values() if "eval/reward" in line]
    last = evaluated[-1] if evaluated and evaluated[-1]["step"] else {}
    records = _lines(folder / "completions" / f"eval-{last['step']:06d}.jsonl") if last else []
    kls = [line.get(key) for line in lines if last and used(line) == used(last) for key in ("kl", "sampled_kl")]
    calls = [n for line in batches.values() for k, n in line.items() if "judges/" in k and k.endswith("/calls")]
    return Outcome(
        used=used(lines[-1]),
        judge_calls=round(sum(filter(None, calls))),
        training={count: line["reward"] for count, line in batches.items() if "reward" in line},
        held_out={used(line): line.get(metric) for line in evaluated},
        by_prompt=by_prompt(metric, records),
        kl=next((kl for kl in kls if kl is not None), None),
        length=last.get("eval/completions/mean_length"),
    )


def _lines(file: Place) -> list[dict[str, Any]]:
    """A last line without its end was torn by a crash."""
    with suppress(FileNotFoundError):
        try:
            return [json.loads(line) for line in file.read_bytes().split(b"\n")[:-1] if line.strip()]
        except ValueError:
            raise InputError(f"{file} is damaged. Remove the line that is not JSON.") from None
    return []
