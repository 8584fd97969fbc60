"""`grpo eval`: is the trained model better than the one it started from, or than other runs and checkpoints?"""

import glob
import hashlib
import json
import logging
import math
import os
import re
import textwrap
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from actors.errors import InputError, RunError, errors_under, suggest
from actors.masking import leaves, masked_values
from actors.scoring.built_ins import as_scored
from actors.scoring.loading import traits
from pipeline.commands.comparison import Records, compare, with_one_worst_score
from pipeline.commands.pairing import code_identity, common_configs, setup_of, shared_positions
from pipeline.commands.trained_run import TrainedRun, open_run, validate_no_objects
from pipeline.config.schema import Config
from pipeline.data.config import FROM_ENVIRONMENT, DataSource
from pipeline.inputs.reward_files import reward_digests
from pipeline.monitor.notices import each_notice_once
from pipeline.report import cost
from pipeline.report.results import as_rows, caption, heading
from pipeline.report.run_report import write_report
from pipeline.report.selection import TEST, data_names, role, selections
from pipeline.rollout.batch import ScoredBatch
from pipeline.run_folder.evaluations import (
    EvaluatedModel,
    PassRule,
    Result,
    prompt_hashes,
    write_last_result,
    write_result,
)
from pipeline.run_folder.readers import groups_of
from pipeline.text import escaped, table

if TYPE_CHECKING:  # It imports TRL, which a refusal of bad input should not have to wait for.
    from pipeline.inputs.prepare import PreparedRun

log = logging.getLogger("grpo")

_ALL_SETS = "all sets"
_TASKS_WITHOUT_DATA = 100


@dataclass(frozen=True)
class Options:
    ks: Sequence[int]
    pass_reward: str | None
    pass_score: float | None
    as_json: bool


@dataclass(frozen=True)
class _Model:
    """One of the models that are compared, and the rows that it is compared on."""

    run: TrainedRun
    prepared: "PreparedRun"
    positions: list[int]  # among its own held-out prompts
    is_base: bool = False  # it is the model that the run started from


def evaluate(names: Sequence[str], overrides: Sequence[str], options: Options, write: Callable[[str], None]) -> None:
    """Compare one run with its base, or several with the first of them.

    The result is stored and printed before Ray shuts down, so a crash there loses nothing.
    """
    with ExitStack() as stack:
        runs = [stack.enter_context(open_run(names[0], overrides))]
        runs += [stack.enter_context(open_run(name, overrides, uses_rewards=False)) for name in names[1:]]
        config = runs[0].config
        samples = config.trl.num_generations_eval or 1
        if (k := max(options.ks, default=1)) > samples:
            raise InputError(f"pass@{k} takes at least that many completions per prompt. Add --samples {k}.")
        ks = sorted(set(options.ks) or {samples, *(2**power for power in range(samples.bit_length()))})
        passing = _pass_rule(config, options.pass_reward, options.pass_score, is_needed=bool(options.ks))
        models = _models(runs)
        from pipeline.driver.evaluate import evaluating

        weights = [(model.prepared, None if model.is_base else model.run.weights) for model in models]
        batches = stack.enter_context(evaluating(weights, runs[0].cursor, runs[0].reward_states))
        _validate_rewards_worked(models, batches)
        records = with_one_worst_score(list(map(_paired_records, models, batches)), config.rewards)
        by_set, created = _by_set(records), datetime.now(UTC).isoformat()
        results = {name: _result(name, models, each, passing, ks, created) for name, each in by_set.items()}
        results[""].judges = cost.in_metrics(batch.metrics() for batch in dict.fromkeys(batches))
        for run in {str(run.folder): run for run in reversed(runs)}.values():
            try:
                _store(run, models, results, by_set)
            except (OSError, InputError) as error:
                log.warning("The report and the model card of %s may lack this result: %s", run.name, error)
        if passing and samples == 1:
            log.info("For pass@k above 1, add --samples 8.")
        write(json.dumps(_printed(results)) if options.as_json else _described(results))


def _models(runs: Sequence[TrainedRun]) -> list[_Model]:
    """Read and check every run's model and prompts. Runs that differ only in their weights share that work."""
    runs = list(map(_with_tasks, runs))
    configs = common_configs(runs)
    setups: dict[str, PreparedRun] = {}
    prepared = []
    for run, config in zip(runs, configs, strict=True):
        with errors_under(run.name) if len(runs) > 1 else nullcontext(), each_notice_once():
            _validate_inputs_exist(config)
            from pipeline.driver.evaluate import prepare_evaluation

            if (setup := setup_of(run, config)) not in setups:
                setups[setup] = prepare_evaluation(config, run.saved["run"].get("model_identity") or {})
            prepared.append(setups[setup])
    models = list(map(_Model, runs, prepared, shared_positions(runs, [each.held_out for each in prepared])))
    return models if len(models) > 1 else [_Model(runs[0], prepared[0], models[0].positions, is_base=True), *models]


