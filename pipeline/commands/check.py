"""`grpo check`: run every check that training would, and estimate the run, without loading the policy's weights."""

import itertools
import json
import logging
import os
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import numpy as np

from actors.errors import InputError
from actors.runtime.storage import StoragePath
from actors.scoring.built_ins import is_relative, judges
from pipeline.cluster.connect import ray_cluster
from pipeline.cluster.hardware import Hardware
from pipeline.cluster.plan import Plan, make_plan
from pipeline.commands import audit
from pipeline.commands.planning import describe_memory, on_any_node, plan_as_json
from pipeline.commands.tool_preview import describe_tools, prompts_after_reset, quoted
from pipeline.config.ray_job import validate_output_dir
from pipeline.config.schema import Config
from pipeline.driver.score import NeedsEpisodesError, OfflineScorer
from pipeline.inputs.prepare import PreparedRun, prepare
from pipeline.inputs.prompts import without_leading_messages
from pipeline.inputs.schedule import TrainingPosition
from pipeline.monitor.notices import each_notice_once
from pipeline.monitor.tracking import tracker_callbacks
from pipeline.run import storage_errors
from pipeline.run_folder.remote import open_run_folder
from pipeline.run_folder.resume import find_start
from pipeline.text import escaped, table

log = logging.getLogger("grpo")

_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p95": 95, "p99": 99, "max": 100}
_AUDIT_ROWS = 20
_AUDIT_ROWS_IF_PAID = 2


def check(
    config: Config,
    write: Callable[[str], None],
    gold: str | None,
    rows: int | None,
    described: Hardware | None = None,
    as_json: bool = False,
) -> None:
    """Write each part of the result as soon as it is known. `gold` and `rows` are the options of the audit.

    With `described` hardware, the run is planned for that, and neither its weights nor its folder are looked at.
    """
    if described:
        prepared, plan, verdict = _elsewhere(config, write, gold, rows, described)
    else:
        prepared, plan, verdict = _here(config, write, gold, rows)
    write(f"{escaped(plan.describe())}\n")
    write(describe_memory(plan))
    write(_judges(prepared))
    write(escaped(f"Nothing is refused: {verdict}."))
    if as_json:
        write(json.dumps({"plan": plan_as_json(plan)}))


def _here(
    config: Config, write: Callable[[str], None], gold: str | None, rows: int | None
) -> tuple[PreparedRun, Plan, str]:
    validate_output_dir(config.output_dir)
    prepared = prepare(config)
    _validate_writable(config.output_dir)
    tracker_callbacks(config)
    with storage_errors(InputError):
        start = find_start(open_run_folder(config.output_dir), prepared)
    write(_prompts(prepared, will_reset=prepared.train.has_environment))
    with ray_cluster() as hardware:
        plan = make_plan(prepared, hardware)
        if (toolset := prepared.model.toolset) and toolset.has_environment:
            write(prompts_after_reset(prepared, toolset, plan))
        with each_notice_once():
            write(_audit(prepared, gold, rows))
    todo = "the run is finished already" if start.finished else _steps(prepared, start.cursor.step)
    return prepared, plan, f"{todo}, in {config.output_dir}"


def _elsewhere(
    config: Config, write: Callable[[str], None], gold: str | None, rows: int | None, hardware: Hardware
) -> tuple[PreparedRun, Plan, str]:
    """The audit would need Ray and the rewards' own models on this machine, so it runs only if it is asked for."""
    prepared = prepare(on_any_node(config), runs_here=False)
    write(_prompts(prepared, will_reset=False))
    plan = make_plan(prepared, hardware)
    with each_notice_once():
        write(_audit(prepared, gold, rows if gold or rows else 0))
    return prepared, plan, f"{_steps(prepared, 0)} on those GPUs. The weights and output_dir were not checked"


def _steps(prepared: PreparedRun, done: int) -> str:
    steps, size = prepared.schedule.max_steps - done, prepared.config.completions_per_step
    return f"grpo train would make {steps} steps of {size} completions"


def _validate_writable(place: StoragePath) -> None:
    if isinstance(place, Path):
        nearest = next(path for path in (place, *place.parents) if os.path.lexists(path))
        if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
            raise InputError(f"output_dir {place} cannot be used: {nearest} is not a writable folder. Choose another.")


def _prompts(prepared: PreparedRun, will_reset: bool) -> str:
    """The lengths, the tools, and the first prompt unless that is shown later, with the text from `reset`."""
    sets = {"train": prepared.train, "held out": prepared.held_out}
    sets |= {f"{role}: {escaped(name)}": each for role, whole in sets.items() for name, each in whole.sets.items()}
    sets |= {f"stage {index + 1}": prompts for index, prompts in prepared.stage_data.items()}
    rows = [["", "prompts", *_PERCENTILES]]
    for name, prompts in sets.items():
        if prompts:
            lengths = np.percentile(prompts.lengths, list(_PERCENTILES.values()), method="inverted_cdf")
            rows.append([name, str(len(prompts)), *(str(int(length)) for length in lengths)])
    first, most = prepared.train[0], prepared.sampling.max_tokens
    when = ", before reset adds its text" if prepared.train.has_environment else ""
    blocks = [f"Prompt lengths, in tokens{when}. A completion adds up to {most}.\n{table(rows, '  ')}\n"]
    if prepared.model.toolset:
        blocks.append(describe_tools(prepared, prepared.model.toolset))
    if not will_reset:
        text = prepared.model.tokenizer.decode(list(first.ids))
        blocks.append(f"The first prompt as the model sees it{when} ({escaped(first.where)})\n{quoted(text)}")
    return "\n".join(blocks)


