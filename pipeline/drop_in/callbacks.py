"""The callbacks that a trainer starts with, and what is checked of the script's own."""

import logging
import sys
from collections.abc import Sequence
from typing import Any

from transformers import DefaultFlowCallback, TrainerCallback
from transformers.integrations import TensorBoardCallback, get_reporting_integration_callbacks

from actors.errors import InputError, suggest, summary
from pipeline.drop_in.logs import trl_logs

log = logging.getLogger("grpo")

_IN_THE_LEARNERS = ("on_pre_optimizer_step", "on_optimizer_step", "on_substep_end", "on_prediction_step")


def reports_to_wandb(args: Any) -> bool:
    """The pipeline opens a wandb run of its own, unless the script has opened one."""
    return "wandb" in _services(args) and not getattr(sys.modules.get("wandb"), "run", None)


def default_callbacks(args: Any) -> list[Any]:
    callbacks = [DefaultFlowCallback()]
    for service in _services(args):
        try:
            kinds = (
                [] if service == "wandb" and reports_to_wandb(args) else get_reporting_integration_callbacks(service)
            )
            callbacks += [kind() for kind in kinds]
        except (ValueError, RuntimeError, ImportError) as error:
            raise InputError(f"report_to {service!r}: {summary(error)} Install it, or remove it.") from None
    if folder := getattr(args, "logging_dir", None):
        boards = [callback for callback in callbacks if isinstance(callback, TensorBoardCallback)]
        for board in boards:
            board.logging_dir = str(folder)
        if not boards:
            log.warning("logging_dir is not needed: metrics go to metrics.jsonl in output_dir.")
    return callbacks


def is_the_scripts(callback: Any) -> bool:
    return not type(callback).__module__.startswith("transformers.")


def scripts_own(callbacks: Sequence[Any]) -> list[Any]:
    """These may use the model that they are handed. Each hook that cannot be called gets a notice."""
    own = list(filter(is_the_scripts, callbacks))
    for kind, hook in ((type(callback), hook) for callback in own for hook in _IN_THE_LEARNERS):
        if getattr(kind, hook, None) not in (None, getattr(TrainerCallback, hook)):
            log.warning("%s.%s is never called: that happens in a worker. Use on_step_end.", kind.__name__, hook)
    if own:
        log.info("Callbacks run in this process. The model that they get has the weights of the last checkpoint.")
    return own


def settle_best_metric(args: Any, reward_names: Sequence[str]) -> None:
    if not args.metric_for_best_model:
        if args.save_strategy == "best":
            raise InputError("save_strategy 'best' needs metric_for_best_model. Set that to 'eval_reward'.")
        return
    name = args.metric_for_best_model.removeprefix("eval_")
    if name == "loss":
        log.warning("metric_for_best_model is read as eval_reward, the higher the better: evaluation has no loss.")
        args.metric_for_best_model, args.greater_is_better = "eval_reward", True
        return
    record = {"rewards": dict.fromkeys(reward_names), "tokens": 0, "finish_reason": ""}
    known = {"reward", "reward_std", "frac_reward_zero_std", "completions/clipped_ratio", *trl_logs({}, [record])}
    known |= {f"rewards/{reward}" for reward in reward_names}
    if name not in known and not name.startswith("logged/"):
        raise InputError(f"metric_for_best_model: evaluation has no {name!r}. {suggest(name, known)}")
    if args.greater_is_better is None:
        args.greater_is_better = True


def _services(args: Any) -> list[str]:
    names = [args.report_to] if isinstance(args.report_to, str) else args.report_to or []
    return [name for name in names if name not in (None, "none")]