def _with_tasks(run: TrainedRun) -> TrainedRun:
    """A run without any data is evaluated on further tasks that its environment writes."""
    data = run.config.data
    if data.eval or not (isinstance(data.train, DataSource) and data.train.names == [FROM_ENVIRONMENT]):
        return run
    tasks = {"eval": data.train, "max_eval_prompts": data.max_eval_prompts or _TASKS_WITHOUT_DATA}
    return replace(run, config=run.config.model_copy(update={"data": data.model_copy(update=tasks)}))


def _paired_records(model: _Model, batch: ScoredBatch) -> Records:
    """Return the completions of the shared rows, numbered alike for every model."""
    uses = (completion.tool_use for scored in batch.groups for completion in scored.group.completions)
    counts = ({"tool_calls": use.calls, "tool_errors": use.errors} if use else {} for use in uses)
    groups = groups_of(record | own for record, own in zip(batch.records(), counts, strict=True))
    return [record | {"position": new} for new, old in enumerate(model.positions) for record in groups[old]]


def _by_set(records: list[Records]) -> dict[str, list[Records]]:
    """Return every model's records under the empty name, and then those of each of the first model's named sets."""
    sets = {record["position"]: record.get("set", "") for record in records[0]}
    return {
        name: [[record for record in each if name in ("", sets[record["position"]])] for each in records]
        for name in dict.fromkeys(["", *sets.values()])
    }


def _result(
    set_name: str, models: list[_Model], records: list[Records], passing: PassRule | None, ks: list[int], created: str
) -> Result:
    config, held_out = models[0].prepared.config, models[0].prepared.held_out
    prompts, count = held_out.sets.get(set_name, held_out), len(groups_of(records[0]))
    sources = data_names(config.plain()["data"])
    data = sources.get(set_name) or ", ".join(sources.values())
    described = []
    for model, own in zip(models, records, strict=True):
        failures = Counter(reward for record in own for reward in record["failures"])
        if model.is_base:
            described.append(EvaluatedModel(name="base", failures=failures))
        else:
            name, step = "trained" if models[0].is_base else model.run.name, model.run.cursor.step
            described.append(EvaluatedModel(name=name, step=step, weights=model.run.fingerprint, failures=failures))
    return Result(
        name=set_name or (_ALL_SETS if held_out.sets else data),
        data=data,
        created=created,
        prompts=count,
        left_out=prompts.left_out,
        not_shared=len(prompts) - count,
        on_training_prompts=prompts.is_trained_on,
        samples=config.trl.num_generations_eval or 1,
        temperature=config.trl.temperature if config.trl.num_generations_eval else 0.0,
        passing=passing,
        models=described,
        measures=compare(records, passing, ks),
    )


def _printed(results: dict[str, Result]) -> dict[str, Any]:
    sets = {name: result.printed() for name, result in results.items() if name}
    return results[""].printed() | ({"sets": sets} if sets else {})


def _described(results: dict[str, Result]) -> str:
    blocks = []
    for result in results.values():
        named = [escaped(heading(result))] if len(results) > 1 else []
        blocks += [*named, table(as_rows(result)), escaped(textwrap.fill(caption(result), 100))]
    return "\n\n".join(blocks)


def _store(
    run: TrainedRun, models: list[_Model], results: dict[str, Result], records: dict[str, list[Records]]
) -> None:
    """Give a run the results, with the completions of its own models, and write its report again."""
    sets = {name: result for name, result in results.items() if name}
    for name, result in (sets or results).items():
        result, completions = result.model_copy(deep=True), {}
        for model, described, of_model in zip(models, result.models, records[name], strict=True):
            if str(model.run.folder) == str(run.folder):
                of_model = masked_values(of_model)
                result.prompt_hashes = prompt_hashes(of_model)
                if run.config.trl.log_completions is not False:
                    described.completions = "base.jsonl" if model.is_base else f"step-{described.step}.jsonl"
                    completions[described.completions] = of_model
        folder = write_result(run.folder, _folder_name(result, models), result, completions)
        log.info("The result is kept in %s.", folder)
        chosen_by = selections(run.folder, run.cursor.step)
        if chosen_by and not (worth := role(result, chosen_by)).startswith(TEST):
            log.warning("For %s, %s is %s. Test it with data.eval=FILE.", run.name, heading(result), worth)
    if models[0].is_base:
        write_last_result(run.folder, _printed(results))
    write_report(run.folder)


