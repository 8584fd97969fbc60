"""The health rules that judge a batch before it is trained on. Those that need a run's history are in `trends`."""

import logging
from collections import Counter

from actors.errors import FailingRewardError, TrainingError
from pipeline.config.schema import HealthConfig
from pipeline.events import Control
from pipeline.rollout.batch import ScoredBatch

log = logging.getLogger("grpo")

PATIENCE = 3  # how many batches in a row must show a problem
MOSTLY = 0.9  # the share at which nearly all completions count as all


def warn_or_stop(config: HealthConfig, rule: str, step: int, message: str) -> Control:
    """Act on a rule's finding as the config asks."""
    if getattr(config, rule) == "stop":
        return Control(fail=TrainingError(f"{message} To go on as it is, set health.{rule}=warn."))
    if getattr(config, rule) == "warn":
        log.warning("%s", message, extra={"step": step})
    return Control()


class Health:
    """Finds rewards that keep failing, and batches that give the model nothing to learn from."""

    def __init__(self, batches: int, config: HealthConfig | None = None) -> None:
        self._config = config or HealthConfig()
        self._patience = min(PATIENCE, batches)  # a short run must not end well on nothing but failures
        self._failing: Counter[str] = Counter()
        self._seen = self._without_signal = 0

    def check(self, batch: ScoredBatch, step: int) -> Control:
        self._seen += 1
        return self._check_failures(batch, step) | self._check_signal(batch, step)

    def _check_signal(self, batch: ScoredBatch, step: int) -> Control:
        cause = self._why_no_signal(batch)
        self._without_signal = self._without_signal + 1 if cause else 0
        if self._config.reward_std == "stop":
            due = self._patience
        else:  # The first batch warns at once. Later, one such batch is normal for a model that has learned the task.
            due = 1 if self._without_signal == self._seen else PATIENCE
        if self._without_signal != due:
            return Control()
        return warn_or_stop(self._config, "reward_std", step, f"Nothing is learned at step {step}: {cause}.")

    def _check_failures(self, batch: ScoredBatch, step: int) -> Control:
        for name, failures in batch.failures().items():
            self._failing[name] = self._failing[name] + 1 if len(failures) >= MOSTLY * batch.size else 0
            if self._failing[name] != self._patience:
                continue
            cause, _ = Counter(failure.cause for failure in failures).most_common(1)[0]
            fix = "Correct it, or raise its timeout_s if it is too slow"
            problem = f"{name!r} keeps failing, on {len(failures)} of {batch.size} completions at step {step}: {cause}"
            if self._config.failing_reward == "stop" and name in batch.trained_on:
                return Control(fail=FailingRewardError(f"reward {problem}. {fix}."))
            if self._config.failing_reward != "off":
                log.warning("Reward %s. %s.", problem, fix, extra={"step": step})
        return Control()

    def _why_no_signal(self, batch: ScoredBatch) -> str | None:
        samples, metrics = batch.samples(), batch.metrics()
        spread = metrics["reward_std"]
        varied = 1 - (metrics["frac_reward_zero_std"] or 0)
        if any(sample.advantage and sample.loss_tokens for sample in samples):
            # Only groups that vary count, or a model that solves most prompts every time would draw the warning.
            if spread and spread < self._config.min_reward_std * varied:
                return (
                    f"reward_std is {spread:.2g}, so the rewards hardly tell a group's completions apart. "
                    "Give partial credit, or raise the rewards' weights"
                )
            return None
        if any(sample.advantage for sample in samples):
            return "the completions that differ in reward are cut off and masked. Raise trl.max_completion_length"
        if spread is None:
            return "no group has two scored completions. See the rewards in completions/"
        return "reward_std is 0, so the rewards cannot tell a group's completions apart. Give partial credit"


def unavailable(batch: ScoredBatch, in_training: bool = True) -> str | None:
    """Say why a reward can score nothing more, or return None. Training goes on without a reward of weight 0."""
    for reward, failures in zip(batch.rewards, batch.failures().values(), strict=True):
        for failure in failures:
            if failure.stops_the_run and (reward.weight or reward.name in batch.trained_on or not in_training):
                return f"reward {reward.name!r} cannot go on: {failure.cause}."
    return None
