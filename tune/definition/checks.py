"""Reads a sweep's config, and rejects a bad point of its space before anything starts."""

import json
import logging
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from actors.errors import InputError, errors_under
from actors.learning.checks import check_learner
from actors.runtime.storage import StoragePath
from actors.scoring.built_ins import options_not_swept
from pipeline.cluster.judge_storage import SWEEP_FILE
from pipeline.config.best import best_rule
from pipeline.config.load import Draft, parse_section, read_draft
from pipeline.config.ray_job import validate_output_dir
from pipeline.config.schema import Config
from pipeline.inputs.prepare import PreparedRun, prepare
from pipeline.inputs.prompt_sets import check_rewards_on
from tune.definition.config import TuneConfig
from tune.definition.metric import Metric, check_metric
from tune.definition.space import Point, Space, config_keys, identity
from tune.definition.spec import CompletionBudget, SweepSpec, common_batch, trial_count

log = logging.getLogger("grpo")

_GROUP = "trl.num_generations"
_BATCH = "rollout.completions_per_step"
_TRL_BATCH = ("per_device_train_batch_size", "gradient_accumulation_steps", "steps_per_generation", "generation_batch")


def read_sweep_spec(source: str, overrides: Sequence[str]) -> SweepSpec:
    """Loads the config, validates it at the space's probe points, and prepares the shared model and prompts."""
    draft, name = read_draft(source, overrides)
    written = draft.values.pop("tune", None)
    tune = parse_section(TuneConfig, {} if written is None else written, "tune")

    # The file's own group size need not divide its batch, because every trial may replace it.
    given = None if tune.space is None else Space.parse(_without_overridden_keys(tune.space, overrides))
    sizes = _swept_group_sizes(given) if given else []
    first = draft.with_keys({_GROUP: sizes[0]} if sizes else {}).validated(f"runs/{name}")
    draft = draft.with_keys({"output_dir": first.output_dir})
    draft.values["trl"].pop("output_dir", None)  # It would disagree with each trial's own folder.
    space = given or _default_space(first, tune)
    keys = config_keys(space.dimensions, [(str(reward.name), options_not_swept(reward)) for reward in first.rewards])

    probes = {keys[key]: dimension.probes() for key, dimension in space.dimensions.items()}
    batch_is_swept = any(key == _BATCH or key.removeprefix("trl.").startswith(_TRL_BATCH) for key in probes)
    if (sizes or not given) and not first.rollout.completions_per_step and not batch_is_swept:
        draft = draft.with_keys({_BATCH: common_batch(probes[_GROUP])})
    configs = [_config_at(point, draft, keys) for point in space.probes()]
    draft = draft.with_keys({key: each[0] for key, each in probes.items() if key.startswith("lora.")})
    try:
        base = draft.validated()
    except InputError:  # Only the swept group sizes divide the batch.
        draft = draft.with_keys({_GROUP: configs[0].trl.num_generations})
        base = draft.validated()
    _validate_comparable(base, configs)
    check_metric(tune.metric, [config.rewards for config in configs], base.data.eval_sets)

    validate_output_dir(base.output_dir)
    saved = _saved_sweep(base.output_dir)
    if saved and "early_stopping" not in tune.model_fields_set:  # A sweep goes on in the way that it began.
        tune = tune.model_copy(update={"early_stopping": saved.get("early_stopping", "asha")})
    widest = prepare(draft.with_keys(_widest_keys([base, *configs])).validated(), saved.get("model_identity", {}))
    if not widest.held_out:
        raise InputError("a sweep ranks its trials on held-out prompts. Set data.eval or data.eval_fraction.")
    budget = CompletionBudget.of(base, widest.schedule, configs)
    metric, count = Metric(tune.metric, tune.mode, configs[0].rewards), trial_count(tune, space)
    return SweepSpec(tune, space, keys, draft, base, widest, budget, metric, count, saved.get("rungs", ()))


def check_points(spec: SweepSpec, planned: Sequence[Point]) -> list[PreparedRun]:
    """Runs the slow checks once per setting that affects them. Returns one run for each distinct learner."""
    shared = spec.widest
    seen: set[str] = set()
    learners = []
    for point in spec.space.probes():
        swept = {spec.keys[key]: value for key, value in point.items()}
        args = {key: value for key, value in swept.items() if key.startswith("rewards.")}
        # Neither a float nor the group size can make a learner fail to build.
        options = {k: v for k, v in swept.items() if k not in args and k != _GROUP and not isinstance(v, float)}
        rewards_id, learner_id = identity(["rewards", args]), identity(["learner", options])
        if {rewards_id, learner_id} <= seen:
            continue
        with errors_under(_label(point)):
            prepared = spec.prepared(point, "probe")
            if rewards_id not in seen and any(".args." in key for key in args):
                check_rewards_on(shared.train, shared.held_out, prepared.rewards, prepared.config.search_path)
            if learner_id not in seen:
                learners.append(prepared)
                if options:
                    check_learner(prepared.learner, prepared.model.adapter)
        seen |= {rewards_id, learner_id}
    if shared.model.source.adapter and any(key.startswith("lora.") for key in spec.keys.values()):
        raise InputError(f"tune.space: the adapter in {shared.config.model} has its own options. Remove the lora keys.")
    for point in planned:
        with errors_under(_label(point)):
            spec.trial_config(point)
    return learners