def _folder_name(result: Result, models: list[_Model]) -> str:
    """Name a result after its data. Only a repeat of the very same evaluation gets the same name, and replaces it."""
    first, prepared = models[0].prepared, [model.prepared for model in models]
    definition = [
        result.model_dump(include={"samples", "temperature", "passing", "prompt_hashes"}),
        [[model.weights for model in result.models], list(result.measures)],
        [[each.held_out.digest() for each in prepared], first.config.plain()["rewards"]],
        reward_digests(first.config.rewards, first.config.search_path),
        [[asdict(each.eval_sampling), each.config.plain()["trl"]["model_init_kwargs"]] for each in prepared],
        first.config.trl.seed,
        *(_tools_definition(each.config) for each in prepared if _has_parser_or_tools(each.config)),
    ]
    digest = hashlib.sha256(json.dumps(definition).encode()).hexdigest()[:8]
    name = re.sub(r"[^\w.-]+", "-", str(result.name), flags=re.ASCII).strip("-.")[:60] or "prompts"
    what = f"step-{result.models[1].step}" if result.is_against_base else f"{len(models)}-models"
    return f"{name}-{what}-{digest}"


def _has_parser_or_tools(config: Config) -> bool:
    return config.has_episodes or config.tokenizer.response_template is not None


def _tools_definition(config: Config) -> list[Any]:
    limit = config.trl.max_tool_calling_iterations
    return [code_identity(config, "tools"), code_identity(config, "environment"), config.plain()["tokenizer"], limit]


def _pass_rule(config: Config, given: str | None, at_least: float | None, is_needed: bool) -> PassRule | None:
    """Choose the reward that decides a pass: the given one, or else the only built-in that checks the answer."""
    names = [str(reward.name) for reward in config.rewards]
    if given is not None and given not in names:
        raise InputError(f"--pass-reward {given!r} is not a reward of this run. {suggest(given, names)}")
    if at_least is not None and not math.isfinite(at_least):
        raise InputError("--pass-score should be a finite number.")
    checks = [str(reward.name) for reward in config.rewards if traits(as_scored(reward).fn).checks_answer]
    if given or len(checks) == 1:
        return PassRule(reward=given or checks[0], at_least=1.0 if at_least is None else at_least)
    question = f"say which reward decides a pass: add --pass-reward with one of {', '.join(checks or names)}."
    if is_needed or at_least is not None:
        raise InputError(question)
    log.warning("There is no pass@k unless you %s", question)
    return None


def _validate_inputs_exist(config: Config) -> None:
    """Refuse a run whose model, data or code is gone, and name the overrides that would supply them."""
    data = "train" if config.data.eval_fraction else "eval"
    validate_no_objects(config, [f"data.{data}", "rewards", "tools", "environment"])
    sources = {"data": {data: config.plain()["data"][data]}}
    used = {".".join(keys): value for keys, value in leaves(sources) if isinstance(value, str)}
    paths = {"model": config.model} | {key: text for key, text in used.items() if key.endswith(".path")}
    missing = {key: path for key, path in paths.items() if os.path.isabs(path) and not os.path.exists(path)}
    gone = {key: path for key, path in missing.items() if not glob.glob(path, recursive=True)}  # it may be a pattern
    if gone:
        keys = " ".join(f"{key.removesuffix('.path')}=PATH" for key in gone)
        raise InputError(f"cannot find {', '.join(gone.values())}. Say where it is now, by adding: {keys}")


def _validate_rewards_worked(models: list[_Model], batches: list[ScoredBatch]) -> None:
    """A broken reward is an error, or it would look like a model that is always wrong.

    Models that are prompted in another way are checked apart, because a reward may be unable to read their completions.
    """
    for prepared in {id(model.prepared): model.prepared for model in models}.values():
        alike = {
            batch: model.run.name for model, batch in zip(models, batches, strict=True) if model.prepared is prepared
        }
        size, whose = sum(batch.size for batch in alike), " and ".join(dict.fromkeys(alike.values()))
        for reward in prepared.config.rewards:
            failures = [failure for batch in alike for failure in batch.failures()[str(reward.name)]]
            if not failures:
                continue
            fatal = [failure for failure in failures if failure.stops_the_run]
            cause, _ = Counter(failure.cause for failure in fatal or failures).most_common(1)[0]
            problem = f"{reward.name!r} failed on {len(failures)} of {size} completions of {whose}"
            if fatal or len(failures) == size:
                raise RunError(f"reward {problem}: {cause}.")
            log.warning("Reward %s, which get its worst score: %s.", problem, cause)
