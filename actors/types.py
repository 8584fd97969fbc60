"""What passes between generators, the reward pool and learners."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

Content = str | list[dict[str, Any]]  # text, or chat messages


@dataclass(frozen=True)
class PolicyVersion:
    """Names one set of weights. A restart takes a new attempt, so no cache can confuse old and new weights."""

    run: str
    attempt: int
    version: int  # the number of batches trained on

    def __str__(self) -> str:
        return f"{self.run}-a{self.attempt}-v{self.version}"


@dataclass(frozen=True)
class WeightShard:
    """One file of a policy's weights, as `save_pretrained` writes them."""

    name: str
    data: bytes


@dataclass(frozen=True)
class Prompt:
    """What the model continues."""

    ids: tuple[int, ...]
    is_chat: bool = False  # its completions are read as messages, not as text


@dataclass(frozen=True)
class Sampling:
    """How to decode. There is no top-p or top-k: the learner must be able to reproduce the distribution."""

    count: int
    max_tokens: int
    temperature: float  # 0 is greedy
    stop_ids: tuple[int, ...]
    choices: tuple[int, ...] = ()  # if given, the only tokens that can be sampled; never in training


@dataclass(frozen=True)
class Request:
    """Asks for one group."""

    position: int  # in the run's stream of prompts
    prompt_ids: tuple[int, ...]
    seed: int


@dataclass(frozen=True)
class Completion:
    """Sampled tokens, with the stop token if there was one. Engines and learners see tuples."""

    ids: Sequence[int]
    logprobs: Sequence[float]  # the sampler's, at its temperature
    loss_mask: Sequence[int]  # true for the tokens to train on
    finish_reason: Literal["stop", "length"]

    @classmethod
    def sampled(cls, ids: list[int], logprobs: list[float], sampling: Sampling) -> "Completion":
        reason: Literal["stop", "length"] = "stop" if ids[-1] in sampling.stop_ids else "length"
        return cls(tuple(ids), tuple(logprobs), (True,) * len(ids), reason)

    def packed(self) -> "Completion":
        """For the way between them: a ninth of the memory, and no work for each token when it is pickled."""
        return Completion(
            array("i", self.ids), array("f", self.logprobs), bytearray(self.loss_mask), self.finish_reason
        )

    def unpacked(self) -> "Completion":
        return Completion(tuple(self.ids), tuple(self.logprobs), tuple(map(bool, self.loss_mask)), self.finish_reason)


@dataclass(frozen=True)
class Group:
    """One prompt and its completions: the unit of work."""

    position: int
    prompt_ids: tuple[int, ...]
    completions: tuple[Completion, ...]
    policy: PolicyVersion
    busy_s: float = field(default=0.0, compare=False)  # its generator's, since the group before


@dataclass(frozen=True)
class Sample:
    """One row for the learner."""

    prompt_ids: tuple[int, ...]
    completion: Completion
    advantage: float

    @property
    def loss_tokens(self) -> int:
        return self.completion.loss_mask.count(True)


@dataclass(frozen=True)
class Batch:
    """Samples to train on, for all learners or for one, with the whole batch's denominators."""

    samples: tuple[Sample, ...]
    rows: int
    tokens: int
    steps: int  # optimiser updates to make from it
    save: bool  # write a checkpoint after the last of them
    measure_kl: bool = False  # report `sampled_kl`, where there is a reference

    @classmethod
    def of(cls, samples: list[Sample], steps: int = 1, save: bool = False, measure_kl: bool = False) -> "Batch":
        return cls(tuple(samples), len(samples), sum(sample.loss_tokens for sample in samples), steps, save, measure_kl)


Metrics = dict[str, float | None]
