"""The health rules that read a run's history. Each yields a cause and a remedy, by what it is about."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from statistics import mean, median

from actors.scoring.config import trained_on
from pipeline.config.schema import Config
from pipeline.events import Control
from pipeline.monitor.health import MOSTLY, PATIENCE, act
from pipeline.monitor.history import CLEARLY, History, Line, has_risen
from pipeline.run_folder.readers import Record, text_of

log = logging.getLogger("grpo")

_SHORTEST_FLAT_RUN = 20  # steps
_CUT_OFF_BATCHES, _CUT_OFF_FALL = 5, 0.1
_GAP_PER_VERSION = 4  # times max_sampler_gap: stale weights differ from the learner's by design

Findings = Iterator[tuple[str, str]]
Rule = Callable[[History, Config], Findings]


def _kl(history: History, config: Config) -> Findings:
    if (values := history.last("kl")) and median(values) > config.health.max_kl:
        cause = f"KL is {median(values):.3g}, above {config.health.max_kl:g}: the model is far from where it began"
        yield "", f"{cause}. Lower trl.learning_rate or raise trl.beta, and read the completions for reward hacking."


def _flat_reward(history: History, config: Config) -> Findings:
    rewards, steps = history.rewards(), history.batches[-1]["step"] - history.batches[0]["step"] + 1
    is_due = steps >= config.health.flat_steps or (not history.batches_left and steps >= _SHORTEST_FLAT_RUN)
    if is_due and len(rewards) >= 4 and not has_risen(rewards):
        evaluations = history.evaluations
        if not any(_is_above(later, evaluations[0], "eval/reward") for later in evaluations[1:]):
            cause = (
                f"The reward is flat: in {steps} steps it has not risen beyond its noise, around {mean(rewards):.3g}"
            )
            yield "", f"{cause}. Raise trl.learning_rate or rollout.completions_per_step, or give partial credit."


def _identical(history: History, config: Config) -> Findings:
    groups = [group for batch in history.recent for group in batch]
    if not groups or (len(history.recent) < PATIENCE and history.batches_left):
        return
    texts = [[text_of(record["completion"]) for record in group] for group in groups]
    counts, alike = Counter(text for group in texts for text in group), sum(len(set(group)) == 1 for group in texts)
    text, count = counts.most_common(1)[0]
    if count >= MOSTLY * counts.total() and len({str(group[0]["prompt"]) for group in groups}) > PATIENCE:
        cause = f"Completions are identical whatever the prompt: {count} of the last {counts.total()} are {text!r:.60}"
        yield "", f"{cause}. See whether a reward pays for that. Lower trl.learning_rate, or raise trl.temperature."
    elif alike >= MOSTLY * len(groups) and not has_risen(history.rewards()):  # or it has learned the answers
        cause = f"Completions are identical within {alike} of the last {len(groups)} groups, so none can be preferred"
        yield "", f"{cause}. Raise trl.temperature, or use harder prompts."


def _cut_off(history: History, config: Config) -> Findings:
    shares = history.last("completions/clipped_ratio", _CUT_OFF_BATCHES)
    # While the share falls, the model is learning to finish.
    if shares and min(shares) > config.health.max_cut_off and mean(shares[-2:]) > mean(shares[:2]) - _CUT_OFF_FALL:
        cause = f"{mean(shares):.0%} of completions are cut off at {config.trl.max_completion_length} tokens"
        yield "", f"{cause}, so the rewards see no ending. Raise trl.max_completion_length, or add a length reward."


def _constant_reward(history: History, config: Config) -> Findings:
    counts = trained_on(config.all_rewards)
    for name, times in history.times_scored.items():
        if (
            name in counts
            and len(scores := history.scores[name]) == 1
            and (times >= PATIENCE or not history.batches_left)
        ):
            cause = f"Reward {name!r} has given every completion {min(scores):g} so far, and a constant teaches nothing"
            yield (
                name,
                f"{cause}. If that is a surprise, compare its args with completions/, or try it with grpo score.",
            )


def _sampler(history: History, config: Config) -> Findings:
    gaps, staleness = history.last("sampling/sampling_logp_difference/mean"), max(history.last("staleness"), default=0)
    if gaps and median(gaps) > config.health.max_sampler_gap * (1 + _GAP_PER_VERSION * staleness):
        cause = f"The sampler disagrees with the learner: log-probabilities differ by {median(gaps):.3g} a token"
        stale = "Lower rollout.max_staleness or trl.learning_rate"
        yield (
            "",
            f"{cause}. {stale if staleness else 'Give both one precision, or try generators.engine=transformers'}.",
        )


def _held_out(history: History, config: Config) -> Findings:
    *earlier, now = history.evaluations
    for key in ("eval/reward", *(f"eval/rewards/{reward.name}" for reward in config.rewards if reward.eval_only)):
        best = max((line for line in earlier if line.get(key) is not None), key=lambda line: line[key], default=None)
        if best and _is_above(best, now, key) and has_risen(history.rewards(after=best["step"])):
            cause = (
                f"The training reward is rising while held-out {key.removeprefix('eval/')} has fallen, from "
                f"{best[key]:.3g} at step {best['step']} to {now[key]:.3g}: the model overfits, or exploits a reward"
            )
            yield key, f"{cause}. Read the completions. Add prompts, raise trl.beta, or lower trl.max_steps."


def _is_above(first: Line, second: Line, key: str) -> bool:
    if first.get(key) is None or second.get(key) is None:
        return False
    return first[key] - second[key] > CLEARLY * max(line.get(f"error/{key}", 0) for line in (first, second)) + 1e-9


_AFTER_A_BATCH = (_kl, _flat_reward, _identical, _cut_off, _constant_reward, _sampler)
_AFTER_AN_EVALUATION = (_held_out,)


class Trends:
    """Says each thing once in an attempt's stage. A rule's function is named after its key in `health`."""

    def __init__(self, config: Config, history: History) -> None:
        self._config, self._history = config, history
        self._said: set[tuple[object, ...]] = set()
        actions = [getattr(config.health, _key(rule)) for rule in (*_AFTER_A_BATCH, *_AFTER_AN_EVALUATION)]
        self.may_stop = "stop" in actions
        if config.health.kl == "stop" and not config.trl.beta:
            log.warning("health.kl cannot stop this run: KL is measured only when trl.beta is above 0.")
        if config.health.held_out == "stop" and config.trl.eval_strategy == "steps" and not config.trl.eval_steps:
            log.warning("health.held_out cannot stop this run before its end. Set trl.eval_steps.")

    def trained(self, line: Line, records: Sequence[Record]) -> Control:
        self._history.add_batch(line, records)
        return self._apply(_AFTER_A_BATCH, line["step"])

    def evaluated(self, line: Line, records: Sequence[Record]) -> Control:
        self._history.add_evaluation(line, records)
        return self._apply(_AFTER_AN_EVALUATION, line["step"])

    def _apply(self, rules: Sequence[Rule], step: int) -> Control:
        orders, stage = Control(), self._history.batches[-1].get("stage") if self._history.batches else None
        for rule in rules:
            for subject, message in rule(self._history, self._config):
                if (finding := (rule, subject or stage)) not in self._said:
                    self._said.add(finding)
                    orders |= act(self._config.health, _key(rule), step, "%s", message)
        return orders


def _key(rule: Rule) -> str:
    return rule.__name__.removeprefix("_")
