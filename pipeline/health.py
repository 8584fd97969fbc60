"""Noticing that a run is not learning, and stopping one whose rewards keep failing."""

import logging
from collections import Counter, defaultdict

from actors.errors import RunError
from pipeline.scored import ScoredBatch

log = logging.getLogger("grpo")

_PATIENCE = 3  # batches
_MOSTLY = 0.9


class Health:
    def __init__(self, batches: int) -> None:
        self._patience = min(_PATIENCE, batches)  # a short run must not end well on nothing but failures
        self._failing: Counter[str] = Counter()
        self._seen = self._without_signal = 0
        self._values: defaultdict[str, set[float]] = defaultdict(set)

    def check(self, batch: ScoredBatch, step: int) -> None:
        for name, failures in batch.failures().items():
            self._failing[name] = self._failing[name] + 1 if len(failures) >= _MOSTLY * batch.size else 0
            if self._failing[name] >= self._patience:
                cause, _ = Counter(failure.cause for failure in failures).most_common(1)[0]
                raise RunError(
                    f"reward {name!r} keeps failing, on {len(failures)} of {batch.size} completions at step {step}: "
                    f"{cause}. Correct it, or raise its timeout_s, and run the same command again."
                )

        self._seen += 1
        if self._seen <= self._patience:
            self._look_for_constants(batch)
        samples = batch.samples()
        has_signal = any(sample.advantage and sample.loss_tokens for sample in samples)
        self._without_signal = 0 if has_signal else self._without_signal + 1
        # Said at once on the first batch. Later, one such batch is normal for a model that has learned the task.
        if self._without_signal == (1 if self._without_signal == self._seen else _PATIENCE):
            if any(sample.advantage for sample in samples):
                cause = "the completions that differ in reward are cut off and masked. Raise trl.max_completion_length"
            elif batch.metrics()["reward_std"] is None:
                cause = "no group has two scored completions. See the rewards in completions/"
            else:
                cause = "reward_std is 0, so the rewards cannot tell a group's completions apart. Give partial credit"
            log.warning("Nothing is learned at step %d: %s.", step, cause)

    def _look_for_constants(self, batch: ScoredBatch) -> None:
        for name, values in batch.values().items():
            self._values[name] |= values
            if self._seen == self._patience and len(self._values[name]) == 1:
                log.warning(
                    "Reward %r has given every completion %g so far, and a constant teaches nothing. If that is a "
                    "surprise, compare its args with completions/, or try it with grpo score.",
                    *(name, *self._values[name]),
                )


def unavailable(batch: ScoredBatch) -> str | None:
    """Why a reward can score nothing more, if that is so."""
    for name, failures in batch.failures().items():
        for failure in failures:
            if failure.stops_the_run:
                return f"reward {name!r} cannot go on: {failure.cause}."
    return None
