"""Which evaluation is the best one, according to `trl.metric_for_best_model` and `trl.greater_is_better`."""

import logging
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from actors.errors import InputError, suggest
from pipeline.config.schema import Config

log = logging.getLogger("grpo")


@dataclass(frozen=True)
class BestRule:
    metric: str  # as in metrics.jsonl
    greater_is_better: bool
    set_name: str = ""  # if the metric is of one named set

    def ranked(self, lines: Iterable[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
        """Return the lines of metrics.jsonl that have the metric, best first. The earlier step wins a tie.

        Evaluations on other prompts than the latest one's are left out. Release 0.1.0 did not record the prompts.
        """
        measured = [line for line in lines if line.get(self.metric) is not None]
        prompts_id = f"eval/{self.set_name}/prompts_id" if self.set_name else "eval/prompts_id"
        latest = measured[-1].get(prompts_id) if measured else None
        comparable = [line for line in measured if line.get(prompts_id, latest) == latest]
        return sorted(comparable, key=lambda line: line[self.metric], reverse=self.greater_is_better)


def best_rule(config: Config) -> BestRule | None:
    """Return the run's rule, or None if it looks for no best checkpoint."""
    trl = config.trl
    if not (trl.metric_for_best_model or trl.load_best_model_at_end or trl.save_strategy == "best"):
        return None
    name = _without_prefix(trl.metric_for_best_model or "reward")
    if name == "loss":
        return BestRule("eval/reward", True)
    metric = f"eval/{_metric_name(name, config)}"
    return BestRule(metric, trl.greater_is_better is not False, set_of(metric, config.data.eval_sets))


def set_of(metric: str, set_names: Iterable[str]) -> str:
    """Return the held-out set that a metric is measured on, or the empty name if it covers all prompts."""
    return max((name for name in set_names if metric.startswith(f"eval/{name}/")), key=len, default="")


def validate_best_options(config: Config) -> None:
    """Refuse options with which the run could never find a best checkpoint."""
    trl, rule = config.trl, best_rule(config)
    if not rule:
        if trl.greater_is_better is not None:
            log.warning("trl.greater_is_better is not needed without trl.metric_for_best_model.")
        return
    asking = {"load_best_model_at_end": trl.load_best_model_at_end, "save_strategy 'best'": trl.save_strategy == "best"}
    option = next((f"trl.{key}" for key, is_set in asking.items() if is_set), None)
    if not (config.data.eval or config.data.eval_fraction):
        raise InputError(
            f"{option or 'trl.metric_for_best_model'} needs held-out prompts to go by. Give data.eval or "
            "data.eval_fraction, or remove it."
        )
    if trl.load_best_model_at_end and trl.eval_strategy == "no":
        raise InputError(f"{option} needs evaluations to go by, and trl.eval_strategy is 'no'. Set that to 'steps'.")
    if trl.load_best_model_at_end and trl.save_strategy == "no":
        raise InputError(f"{option} needs checkpoints, and trl.save_strategy is 'no'. Set that to 'best'.")
    if option and trl.eval_strategy == "no":
        message = "trl.eval_strategy is 'no', so %s saves only the last step, unless a script's callback evaluates."
        log.warning(message, option)
    if option and trl.eval_strategy == "steps" and not trl.eval_steps:
        log.warning("Only the last step is evaluated, so %s has no other to choose. Set trl.eval_steps.", option)
    if _without_prefix(trl.metric_for_best_model or "") == "loss":
        log.warning("metric_for_best_model is read as eval_reward, the higher the better: evaluation has no loss.")


def _without_prefix(name: str) -> str:
    return re.sub("^eval[_/]", "", name)


def _metric_name(name: str, config: Config) -> str:
    """Return the name under which an evaluation records this metric, which may be spelled as TRL spells it."""
    rewards = [f"rewards/{reward.name}" for reward in config.rewards]
    measured = ["reward", *rewards, "completions/mean_length", "completions/clipped_ratio"]
    if (config.trl.num_generations_eval or 1) > 1:
        measured += ["reward_std", "frac_reward_zero_std"]
    spellings = {each: each for each in measured} | {f"{each}/mean": each for each in rewards}
    spellings["completion_length"] = "completions/mean_length"
    # A named set's metrics are NAME/reward in a run, and NAME_reward in TRL.
    prefixes = {"": ""} | {f"{each}{mark}": f"{each}/" for each in config.data.eval_sets for mark in "/_"}
    for given, prefix in prefixes.items():
        rest = name.removeprefix(given) if name.startswith(given) else ""
        if rest in spellings or rest.startswith("logged/"):  # Only running a reward shows what it logs.
            return prefix + spellings.get(rest, rest)
    measured += [f"{each}/{metric}" for each in config.data.eval_sets for metric in measured]
    raise InputError(f"trl.metric_for_best_model: evaluation has no {name!r}. {suggest(name, measured)}")
