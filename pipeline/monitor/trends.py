"""The health rules that need a run's history. docs/reading-a-run.md describes each rule."""

import logging
import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from statistics import mean, median, stdev

import numpy as np

from actors.scoring.built_ins import is_relative
from actors.scoring.config import trained_on
from pipeline.config.schema import Config
from pipeline.events import Control
from pipeline.monitor.health import MOSTLY, PATIENCE, warn_or_stop
from pipeline.run_folder.readers import PROMPTS_ID, CompletionRecord, MetricsLine, groups_of
from pipeline.run_folder.transcripts import written_by_model

log = logging.getLogger("grpo")

_STANDARD_ERRORS = 2  # a change counts once it is this far beyond the noise
_SHORTEST_FLAT_RUN = 20  # steps
_CUT_OFF_BATCHES = 5
_CUT_OFF_FALL = 0.1
_GAP_PER_VERSION = 4  # times max_sampler_gap, because stale weights differ from the learner's by design


class History:
    """What the rules know of a run so far. It starts again with each stage, because the rewards change there."""

    def __init__(self, earlier: Sequence[MetricsLine], batches_left: int) -> None:
        self.batches: list[MetricsLine] = []  # the last step of each batch
        self.evaluations: list[MetricsLine] = []  # those made on the same prompts as the latest
        self.recent: deque[list[list[CompletionRecord]]] = deque(maxlen=PATIENCE)  # the groups of the last batches
        self.scores: defaultdict[str, set[float]] = defaultdict(set)  # up to two distinct scores of each reward
        self.times_scored: Counter[str] = Counter()
        self.batches_left = batches_left
        for line in earlier:
            if "reward" in line:
                self._add_step(line)
            if "eval/reward" in line:
                self._add_evaluation(line)
            for key, score in line.items():
                if key.startswith("rewards/"):
                    self._add_score(key.removeprefix("rewards/"), score)

    def add_batch(self, line: MetricsLine, records: Sequence[CompletionRecord]) -> None:
        self._add_step(line)
        self.batches_left -= 1
        self.recent.append(groups_of(records))
        if records:
            self.times_scored.update(records[0]["rewards"].keys())
        for record in records:
            for name, score in record["rewards"].items():
                self._add_score(name, score)

    def add_evaluation(self, line: MetricsLine, records: Sequence[CompletionRecord]) -> None:
        """Add the line, with the standard error over prompts of each mean under `error/KEY`."""
        means = defaultdict(list)
        for group in groups_of(records):
            scores = {"reward": [record["reward"] for record in group]}
            scores |= {f"rewards/{name}": [record["rewards"][name] for record in group] for name in group[0]["rewards"]}
            for key, values in scores.items():
                known = [value for value in values if value is not None]
                if known:
                    means[f"error/eval/{key}"].append(mean(known))
        errors = {key: stdev(values) / math.sqrt(len(values)) for key, values in means.items() if len(values) > 1}
        self._add_evaluation(line | errors)

    def has_enough(self, batches: int, needed: int = PATIENCE) -> bool:
        """Whether a rule may judge from this many batches. A short run is judged at its end, from what it has."""
        return batches >= needed or not self.batches_left

    def last(self, key: str, count: int = PATIENCE) -> list[float]:
        """Return a metric's values in the last batches, or nothing if there are too few to judge from."""
        values = [line.get(key) for line in self.batches[-count:]]
        known = [value for value in values if value is not None]
        return known if known == values and self.has_enough(len(known), count) else []

    def rewards(self, after: int = 0) -> list[float]:
        return [line["reward"] for line in self.batches if line["step"] > after and line["reward"] is not None]

    def _add_step(self, line: MetricsLine) -> None:
        if self.batches and line.get("stage") != self.batches[-1].get("stage"):
            self.evaluations = [other for other in self.evaluations if other["step"] >= self.batches[-1]["step"]]
            self.batches.clear()
            self.recent.clear()
        if self.batches and "epoch" in line and line["epoch"] == self.batches[-1].get("epoch"):
            self.batches.pop()  # an earlier step on the same batch
        self.batches.append(line)

    def _add_evaluation(self, line: MetricsLine) -> None:
        self.evaluations = [other for other in self.evaluations if other.get(PROMPTS_ID) == line.get(PROMPTS_ID)]
        self.evaluations.append(line)

    def _add_score(self, name: str, score: float | None) -> None:
        if score is not None and len(self.scores[name]) < 2:
            self.scores[name].add(round(score, 12))  # a mean of equal scores may differ from them in its last bit


