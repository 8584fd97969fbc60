"""The requests that go to a reward, and the results that come back."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

KEYWORDS = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")  # what TRL passes
OUR_KEYWORDS = ("prompt_texts", "finish_reasons", "environment_rewards")  # passed only to a function that names them
REASON = "{}/reason"  # the extra that holds a judge's reason, by the name of its reward


@dataclass(frozen=True)
class TrainerState:
    """The fields of transformers' `TrainerState` that describe progress. The real one would import torch."""

    global_step: int = 0
    max_steps: int = 0
    epoch: float = 0.0
    num_train_epochs: int = 0
    train_batch_size: int | None = None
    is_local_process_zero: bool = True
    is_world_process_zero: bool = True

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"trainer_state has no {name!r} in the reward pool, but only in a script's own process")


@dataclass(frozen=True)
class Row:
    """The data row that one completion answers."""

    where: str
    columns: dict[str, Any]
    prompt: Any = None  # replaces the request's prompt, if the request's completions have different prompts
    prompt_text: str | None = None


@dataclass(frozen=True)
class BatchPart:
    """A group's place in its batch. A reward in the script's process gets the whole batch in one call."""

    batch: str
    index: int
    groups: int


@dataclass(frozen=True)
class EpisodeEnd:
    """What an episode leaves for the rewards, besides its messages."""

    environment: Callable[[], Any] | None = None  # returns its instance, or a handle on it
    rewards: Mapping[str, float | str | None] = field(default_factory=dict)  # from `get_reward`; text is an error
    failure: "Failure | None" = None  # it could not be played to its end, so no reward is asked


@dataclass(frozen=True)
class RewardRequest:
    """One group, as reward functions see it."""

    where: str  # the data row, for messages
    prompt: Any
    columns: dict[str, Any]
    completions: list[Any]
    completion_ids: Sequence[Sequence[int]] | None  # None without a tokenizer. A reward gets lists.
    state: TrainerState = field(default_factory=TrainerState)
    prompt_text: str | None = None  # as the model saw it
    rows: list[Row] | None = None  # given if each completion has its own row, as in `grpo score`
    reward_state: bytes | None = None  # for a stateful reward; None means its initial state
    args: dict[str, Any] | None = None  # replaces the args that the reward was loaded with
    finish_reasons: Sequence[str | None] | None = None  # a `FinishReason`, or None where it is unknown
    evaluation: bool = False  # in an evaluation, every completion needs a score
    part: BatchPart | None = None
    run: str = ""  # the run's id, because the trials of a sweep share their workers
    episodes: Sequence[EpisodeEnd] = ()  # one for each completion, in a run with tools or an environment

    @classmethod
    def joined(cls, calls: Sequence["RewardRequest"]) -> "RewardRequest":
        rows = [call.row_with_prompt(index) for call in calls for index in range(len(call.completions))]
        completions = [completion for call in calls for completion in call.completions]
        ids = [each for call in calls for each in call.completion_ids or ()]
        reasons = [reason for call in calls for reason in call.finish_reasons or ()]
        first = replace(calls[0], rows=rows, episodes=[episode for call in calls for episode in call.episodes])
        return replace(first, completions=completions, completion_ids=ids or None, finish_reasons=reasons or None)

    def row(self, index: int) -> Row:
        return self.rows[index] if self.rows else Row(f"completion {index + 1} for {self.where}", self.columns)

    def row_with_prompt(self, index: int) -> Row:
        row = self.row(index)
        return replace(row, prompt=self.prompt, prompt_text=self.prompt_text) if row.prompt is None else row

    def without_environments(self) -> "RewardRequest":
        """The request as it can be kept, once its instances have gone on to other episodes."""
        if not self.episodes:
            return self
        return replace(self, episodes=[replace(episode, environment=None) for episode in self.episodes])

    def only(self, *indices: int) -> "RewardRequest":
        """The same request with only these completions."""

        def picked(values: Sequence[Any] | None) -> Any:
            return values and [values[index] for index in indices]

        return replace(
            self,
            completions=picked(self.completions),
            completion_ids=picked(self.completion_ids),
            finish_reasons=picked(self.finish_reasons),
            episodes=picked(self.episodes),
            rows=[self.row(index) for index in indices],
            part=None,
        )


@dataclass(frozen=True)
class Failure:
    """A score that could not be had. It is not a zero."""

    cause: str
    stops_the_run: bool = False
    by_text: bool = field(default=False, compare=False)  # the completion itself causes it


Score = float | Failure | None  # None means that the reward does not apply


def passes(condition: Score) -> bool:
    """Whether a completion passes an `only_if`. A condition that does not apply to it counts as passed."""
    return condition is None or (not isinstance(condition, Failure) and condition > 0)


@dataclass(frozen=True)
class RewardResult:
    """One reward's answer to one request."""

    scores: list[Score]
    metrics: list[tuple[str, float]] = field(default_factory=list)  # from log_metric
    extras: list[dict[str, str]] = field(default_factory=list)  # from log_extra, one mapping per completion
    counts: list[tuple[str, float]] = field(default_factory=list)  # a judge's calls and the like, to be summed
    reward_state: bytes | None = None  # after the call
    skipped: frozenset[int] = frozenset()  # the completions that `only_if` left out

    @classmethod
    def of(cls, scores: Sequence[Score]) -> "RewardResult":
        return cls(list(scores), extras=[{} for _ in scores])

    @classmethod
    def joined(cls, results: Sequence["RewardResult"]) -> "RewardResult":
        return cls(
            [score for result in results for score in result.scores],
            [metric for result in results for metric in result.metrics],
            [extra for result in results for extra in result.extras],
            [count for result in results for count in result.counts],
        )

    def spread(self, indices: Sequence[int], others: Sequence[Score]) -> "RewardResult":
        """Undo `RewardRequest.only`. `others` has a score for every completion, which holds outside `indices`."""
        scores = list(others)
        extras: list[dict[str, str]] = [{} for _ in others]
        for index, score, extra in zip(indices, self.scores, self.extras, strict=True):
            scores[index], extras[index] = score, extra
        return replace(self, scores=scores, extras=extras, skipped=frozenset(indices[n] for n in self.skipped))

    def split(self, sizes: Sequence[int]) -> list["RewardResult"]:
        """Undo `joined`. The metrics and counts belong to no completion, so they go with the first piece."""
        bounds = itertools.pairwise([0, *itertools.accumulate(sizes)])
        first, *rest = (RewardResult(self.scores[start:end], extras=self.extras[start:end]) for start, end in bounds)
        return [replace(self, scores=first.scores, extras=first.extras), *rest]


@dataclass(frozen=True)
class Inconclusive:
    """A call that gave no result and may not be at fault, because its worker died or also ran other calls."""

    cause: str
    is_late: bool = False  # it missed its deadline


Outcome = RewardResult | Failure | Inconclusive
