"""The callbacks that a trainer starts with, the checks of the script's own, and the logs that all of them get."""

import logging
import math
import statistics
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from transformers import DefaultFlowCallback, TrainerCallback

from actors.types import Metrics
from pipeline.monitor.integrations import integration_callbacks

log = logging.getLogger("grpo")

_IN_THE_LEARNERS = ("on_pre_optimizer_step", "on_optimizer_step", "on_substep_end", "on_prediction_step")

Logs = dict[str, float]

_LATEST = ("learning_rate", "grad_norm", "epoch", "num_tokens")  # TRL logs their last value, and the mean of others.


def reports_to_wandb(args: Any) -> bool:
    """Whether the pipeline opens a wandb run. If the script has opened one, transformers' callback logs to it."""
    return "wandb" in _services(args) and not getattr(sys.modules.get("wandb"), "run", None)


def default_callbacks(args: Any) -> list[Any]:
    names = [name for name in _services(args) if name != "wandb" or not reports_to_wandb(args)]
    return [DefaultFlowCallback(), *integration_callbacks(names, getattr(args, "logging_dir", None))]


def is_user_callback(callback: Any) -> bool:
    return not type(callback).__module__.startswith(("transformers.", integration_callbacks.__module__))


def user_callbacks(callbacks: Sequence[Any]) -> list[Any]:
    """Returns the script's own callbacks, and warns of each hook that will never be called."""
    own = list(filter(is_user_callback, callbacks))
    for kind, hook in ((type(callback), hook) for callback in own for hook in _IN_THE_LEARNERS):
        if getattr(kind, hook, None) not in (None, getattr(TrainerCallback, hook)):
            log.warning("%s.%s is never called: that happens in a worker. Use on_step_end.", kind.__name__, hook)
    if own:
        log.info("Callbacks run in this process. The model that they get has the weights of the last checkpoint.")
    return own


def _services(args: Any) -> list[str]:
    names = [args.report_to] if isinstance(args.report_to, str) else args.report_to or []
    return [name for name in names if name not in (None, "none")]


def trl_logs(metrics: Metrics, records: Sequence[Mapping[str, Any]]) -> Logs:
    """Returns one batch's metrics under TRL's names as well as their own. What was not measured is left out."""
    logs = {name: value for name, value in metrics.items() if value is not None}
    logs |= {name.removeprefix("logged/"): logs[name] for name in logs if name.startswith("logged/")}
    for name in records[0]["rewards"] if records else ():
        scores = [record["rewards"][name] for record in records if record["rewards"][name] is not None]
        logs[f"rewards/{name}/mean"] = statistics.fmean(scores) if scores else math.nan
        logs[f"rewards/{name}/std"] = statistics.stdev(scores) if len(scores) > 1 else math.nan
    ended = [record for record in records if record["finish_reason"] != "length"]
    for kind, some in (("length", records), ("terminated_length", ended)):
        lengths = [float(record["tokens"]) for record in some] or [0.0]
        summaries = {"mean": statistics.fmean(lengths), "min": min(lengths), "max": max(lengths)}
        logs |= {f"completions/{name}_{kind}": value for name, value in summaries.items()}
    return logs | {"completion_length": logs["completions/mean_length"]}  # Older TRL uses this name.


def averaged(steps: Sequence[Logs]) -> Logs:
    """Combines the steps since the last log as TRL does, and ignores NaN values."""
    values = defaultdict(list)
    for name, value in (pair for logs in steps for pair in logs.items()):
        values[name].append(value)
    known = {name: [value for value in found if not math.isnan(value)] or [math.nan] for name, found in values.items()}
    return {name: found[-1] if name in _LATEST else statistics.fmean(found) for name, found in known.items()}


def evaluation_logs(prefix: str, metrics: Metrics, records: Sequence[Mapping[str, Any]]) -> Logs:
    """Returns the metrics of all prompts, as in `eval_reward`, and of each named set, as in `eval_NAME_reward`."""
    logs: Logs = {}
    metrics = dict(metrics)
    for name in sorted({record["set"] for record in records if "set" in record}, key=len, reverse=True):
        own = {key.removeprefix(f"{name}/"): metrics.pop(key) for key in list(metrics) if key.startswith(f"{name}/")}
        of_set = trl_logs(own, [record for record in records if record["set"] == name])
        logs |= {f"{prefix}_{name}_{key}": value for key, value in of_set.items()}
    return {f"{prefix}_{key}": value for key, value in trl_logs(metrics, records).items()} | logs