def has_risen(values: Sequence[float]) -> bool:
    """Whether the later values lie clearly above the first 2, 4, 8, … so that a quick rise to a plateau counts too."""
    if len(values) < 4:
        return False
    series = np.array(values, dtype=float)
    noise = np.diff(series).std() / math.sqrt(2)  # a trend adds little to the differences between neighbours
    for split in {2**power for power in range(1, int(math.log2(len(series))))} | {len(series) // 2}:
        error = noise * math.sqrt(1 / split + 1 / (len(series) - split))
        if series[split:].mean() - series[:split].mean() > _STANDARD_ERRORS * error + 1e-9:
            return True
    return False


def _is_above(first: MetricsLine, second: MetricsLine, key: str) -> bool:
    """Whether the first evaluation is better than the second by more than their noise."""
    if first.get(key) is None or second.get(key) is None:
        return False
    error = max(line.get(f"error/{key}", 0) for line in (first, second))
    return first[key] - second[key] > _STANDARD_ERRORS * error + 1e-9


# A rule returns its messages by their subject, which is a reward, a metric, or "" for the stage as a whole.
Findings = dict[str, str]
Rule = Callable[[History, Config], Findings]


def _trains_on_ranks(config: Config) -> bool:
    """The mean of ranks is the same at every step, so only an evaluation can show progress on them."""
    return any(reward.weight and not reward.eval_only and is_relative(reward) for reward in config.all_rewards)


def _kl(history: History, config: Config) -> Findings:
    values = history.last("kl")
    if not values or median(values) <= config.health.max_kl:
        return {}
    cause = f"KL is {median(values):.3g}, above {config.health.max_kl:g}: the model is far from where it began"
    return {"": f"{cause}. Lower trl.learning_rate or raise trl.beta, and read the completions for reward hacking."}


def _flat_reward(history: History, config: Config) -> Findings:
    rewards = history.rewards()
    steps = history.batches[-1]["step"] - history.batches[0]["step"] + 1
    is_due = steps >= config.health.flat_steps or (not history.batches_left and steps >= _SHORTEST_FLAT_RUN)
    if not is_due or len(rewards) < 4 or has_risen(rewards):
        return {}
    if any(_is_above(later, history.evaluations[0], "eval/reward") for later in history.evaluations[1:]):
        return {}
    if _trains_on_ranks(config) and len(history.evaluations) < 2:
        return {}
    cause = f"The reward is flat: in {steps} steps it has not risen beyond its noise, around {mean(rewards):.3g}"
    return {"": f"{cause}. Raise trl.learning_rate or rollout.completions_per_step, or give partial credit."}


def _identical(history: History, config: Config) -> Findings:
    # Episodes that failed are alike through no choice of the model's.
    ended = (
        [each for each in group if each["finish_reason"] != "failed"] for batch in history.recent for group in batch
    )
    groups = [group for group in ended if len(group) > 1]
    if not groups or not history.has_enough(len(history.recent)):
        return {}
    texts = [[written_by_model(record["completion"]) for record in group] for group in groups]
    counts = Counter(text for group in texts for text in group)
    text, count = counts.most_common(1)[0]
    if count >= MOSTLY * counts.total() and len({str(group[0]["prompt"]) for group in groups}) > PATIENCE:
        cause = f"Completions are identical whatever the prompt: {count} of the last {counts.total()} are {text!r:.60}"
        return {"": f"{cause}. See whether a reward pays for that. Lower trl.learning_rate, or raise trl.temperature."}
    alike = sum(len(set(group)) == 1 for group in texts)
    if alike >= MOSTLY * len(groups) and not has_risen(history.rewards()):  # after a rise, it has learned the answers
        cause = f"Completions are identical within {alike} of the last {len(groups)} groups, so none can be preferred"
        return {"": f"{cause}. Raise trl.temperature, or use harder prompts."}
    return {}


def _cut_off(history: History, config: Config) -> Findings:
    shares = history.last("completions/clipped_ratio", _CUT_OFF_BATCHES)
    # While the share falls, the model is learning to finish.
    if not shares or min(shares) <= config.health.max_cut_off or mean(shares[-2:]) <= mean(shares[:2]) - _CUT_OFF_FALL:
        return {}
    cause = f"{mean(shares):.0%} of completions are cut off at {config.trl.max_completion_length} tokens"
    return {"": f"{cause}, so the rewards see no ending. Raise trl.max_completion_length, or add a length reward."}


def _tool_budget(history: History, config: Config) -> Findings:
    shares = history.last("tools/over_budget_ratio")
    if not shares or median(shares) <= config.health.max_over_budget:
        return {}
    cause = (
        f"{median(shares):.0%} of episodes end without an answer, because a tool's result does not fit in "
        f"{config.trl.max_completion_length} tokens"
    )
    return {"": f"{cause}. Raise trl.max_completion_length, or have the tools return less."}


def _constant_reward(history: History, config: Config) -> Findings:
    trained = trained_on(config.all_rewards)
    return {
        name: f"Reward {name!r} has given every completion {min(history.scores[name]):g} so far, and a constant "
        "teaches nothing. If that is a surprise, compare its args with completions/, or try it with grpo score."
        for name, times in history.times_scored.items()
        if name in trained and len(history.scores[name]) == 1 and history.has_enough(times)
    }


def _sampler(history: History, config: Config) -> Findings:
    if not config.trl.learner_follows_sampler:
        return {}
    gaps = history.last("sampling/sampling_logp_difference/mean")
    staleness = max(history.last("staleness"), default=0)
    if not gaps or median(gaps) <= config.health.max_sampler_gap * (1 + _GAP_PER_VERSION * staleness):
        return {}
    cause = f"The sampler disagrees with the learner: log-probabilities differ by {median(gaps):.3g} per token"
    if staleness:
        return {"": f"{cause}. Lower rollout.max_staleness or trl.learning_rate."}
    return {"": f"{cause}. Give both the same precision, or try generators.engine=transformers."}


def _held_out(history: History, config: Config) -> Findings:
    *earlier, now = history.evaluations
    findings = {}
    for key in ("eval/reward", *(f"eval/rewards/{reward.name}" for reward in config.rewards if reward.eval_only)):
        best = max((line for line in earlier if line.get(key) is not None), key=lambda line: line[key], default=None)
        if not best or not _is_above(best, now, key):
            continue
        is_rising = has_risen(history.rewards(after=best["step"]))
        if is_rising or _trains_on_ranks(config):
            findings[key] = (
                f"{'The training reward is rising while held-out' if is_rising else 'Held-out'} "
                f"{key.removeprefix('eval/')} has fallen, from {best[key]:.3g} at step {best['step']} to "
                f"{now[key]:.3g}: the model overfits, or exploits a reward. "
                "Read the completions. Add prompts, raise trl.beta, or lower trl.max_steps."
            )
    return findings


# Each rule is listed by its key in the config's `health` section.
_AFTER_A_BATCH: dict[str, Rule] = {
    "kl": _kl,
    "flat_reward": _flat_reward,
    "identical": _identical,
    "cut_off": _cut_off,
    "tool_budget": _tool_budget,
    "constant_reward": _constant_reward,
    "sampler": _sampler,
}
_AFTER_AN_EVALUATION: dict[str, Rule] = {"held_out": _held_out}


class Trends:
    """Applies the rules after each batch and each evaluation, and reports each finding once."""

    def __init__(self, config: Config, history: History) -> None:
        self._config = config
        self._history = history
        self._reported: set[tuple[str, object]] = set()
        self.may_stop = any(getattr(config.health, key) == "stop" for key in _AFTER_A_BATCH | _AFTER_AN_EVALUATION)
        if config.health.kl == "stop" and not config.trl.beta:
            log.warning("health.kl cannot stop this run: KL is measured only when trl.beta is above 0.")
        if config.health.held_out == "stop" and config.trl.eval_strategy == "steps" and not config.trl.eval_steps:
            log.warning("health.held_out cannot stop this run before its end. Set trl.eval_steps.")

    def trained(self, line: MetricsLine, records: Sequence[CompletionRecord]) -> Control:
        self._history.add_batch(line, records)
        return self._apply(_AFTER_A_BATCH, line["step"])

    def evaluated(self, line: MetricsLine, records: Sequence[CompletionRecord]) -> Control:
        self._history.add_evaluation(line, records)
        return self._apply(_AFTER_AN_EVALUATION, line["step"])

    def _apply(self, rules: dict[str, Rule], step: int) -> Control:
        control = Control()
        stage = self._history.batches[-1].get("stage") if self._history.batches else None
        for key, rule in rules.items():
            for subject, message in rule(self._history, self._config).items():
                if (key, subject or stage) not in self._reported:
                    self._reported.add((key, subject or stage))
                    control |= warn_or_stop(self._config.health, key, step, message)
        return control
