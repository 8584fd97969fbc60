"""Puts several runs on an equal footing for `grpo eval`: the same rows, the same sampling and the same rewards."""

import json
import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from actors.errors import InputError
from actors.scoring.config import RewardConfig
from pipeline.commands.trained_run import TrainedRun
from pipeline.config.schema import Config
from pipeline.config.tools import factories
from pipeline.data.table import folded
from pipeline.inputs.prompt_sets import Prompts
from pipeline.inputs.reward_files import reward_digests

log = logging.getLogger("grpo")

# These belong to a model, because it was trained to be prompted and stopped so. Every other key is the first run's.
_OWN_SECTIONS = ("model", "lora", "data", "stages", "tokenizer", "tools")
_OWN_TRL_KEYS = ("model_init_kwargs", "chat_template_kwargs", "generation_kwargs", "trust_remote_code")

_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p")  # greedy decoding has no use for them
_GIVE_DATA = "Give prompts for all of them with data.eval=FILE."


def common_configs(runs: Sequence[TrainedRun]) -> list[Config]:
    """Return the config that each run is evaluated with. All get the largest limits on a completion."""
    first = runs[0]
    longest = max(run.config.trl.max_completion_length for run in runs)
    if any(run.config.trl.max_completion_length != longest for run in runs):
        log.warning("The runs differ in trl.max_completion_length, so all get the largest, %d.", longest)
    limits = {"max_completion_length": longest, "max_tool_calling_iterations": _most_rounds(runs)}
    configs = []
    for run in runs:
        _compare_tools(run, first)
        if _weights(run) != _weights(first):
            log.warning("%s was trained on other rewards, and is scored with those of %s.", run.name, first.name)
        for key in ("repetition_penalty", *(_SAMPLING_KEYS if first.config.trl.num_generations_eval else ())):
            if getattr(run.config.trl, key) != getattr(first.config.trl, key):
                log.warning("%s has another trl.%s, and is evaluated with that of %s.", run.name, key, first.name)
        own = {key: getattr(run.config.trl, key) for key in _OWN_TRL_KEYS} | limits
        sections = {key: getattr(run.config, key) for key in _OWN_SECTIONS}
        configs.append(first.config.model_copy(update=sections | {"trl": first.config.trl.model_copy(update=own)}))
    return configs


def code_identity(config: Config, key: str) -> list[Any]:
    """What `tools` or `environment` names, and the digests of its files, wherever those are."""
    named = dict(enumerate(config.tools)) if key == "tools" else factories(config.environment)
    code = [RewardConfig(fn=source) for source in named.values()]
    digests = {}
    with suppress(OSError):  # loading the code will report a missing file
        digests = reward_digests(code, config.search_path)
    return [list(named), [each.function_name for each in code], sorted(digests.values())]


def _most_rounds(runs: Sequence[TrainedRun]) -> int | None:
    limits = {run.config.trl.max_tool_calling_iterations for run in runs if run.config.has_episodes}
    if len(limits) > 1:
        log.warning("The runs differ in trl.max_tool_calling_iterations, so all get the loosest limit.")
    return None if None in limits else max((limit or 0 for limit in limits), default=None)


def _compare_tools(run: TrainedRun, first: TrainedRun) -> None:
    """A model keeps its plain tools. An environment sets the task and scores it, so all get the first run's."""
    ours, theirs = run.config, first.config
    if (ours.environment is None) != (theirs.environment is None):
        raise InputError(
            f"only one of {first.name} and {run.name} has an environment, so their tasks differ. Evaluate each by "
            "itself, or give both the same one with environment=FILE.py:CLASS."
        )
    if code_identity(ours, "environment") != code_identity(theirs, "environment"):
        log.warning("%s has another environment, and is evaluated in that of %s.", run.name, first.name)
    if code_identity(ours, "tools") != code_identity(theirs, "tools"):
        log.warning("%s and %s have different tools, and each model calls its own.", first.name, run.name)


def setup_of(run: TrainedRun, config: Config) -> str:
    """Return a key that is equal for runs whose prompts, and whose generators for adapters, are the same."""
    plain = config.plain()
    if plain["lora"]:  # Its other keys can decide which engine is able to serve the adapter.
        plain["lora"] = {key: value for key, value in plain["lora"].items() if key not in ("r", "lora_alpha")}
    return json.dumps([plain, run.saved["run"].get("model_identity")], sort_keys=True)


def shared_positions(runs: Sequence[TrainedRun], held_out: Sequence[Prompts]) -> list[list[int]]:
    """Return, for each run, the positions of the rows that all runs hold out, in the order of the first run's.

    A row that one run has trained on, or that is too long for it, is thus left out for all.
    """
    first, positions = runs[0], [_positions(prompts) for prompts in held_out]
    for run, own in zip(runs, positions, strict=True):
        if own.keys() != positions[0].keys() and _source(run) != _source(first):
            raise InputError(f"{first.name} and {run.name} have different held-out prompts. {_GIVE_DATA}")
    for name in held_out[0].sets or [""]:
        parts = [prompts.sets.get(name, prompts) for prompts in held_out]
        trained_on = [run.name for run, prompts in zip(runs, parts, strict=True) if prompts.is_trained_on]
        if 0 < len(trained_on) < len(runs):
            what = f"the prompts of {name}" if name else "these prompts"
            raise InputError(f"{trained_on[0]} has trained on all {what}, unlike other runs. {_GIVE_DATA}")
    shared = [row for row in positions[0] if all(row in own for own in positions)]
    if not shared:
        raise InputError(f"no prompt is held out by every run. {_GIVE_DATA} They also need one data.prompt_column.")
    kept = {held_out[0][positions[0][row]].set_name for row in shared}
    for name in held_out[0].sets.keys() - kept:
        log.warning("No prompt of %s is held out by every run, so it has no result.", name)
    return [[own[row] for row in shared] for own in positions]


def _weights(run: TrainedRun) -> dict[str, float]:
    return {reward["name"]: reward["weight"] for reward in run.saved["rewards"] if not reward.get("eval_only")}


def _source(run: TrainedRun) -> Any:
    data = run.config.plain()["data"]
    return data["eval"] or {"part of": data["train"]}


def _positions(prompts: Prompts) -> dict[tuple[str, int], int]:
    """Index the rows by their question and columns, which no template changes. A repeated row counts each time."""
    positions, seen = {}, Counter[str]()
    for position, row in enumerate(prompts):
        question = row.content if isinstance(row.content, str) else row.content[-1]["content"]
        columns = {folded(name): value for name, value in row.columns.items() if value is not None}
        text = json.dumps([question, columns], sort_keys=True, default=str)
        positions[text, seen[text]] = position
        seen[text] += 1
    return positions
