"""Pointing out what a sweep is given and does not act on."""

import logging
from collections.abc import Sequence

from tune.definition.spec import SweepSpec

log = logging.getLogger("grpo")


def warn_unused_keys(spec: SweepSpec, overrides: Sequence[str]) -> None:
    tune, base, evaluations = spec.tune, spec.base, spec.budget.evaluations
    given, swept = tune.model_fields_set, set(spec.keys.values())
    for key in sorted(swept & {override.partition("=")[0] for override in overrides}):
        log.warning("%s is swept, so trials do not train with the value on the command line. See tune.space.", key)
    if "lora.lora_dropout" in swept:
        log.warning("tune.space: lora.lora_dropout is always turned off, so its values all train alike.")

    of_asha = sorted(given & {"reduction_factor", "min_evaluations"})
    if tune.early_stopping == "none":
        for key in of_asha:
            log.warning("tune.%s does not apply: tune.early_stopping is none.", key)
    elif tune.min_evaluations >= evaluations and (of_asha or "early_stopping" in given or base.trl.eval_steps):
        log.warning(
            "No trial can be stopped early: evaluation %d is its last, and tune.min_evaluations is %d. "
            "Lower trl.eval_steps.",
            evaluations,
            tune.min_evaluations,
        )
    if "leaders" in given and not tune.other_seeds(base.trl.seed):
        log.warning("tune.leaders does not apply: tune.seeds asks for no repeats.")