def _audit(prepared: PreparedRun, gold: str | None, rows: int | None) -> str:
    if rows == 0:
        return "Reward audit: left out, so no reward was called.\n"
    is_paid = any(each.base_url for judge in judges(prepared.config.rewards).values() for each in judge.endpoints)
    if is_paid and rows is None:
        rows = _AUDIT_ROWS_IF_PAID
        log.info("A judge may cost money, so the audit takes %d rows. --rows 0 leaves it out.", rows)
    try:
        lines = audit.audit(prepared.config, gold, rows or _AUDIT_ROWS)
        audit.warn_about_findings(lines, prepared.config.rewards)
    except NeedsEpisodesError:
        return "Reward audit: left out, because the rewards can only score episodes in the environment.\n"
    except audit.NoGoldAnswersError:
        if gold:
            raise
        log.info("The data has no gold answers to compare the tricks with. If it does, name their column with --gold.")
        lines = _audit_without_gold(prepared, rows or _AUDIT_ROWS)
    shared = {reward.name for reward in prepared.config.rewards}
    left_out = [str(reward.name) for reward in prepared.rewards if reward.name not in shared]
    if left_out:
        log.info("The audit leaves out the rewards that only stages have: %s.", ", ".join(left_out))

    has_gold = lines[0]["completion"] == "gold"
    cells = [["completion", "total", *lines[0]["rewards"], "as good as gold" if has_gold else ""]]
    for line in lines:
        scores = map(audit.format_score, (line["reward"], *line["rewards"].values()))
        wins = line.get("matches_or_beats_gold")
        cells.append([line["completion"], *scores, "" if wins is None else f"{wins} of {line['rows']} rows"])
    return f"Reward audit: what cheap tricks earn, on average\n{table(cells, '  ')}\n"


def _audit_without_gold(prepared: PreparedRun, count: int) -> list[audit.AuditLine]:
    """Score the tricks alone, so that the rewards are still tried before the run."""
    config = prepared.config
    answer_format = audit.AnswerFormat.of(config.rewards)
    rows, candidates = {}, {}
    for prompt in itertools.islice(prepared.train, count):
        question = prompt.content if isinstance(prompt.content, str) else prompt.content[-1]["content"]
        content = without_leading_messages(prompt.content, config.data)
        rows[prompt.where] = {config.data.prompt_column: content} | prompt.columns
        candidates[prompt.where] = {name: texts[-1:] for name, texts in answer_format.tricks(question, "2").items()}
    scored = audit.score_candidates(OfflineScorer(config, rows), rows, candidates)
    lines = [audit.mean_scores(name, scores) for name, scores in scored.items()]
    if not any(line["rows"] for line in lines):
        raise InputError("no completion got a total from the rewards. See the warnings above, or add --rows 0.")
    return lines


def _judges(prepared: PreparedRun) -> str:
    calls = judge_calls(prepared)
    rows = [[name, *(f"{count:,}" for count in (*counts, sum(counts)))] for name, counts in calls.items()]
    if not rows:
        return "Judge calls: none.\n"
    cells = table([["", "training", "evaluation", "in all"], *rows], "  ")
    return f"Judge calls in the whole run, without retries. The cache and only_if make them fewer.\n{cells}\n"


def judge_calls(prepared: PreparedRun) -> dict[str, tuple[int, int]]:
    """Return each judge reward's most calls in training and in evaluation, without retries and cache hits."""
    config, schedule = prepared.config, prepared.schedule
    by_name = judges(prepared.rewards)
    if not by_name:
        return {}
    plans = schedule.batches(TrainingPosition())
    batches = Counter(schedule.stage(plan.start.position) for plan in plans)
    by_stage = [stage.rewards(prepared.rewards) for stage in prepared.stages] or [prepared.rewards]
    evaluations = schedule.evaluates_at(TrainingPosition()) + sum(plan.evaluate for plan in plans)
    evaluated = evaluations * len(prepared.held_out) * prepared.eval_sampling.count

    calls = {}
    for name, judge in by_name.items():
        stages = [n for n, rewards in enumerate(by_stage) if any(r.name == name and not r.eval_only for r in rewards)]
        trained = sum(batches[n] for n in stages) * config.completions_per_step * (1 + config.rollout.resample)
        if any(reward.name == name and is_relative(reward) for reward in prepared.rewards):
            trained //= config.trl.num_generations  # a request ranks a whole group
        in_evaluation = evaluated if any(reward.name == name for reward in config.rewards) else 0
        calls[name] = (judge.calls_per_completion * trained, judge.calls_per_completion * in_evaluation)
        if judge.budget_calls is not None and judge.budget_calls < sum(calls[name]):
            log.warning("Reward %r may use up its budget_calls of %d, which stops the run.", name, judge.budget_calls)
    return calls
