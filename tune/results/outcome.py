"""What a trial has reached. It is copied to `outcomes/`, so the ranking survives deleting the trial's run folder."""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from statistics import fmean

from pydantic import TypeAdapter, ValidationError

from actors.runtime.storage import StoragePath, atomic_write
from actors.scoring.loading import traits
from pipeline.config import yaml_text
from pipeline.events import Evaluated
from pipeline.report import cost
from pipeline.run_folder.readers import PROMPTS_ID, SAMPLE_SIZE, CompletionRecord, MetricsLine, read_lines, read_metrics
from tune.definition.metric import EvaluationScores, Metric
from tune.results.result import Result
from tune.results.sweep_file import SweepSummary, TrialRecord

FOLDER = "outcomes"


@dataclass(frozen=True)
class Outcome:
    used: int = 0  # training completions
    judge_calls: int = 0
    judge_counts: dict[str, float] = field(default_factory=dict)  # all judges' tokens, rejections and cost
    training: dict[int, float | None] = field(default_factory=dict)  # the training reward, by completions used
    held_out: dict[int, float | None] = field(default_factory=dict)  # the metric, by completions used
    held_out_reward: dict[int, float | None] = field(default_factory=dict)  # eval/reward, by completions used
    scores: dict[int, EvaluationScores] = field(default_factory=dict)  # only where completions were seen
    by_prompt: dict[int, dict[int, float]] = field(default_factory=dict)  # follows from `scores`, and is not stored
    training_s: float = 0
    evaluation_s: float = 0  # the time that it waited for evaluations

    # These describe the last evaluation.
    kl: float | None = None
    length: float | None = None

    @property
    def evaluated_at(self) -> int:
        return max(self.held_out, default=0)

    def first_evaluation_from(self, used: int) -> int:
        """Returns the completions at the first evaluation from `used` on, or else at the last one."""
        return min((at for at in self.held_out if at >= used), default=self.evaluated_at)

    def result(self, at: int, sign: int) -> Result | None:
        return Result.of(self.held_out.get(at), [self.by_prompt.get(at, {})], sign)


_FORMAT = TypeAdapter(Outcome)


def read_outcome(sweep: SweepSummary, record: TrialRecord, latest: Evaluated | None = None) -> Outcome:
    """`latest` is an evaluation that the trial has just made."""
    kept = _stored(sweep, record)
    return kept if kept.used and not record.is_under_way else _read(sweep, sweep.folder / record.name, kept, latest)


def updated_outcome(sweep: SweepSummary, record: TrialRecord, latest: Evaluated | None = None) -> Outcome:
    """Reads a trial's outcome, and stores it."""
    outcome = read_outcome(sweep, record, latest)
    if outcome != _stored(sweep, record):
        atomic_write(_file(sweep, record), _FORMAT.dump_json(outcome, exclude_defaults=True))
    return comparable_outcomes([outcome], sweep.metric)[0]


def comparable_outcomes(outcomes: Sequence[Outcome], metric: Metric) -> list[Outcome]:
    """Recomputes the outcomes on the same prompts and with the same worst score."""
    values = iter(metric.by_prompt([scores for outcome in outcomes for scores in outcome.scores.values()]))
    counted = []
    for outcome in outcomes:
        own = {used: next(values) for used in outcome.scores}
        means = {used: fmean(by_prompt.values()) if by_prompt else None for used, by_prompt in own.items()}
        counted.append(replace(outcome, held_out=outcome.held_out | means, by_prompt=own))
    return counted


def has_results(folder: StoragePath) -> bool:
    """Whether the trial in this run folder was evaluated after step 0."""
    return any(line["step"] and "eval/reward" in line for line in read_metrics(folder / "metrics.jsonl"))


def _file(sweep: SweepSummary, record: TrialRecord) -> StoragePath:
    return sweep.folder / FOLDER / f"{record.name}.json"


def _stored(sweep: SweepSummary, record: TrialRecord) -> Outcome:
    with suppress(FileNotFoundError, ValidationError):  # It is then rebuilt from the run folder.
        return _FORMAT.validate_json(_file(sweep, record).read_bytes())
    return Outcome()


def _read(sweep: SweepSummary, folder: StoragePath, kept: Outcome, latest: Evaluated | None) -> Outcome:
    lines = read_metrics(folder / "metrics.jsonl")
    if not lines:
        return Outcome()
    config = yaml_text.read(folder / "config.yaml")

    def used(line: MetricsLine) -> int:
        return math.ceil(line["step"] / config["trl"]["num_iterations"]) * config["rollout"]["completions_per_step"]

    batches = {used(line): line for line in lines}  # Each step of a batch repeats the batch's metrics.
    evaluated = {count: line for count, line in batches.items() if "eval/reward" in line}
    scores = {}
    for count, line in evaluated.items():
        if latest and latest.step == line["step"]:
            scores[count] = _scores(sweep, line, latest.records)
        elif count in kept.scores:
            scores[count] = kept.scores[count]
        elif records := read_lines(folder / "completions" / f"eval-{line['step']:06d}.jsonl"):
            scores[count] = _scores(sweep, line, records)

    at = max(evaluated, default=0)
    kls = [line.get(key) for line in lines if at and used(line) == at for key in ("kl", "sampled_kl")]
    spent = Counter[str]()
    for counts in cost.in_metrics(batches.values()).values():
        spent.update({kind: counts[kind] for kind in cost.KINDS if kind in counts})
    return Outcome(
        used=used(lines[-1]),
        judge_calls=round(spent.pop("calls", 0)),
        judge_counts=dict(spent),
        training={count: line["reward"] for count, line in batches.items() if "reward" in line},
        held_out={count: line.get(sweep.metric.name) for count, line in evaluated.items()},
        held_out_reward={count: line["eval/reward"] for count, line in evaluated.items()},
        scores=scores,
        training_s=sum(line.get("step_time") or 0 for line in lines),
        evaluation_s=sum(line.get("time/waiting_for_evaluation", line.get("time/evaluation")) or 0 for line in lines),
        kl=next((kl for kl in kls if kl is not None), None),
        length=evaluated[at].get("eval/completions/mean_length") if at else None,
    )


def _scores(sweep: SweepSummary, line: MetricsLine, records: list[CompletionRecord]) -> EvaluationScores:
    """Scores an evaluation. One without a prompts id has `adaptive`'s weight and training rows removed."""
    if SAMPLE_SIZE in line:
        return replace(sweep.metric.scores(records), sample=tuple(sorted({each["position"] for each in records})))
    if PROMPTS_ID in line:
        return sweep.metric.scores(records)
    for name in (str(reward.name) for reward in sweep.rewards if traits(reward.fn).weighting):
        weight = line.get(f"eval/logged/{name}/weight") or 1
        for record in records:
            record["rewards"][name] = record["rewards"][name] and record["rewards"][name] / weight

    held_out = sweep.held_out
    if not held_out.left_out:
        return sweep.metric.scores(records)
    positions = {prompt.where: position for position, prompt in enumerate(held_out)}
    rows = [record["row"] for record in records]
    if positions.keys().isdisjoint(rows):  # The file was renamed, but its rows keep their numbers.
        positions = {where.rpartition(" ")[2]: position for where, position in positions.items()}
        rows = [where.rpartition(" ")[2] for where in rows]
    records = [each | {"position": positions[row]} for each, row in zip(records, rows, strict=True) if row in positions]
    unasked = set(range(len(held_out))) - {record["position"] for record in records}
    return replace(sweep.metric.scores(records), unasked=tuple(sorted(unasked)))
