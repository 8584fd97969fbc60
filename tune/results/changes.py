"""What may change when a sweep resumes. Its space and its length may grow, but its trials must stay comparable."""

import logging
from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from actors.errors import InputError
from actors.masking import MASK, masked_values
from pipeline.cluster.judge_storage import SWEEP_FILE
from pipeline.config.schema import with_defaults
from pipeline.inputs.model_source import validate_same_weights
from pipeline.inputs.reward_files import edited_files, recorded_digests
from pipeline.inputs.schedule import Schedule
from pipeline.run_folder.remote import open_run_folder
from pipeline.run_folder.resume import config_changes, may_change
from tune.definition.space import Point, Space, identity
from tune.definition.spec import SweepSpec
from tune.results.sweep_file import TrialRecord

log = logging.getLogger("grpo")

_AFFECTS_RANKING = ("data.", "eval_only_rewards.", "rollout.", "trl.eval_", "trl.beta", "trl.learning_rate")
_LENGTH = ("max_steps", "num_train_epochs")
# The base config's value of these decides the budget or the evaluation, even if every trial replaces it.
_USED_UNSWEPT = ("rollout.completions_per_step", "trl.num_iterations", "trl.temperature", "trl.max_completion_length")
_UNKNOWN = object()


def refused_changes(saved: dict[str, Any], definition: dict[str, Any], spec: SweepSpec) -> list[str]:
    """Describes each difference between two contents of `sweep.json` that would make their trials incomparable."""
    ranking = [f"tune.{key}" for key in ("metric", "mode") if saved[key] != definition[key]]
    return [
        *_space_changes(saved, spec),
        *ranking,
        *_config_changes(saved, definition, spec),
        *_input_changes(saved, definition, spec),
    ]


def values_of_new_keys(saved: dict[str, Any], spec: SweepSpec) -> Point:
    """Returns the value that the earlier trials had for each key that is swept only now."""
    config = with_defaults(saved["config"])
    values = {}
    for key in spec.keys.keys() - saved["space"].keys():
        value: Any = config
        for part in spec.keys[key].split("."):
            inner = {str(n): each for n, each in enumerate(value)} if isinstance(value, list) else value
            value = inner.get(part, _UNKNOWN) if isinstance(inner, dict) else _UNKNOWN
        values[key] = value
    return values


def saved_max_steps(saved: dict[str, Any], spec: SweepSpec) -> int:
    """Returns the length that the base config had when the sweep last ran."""
    old = with_defaults(saved["config"])["trl"]
    trl = spec.base.trl.model_copy(update={key: old[key] for key in _LENGTH})
    return Schedule(trl, len(spec.widest.train), spec.base.completions_per_step).max_steps


def has_grown(saved: dict[str, Any], spec: SweepSpec) -> bool:
    """Whether the space has a key or a value that it did not have when the sweep last ran."""
    before, now = (Space.of_plain(masked_values(each)).dimensions for each in (saved["space"], spec.space.plain()))
    return not all(key in before and before[key].covers(dimension) for key, dimension in now.items())


def _space_changes(saved: dict[str, Any], spec: SweepSpec) -> Iterator[str]:
    now = masked_values(spec.space.plain())
    before = masked_values(saved["space"])
    for key, old in Space.of_plain(before).dimensions.items():
        if key not in now:
            yield f"tune.space, which has lost {key}"
        elif identity(before[key]) == identity(now[key]):
            continue
        elif MASK in identity(before[key]):  # Such a value is stored as its index in the list.
            yield f"tune.space.{key}, which holds secrets and so cannot grow"
        elif not spec.space.dimensions[key].covers(old):
            yield f"tune.space.{key}, which may grow but has to keep {before[key]}"
    for key, value in sorted(values_of_new_keys(saved, spec).items()):
        if value is _UNKNOWN or MASK in identity(value):
            yield f"tune.space.{key}, whose value in the earlier trials is not on record"


def _config_changes(saved: dict[str, Any], definition: dict[str, Any], spec: SweepSpec) -> Iterator[str]:
    free = {*spec.keys.values(), *(f"trl.{key}" for key in _LENGTH)} - set(_USED_UNSWEPT)
    free.add("data.eval.path")  # The prompts are compared by their hash instead.
    if saved["model_identity"] == definition["model_identity"]:
        free.add("model")
    for key, text in config_changes(saved["config"], spec.base).items():
        if key not in free and (key.startswith(_AFFECTS_RANKING) or not may_change(key, spec.widest)):
            yield text


def _input_changes(saved: dict[str, Any], definition: dict[str, Any], spec: SweepSpec) -> Iterator[str]:
    """Yields what has changed in the files that the config names: the prompts, the rewards and the model."""
    prepared, file = spec.widest, spec.folder / SWEEP_FILE
    sets = {"training": prepared.train, "held-out": prepared.held_out}
    written = datetime.fromtimestamp(file.stat().st_mtime) if isinstance(file, Path) else None
    for (name, prompts), digest in zip(sets.items(), saved["data_hashes"], strict=True):
        if digest == prompts.digest():
            continue
        why = prompts.explain(digest, saved["digest_version"], prepared.config, prepared.model.tokenizer, written)
        if why:
            log.info("%s", why)
        else:
            yield f"the {name} prompts or their columns"

    digests = saved["reward_digests"]
    recorded = [digests] if digests is not None else _trials_digests(spec, saved["trials"])
    edited = {name for each in recorded for name in edited_files(each, definition["reward_digests"])}
    yield from (f"the rewards' file {name}, which was edited" for name in sorted(edited))
    try:
        validate_same_weights(saved["model_identity"], prepared.model.identity, prepared.model.source, "")
    except InputError:
        yield f"the weights in {prepared.config.model}"


def _trials_digests(spec: SweepSpec, trials: Sequence[TrialRecord]) -> Iterator[dict[str, str]]:
    """Yields the digests of each trial's own reward files, for a `sweep.json` that has no digests."""
    for folder in (spec.folder / record.name for record in trials):
        if config := open_run_folder(folder).saved_config():
            yield recorded_digests(folder, config)
