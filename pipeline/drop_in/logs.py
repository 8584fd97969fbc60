"""The pipeline's metrics under TRL's names as well as their own."""

import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from actors.types import Metrics

Logs = dict[str, float]

_LATEST = ("learning_rate", "grad_norm", "epoch")  # TRL averages the others over the steps since its last log


def trl_logs(metrics: Metrics, records: Sequence[Mapping[str, Any]]) -> Logs:
    """For one batch. What was not measured is left out."""
    logs = {name: value for name, value in metrics.items() if value is not None}
    logs |= {name.removeprefix("logged/"): logs[name] for name in logs if name.startswith("logged/")}
    for name in records[0]["rewards"] if records else ():
        scores = [score for record in records if (score := record["rewards"][name]) is not None]
        logs[f"rewards/{name}/mean"] = statistics.fmean(scores) if scores else math.nan
        logs[f"rewards/{name}/std"] = statistics.stdev(scores) if len(scores) > 1 else math.nan
    ended = [record for record in records if record["finish_reason"] != "length"]
    for kind, some in (("length", records), ("terminated_length", ended)):
        lengths = [float(record["tokens"]) for record in some] or [0.0]
        summaries = {"mean": statistics.fmean(lengths), "min": min(lengths), "max": max(lengths)}
        logs |= {f"completions/{name}_{kind}": value for name, value in summaries.items()}
    return logs | {"completion_length": logs["completions/mean_length"]}  # its name in older TRL


def averaged(steps: Sequence[Logs]) -> Logs:
    values = defaultdict(list)
    for name, value in (pair for logs in steps for pair in logs.items()):
        values[name].append(value)
    known = {name: [value for value in found if not math.isnan(value)] or [math.nan] for name, found in values.items()}
    return {name: found[-1] if name in _LATEST else statistics.fmean(found) for name, found in known.items()}


def prefixed(prefix: str, logs: Logs) -> Logs:
    return {f"{prefix}_{name}": value for name, value in logs.items()}