def warn_unused_keys(spec: SweepSpec, overrides: Sequence[str]) -> None:
    """Warns of the settings that have no effect on this sweep."""
    tune, base, evaluations = spec.tune, spec.base, spec.budget.evaluations
    given, swept = tune.model_fields_set, set(spec.keys.values())
    for key in sorted(swept & {override.partition("=")[0] for override in overrides}):
        log.warning("%s is swept, so trials do not train with the value on the command line. See tune.space.", key)
    if "lora.lora_dropout" in swept:
        log.warning("tune.space: lora.lora_dropout is always turned off, so its values all train alike.")

    rung_keys = sorted(given & {"reduction_factor", "min_evaluations"})
    if tune.early_stopping == "none":
        for key in rung_keys:
            log.warning("tune.%s does not apply: tune.early_stopping is none.", key)
    elif (rung_keys or tune.early_stopping == "asha") and tune.min_evaluations >= evaluations:
        cause = f"evaluation {evaluations} is its last, and tune.min_evaluations is {tune.min_evaluations}"
        log.warning("No trial can be stopped early: %s. Lower trl.eval_steps.", cause)
    elif tune.early_stopping == "halving" and len(spec.rungs) == 1 and spec.count > tune.finalists(base.trl.seed):
        cause = "the trials have no common batch end between their warm-up and their last step"
        log.warning("No trial can be stopped early: %s. Raise trl.max_steps, or lower trl.warmup_steps.", cause)
    if len(spec.rungs) > 1 and base.trl.save_strategy == "no":
        log.warning("trl.save_strategy is 'no', but the trials save, because they go on from their checkpoints.")
    if best_rule(base):
        log.warning("The trials are ranked by their last step, so only best.yaml keeps the best checkpoint.")
    if "leaders" in given and tune.early_stopping != "halving" and not tune.other_seeds(base.trl.seed):
        log.warning("tune.leaders does not apply: tune.seeds asks for no repeats.")


def _swept_group_sizes(space: Space) -> list[int]:
    """Returns the values of `num_generations`. Invalid values give an empty list, and are reported with their point."""
    dimension = space.dimensions.get("num_generations") or space.dimensions.get(_GROUP)
    sizes = dimension.probes() if dimension else []
    return sizes if all(type(size) is int and size > 1 for size in sizes) else []


def _saved_sweep(folder: StoragePath) -> dict[str, Any]:
    """Returns the content of the folder's `sweep.json`, if it has one. `SweepState` reports a damaged file later."""
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads((folder / SWEEP_FILE).read_bytes()))
    return {}


def _without_overridden_keys(space: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    """Drops the file's `lora.r` if `tune.space.lora.r=[4]` has added a nested `lora: {r: [4]}` beside it."""
    starts = [f"{override.partition('=')[0]}." for override in overrides]
    replaced = {key for key in space if "." in key and any(s.startswith(f"tune.space.{key}.") for s in starts)}
    return {key: value for key, value in space.items() if key not in replaced}


def _default_space(config: Config, tune: TuneConfig) -> Space:
    batch = config.rollout.completions_per_step
    sizes = [size for size in (4, 8, 16) if (batch or size) % size == 0] or [config.trl.num_generations]
    listed = [1e-5, 1e-4, 1e-3] if config.lora else [3e-7, 3e-6, 3e-5]
    rates = listed if tune.search == "grid" else {"loguniform": listed[::2]}
    return Space.parse({"beta": [0.0, 0.01, 0.04], "num_generations": sizes, "learning_rate": rates})


def _config_at(point: Point, draft: Draft, keys: dict[str, str]) -> Config:
    with errors_under(_label(point)):
        return draft.with_keys({keys[key]: value for key, value in point.items()}).validated()


def _widest_keys(configs: Sequence[Config]) -> dict[str, Any]:
    """Returns the largest completion length, beta, LoRA rank and staleness, for which shared actors need room."""
    keys: dict[str, Any] = {
        "trl.max_completion_length": max(config.trl.max_completion_length for config in configs),
        "trl.beta": max(config.trl.beta for config in configs),  # above 0, a learner holds a reference model
    }
    if any(config.lora != configs[0].lora for config in configs):
        patterns = [getattr(config.lora, "rank_pattern", None) for config in configs]
        ranks = [rank for each in patterns if isinstance(each, dict) for rank in each.values() if type(rank) is int]
        keys["lora.r"] = max([*ranks, *(config.lora.r for config in configs if config.lora)])
    staleness = [config.rollout.max_staleness for config in configs if config.rollout.max_staleness is not None]
    if staleness:
        keys["rollout.max_staleness"] = max(staleness)
    return keys


def _validate_comparable(base: Config, configs: Sequence[Config]) -> None:
    if base.trl.eval_strategy != "steps":
        raise InputError("a sweep evaluates its trials at equal numbers of completions. Remove trl.eval_strategy.")
    if base.trl.eval_delay:
        raise InputError("a sweep evaluates its trials at equal numbers of completions. Remove trl.eval_delay.")
    if any(config.rollout.resample for config in configs):
        raise InputError("rollout.resample would let some trials sample more completions than others. Remove it.")
    if base.stages:
        raise InputError("a sweep's trials share one set of rewards and data, so they cannot have stages. Remove them.")


def _label(point: Point) -> str:
    return f"tune.space, at {', '.join(f'{k}={v}' for k, v in point.items())}"
