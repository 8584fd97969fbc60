"""Reading a sweep's config, and refusing a bad point of its space before anything starts."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from actors.errors import InputError
from actors.learning.checks import check_learner
from actors.runtime.storage import StoragePath
from actors.scoring.built_ins import options_not_swept
from pipeline.config.load import Draft, parse_section, read_draft
from pipeline.config.ray_job import validate_output_dir
from pipeline.config.schema import Config
from pipeline.inputs.model_identity import Identity
from pipeline.inputs.prepare import PreparedRun, prepare
from pipeline.inputs.prompt_sets import check_rewards_on
from tune.definition.budget import CompletionBudget, common_batch
from tune.definition.config import TuneConfig
from tune.definition.keys import config_keys
from tune.definition.metric import Metric, check_metric
from tune.definition.space import Point, Space, identity
from tune.definition.spec import STATE_FILE, SweepSpec

_GROUP, _BATCH = "trl.num_generations", "rollout.completions_per_step"
_TRL_BATCH = ("per_device_train_batch_size", "gradient_accumulation_steps", "steps_per_generation", "generation_batch")


def read_sweep_spec(source: str, overrides: Sequence[str]) -> SweepSpec:
    draft, name = read_draft(source, overrides)
    written = draft.values.pop("tune", None)
    tune = parse_section(TuneConfig, {} if written is None else written, "tune")

    # The file's own group size need not suit its batch, since every trial may replace it.
    given = None if tune.space is None else Space.parse(_not_replaced(tune.space, overrides))
    sizes = [d.probes() for key, d in (given.dimensions if given else {}).items() if key in (_GROUP, _GROUP[4:])]
    if not sizes or not all(type(size) is int and size > 1 for size in sizes[0]):
        sizes = []
    first = draft.with_keys({_GROUP: sizes[0][0]} if sizes else {}).validated(f"runs/{name}")
    draft = draft.with_keys({"output_dir": first.output_dir})
    draft.values["trl"].pop("output_dir", None)  # which would disagree with each trial's
    space = given or _usual_space(first, tune)
    keys = config_keys(space.dimensions, [(str(reward.name), options_not_swept(reward)) for reward in first.rewards])

    probes = {keys[key]: dimension.probes() for key, dimension in space.dimensions.items()}
    batch_is_swept = any(key == _BATCH or key.removeprefix("trl.").startswith(_TRL_BATCH) for key in probes)
    if (sizes or not given) and not first.rollout.completions_per_step and not batch_is_swept:
        draft = draft.with_keys({_BATCH: common_batch(probes[_GROUP])})
    configs = [_at(point, draft, keys) for point in space.probes()]
    draft = draft.with_keys({key: each[0] for key, each in probes.items() if key.startswith("lora.")})
    try:
        base = draft.validated()
    except InputError:
        draft = draft.with_keys({_GROUP: configs[0].trl.num_generations})
        base = draft.validated()
    _validate_comparable(base, configs)
    check_metric(tune.metric, [config.rewards for config in configs])

    validate_output_dir(base.output_dir)
    widest = prepare(draft.with_keys(_widest([base, *configs])).validated(), _recorded_identity(base.output_dir))
    if not widest.held_out:
        raise InputError("a sweep ranks its trials on held-out prompts. Set data.eval or data.eval_fraction.")
    budget = CompletionBudget.of(base, widest.schedule, [config.completions_per_step for config in configs])
    return SweepSpec(tune, space, keys, draft, base, widest, budget, Metric(tune.metric, tune.mode, configs[0].rewards))


def check_points(spec: SweepSpec, planned: Sequence[Point]) -> list[PreparedRun]:
    """The slow checks, once for each setting that bears on them. Returns a job for each kind of learner."""
    shared, seen, learners = spec.widest, set[str](), []
    for point in spec.space.probes():
        swept = {spec.keys[key]: value for key, value in point.items()}
        args = {key: value for key, value in swept.items() if key.startswith("rewards.")}
        options = {k: v for k, v in swept.items() if k not in args and k != _GROUP and not isinstance(v, float)}
        new = {identity(["rewards", args]), identity(["learner", options])} - seen
        if not new:
            continue
        seen |= new
        with _naming(point):
            prepared = spec.prepared(point, "probe")
            if identity(["rewards", args]) in new and any(".args." in key for key in args):
                check_rewards_on(shared.train, shared.held_out, prepared.rewards, prepared.config.search_path)
            if identity(["learner", options]) in new:
                learners.append(prepared)
                if options:
                    check_learner(prepared.learner, prepared.model.adapter)
    if shared.model.source.adapter and any(key.startswith("lora.") for key in spec.keys.values()):
        raise InputError(f"tune.space: the adapter in {shared.config.model} has its own options. Remove the lora keys.")
    for point in planned:
        with _naming(point):
            spec.trial_draft(point, spec.folder).validated()
    return learners


def _recorded_identity(folder: StoragePath) -> Identity:
    """Identifies the model that the sweep in `folder` started from. `SweepState` reports a damaged file later."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        return dict(json.loads((folder / STATE_FILE).read_bytes())["model_identity"])
    return {}


def _not_replaced(space: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    """`tune.space.lora.r=[4]` makes a section `lora`, which stands beside the file's `lora.r` and not in its place."""
    starts = [f"{override.partition('=')[0]}." for override in overrides]
    replaced = {key for key in space if "." in key and any(s.startswith(f"tune.space.{key}.") for s in starts)}
    return {key: value for key, value in space.items() if key not in replaced}


def _usual_space(config: Config, tune: TuneConfig) -> Space:
    batch = config.rollout.completions_per_step
    sizes = [size for size in (4, 8, 16) if (batch or size) % size == 0] or [config.trl.num_generations]
    listed = [1e-5, 1e-4, 1e-3] if config.lora else [3e-7, 3e-6, 3e-5]
    rates = listed if tune.search == "grid" else {"loguniform": listed[::2]}
    return Space.parse({"beta": [0.0, 0.01, 0.04], "num_generations": sizes, "learning_rate": rates})


def _at(point: Point, draft: Draft, keys: dict[str, str]) -> Config:
    with _naming(point):
        return draft.with_keys({keys[key]: value for key, value in point.items()}).validated()


def _widest(configs: Sequence[Config]) -> dict[str, Any]:
    keys = {"trl.max_completion_length": max(config.trl.max_completion_length for config in configs)}
    if any(config.lora != configs[0].lora for config in configs):
        patterns = [getattr(config.lora, "rank_pattern", None) for config in configs]
        ranks = [rank for each in patterns if isinstance(each, dict) for rank in each.values() if type(rank) is int]
        keys["lora.r"] = max([*ranks, *(config.lora.r for config in configs if config.lora)])
    if staleness := [n for config in configs if (n := config.rollout.max_staleness) is not None]:
        keys["rollout.max_staleness"] = max(staleness)
    return keys


def _validate_comparable(base: Config, configs: Sequence[Config]) -> None:
    if base.trl.eval_strategy != "steps":
        raise InputError("a sweep evaluates its trials at equal numbers of completions. Remove trl.eval_strategy.")
    if any(config.rollout.resample for config in configs):
        raise InputError("rollout.resample would let some trials sample more completions than others. Remove it.")
    if base.stages:
        raise InputError("a sweep's trials share one set of rewards and data, so they cannot have stages. Remove them.")


@contextmanager
def _naming(point: Point) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"tune.space, at {', '.join(f'{k}={v}' for k, v in point.items())}: {error}") from None
